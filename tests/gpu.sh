#!/usr/bin/env bash
# Tests and measures CUDA staging on a real GPU, from binaries that were built elsewhere.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: tests/gpu.sh build DIR   gather all that a run needs, this script included
       DIR/gpu.sh run DIR       run the tests and the benchmark on this machine's first GPU

PROFILE=release   Cargo's profile, for build
PYTHON=python3    one with PyTorch, for the comparison with Gloo
LARGEST_MIB=256   the sizes go from 1 MiB to this, four times as large at each step
TEST_CUDA=real    `mock` tries this script with no GPU, and its figures then mean nothing

A failed test or a wrong result fails the run. A missed goal is only reported.
END
  exit 2
}

warm_ups=3
calls=10

build() {
  local messages kind
  cd "$(dirname "$0")/.."
  messages=$(cargo test --locked --profile "${PROFILE:-release}" --test cuda --no-run \
    --message-format json-render-diagnostics)
  for kind in bin:ringway test:cuda-tests; do
    grep "\"kind\":\[\"${kind%:*}\"\]" <<<"$messages" | sed 's/.*"executable":"\([^"]*\)".*/\1/' |
      xargs -d '\n' -I {} install {} "$dir/${kind#*:}"
  done
  install "$(grep -o '[^"]*/libringway_cuda_mock\.so' <<<"$messages")" "$dir"
  strip --strip-debug "$dir/ringway" "$dir/cuda-tests" "$dir"/*.so
  install tests/gpu.sh benches/peers/gloo_cuda.py "$dir"
  echo "copy $dir to a machine with a GPU, and there run: DIR/gpu.sh run DIR"
}

# ours RANKS DEVICE: shows the table, and keeps the bytes and the microseconds in place.
ours() {
  RINGWAY_TRANSPORT=tcp "$dir/ringway" bench --ranks "$1" --device "$2" \
    -b 1M -e "${largest_mib}M" -f 4 -w "$warm_ups" -n "$calls" | tee "$scratch/table"
  awk '!/^#/ { print $1, $10 }' "$scratch/table" >"$scratch/$2"
}

# gloo RANKS: the same figures, for the same sizes.
gloo() {
  local sizes
  mapfile -t sizes < <(cut -d ' ' -f 1 "$scratch/cuda")
  GLOO_SOCKET_IFNAME=lo "$dir/ringway" run --ranks "$1" -- "$python" "$dir/gloo_cuda.py" \
    "$scratch/store$1" "$torch_device" "$warm_ups" "$calls" "${sizes[@]}" |
    awk '{ print $(NF - 1), $NF }' >"$scratch/gloo"
}

# compare RANKS: rows of the last table.
compare() {
  paste -d ' ' "$scratch/cuda" "$scratch/cpu" "$scratch/gloo" | awk -v ranks="$1" '
    function judge(ratio, met) {
      return sprintf("%.2f%s", ratio, mib < 64 ? "" : met ? " met" : " missed")
    }
    {
      mib = $1 / 1048576
      gloo = NF < 6 ? "- | -" : sprintf("%.1f | %s", $6 / 1000, judge($6 / $2, $6 >= 1.5 * $2))
      printf "| %d | %d | %.1f | %.1f | %s | %s |\n",
        ranks, mib, $2 / 1000, $4 / 1000, judge($2 / $4, $2 <= 1.15 * $4), gloo
    }'
}

run() {
  local status=0 ranks visible=${CUDA_VISIBLE_DEVICES:-0}
  python=${PYTHON:-python3} largest_mib=${LARGEST_MIB:-256} torch_device=cuda:0
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  export TEST_CUDA=${TEST_CUDA:-real}

  # Each rank of each test makes a context, which takes hundreds of MiB on the device.
  "$dir/cuda-tests" --test-threads 2 || status=1

  if [ "$TEST_CUDA" = mock ]; then
    export LD_LIBRARY_PATH=$dir/mock${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    torch_device=cpu
  fi
  export CUDA_VISIBLE_DEVICES=${visible%%,*}
  "$dir/ringway" interfaces
  if ! "$python" -c "import torch; torch.zeros(1, device='$torch_device'); print('PyTorch', torch.__version__)" \
    2>"$scratch/why"; then
    echo "SKIPPED Gloo: $python has no PyTorch that works on $torch_device: $(tail -n 1 "$scratch/why")"
    python=''
  fi
  for ranks in 2 4; do
    ours "$ranks" cuda
    ours "$ranks" cpu
    : >"$scratch/gloo"
    [ -z "$python" ] || gloo "$ranks" || status=1
    compare "$ranks" >>"$scratch/rows"
  done

  echo "Allreduce of floats in place, on the $TEST_CUDA driver. The goals hold from 64 MiB up."
  echo
  echo '| Ranks | MiB | Device, ms | Host, ms | Device / host (at most 1.15) | Gloo, ms | Gloo / device (at least 1.5) |'
  echo '|---|---|---|---|---|---|---|'
  cat "$scratch/rows"
  [ "$status" = 0 ] || echo 'FAILED: see above' >&2
  exit "$status"
}

[ $# = 2 ] || usage
dir=$(realpath -m "$2")
case $1 in
  build) mkdir -p "$dir"; build ;;
  run) run ;;
  *) usage ;;
esac
