#!/usr/bin/env bash
# Tests and measures CUDA staging on a real GPU, from binaries that were built elsewhere.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: tests/gpu.sh build DIR             gather all that a run needs, this script included
       DIR/gpu.sh run DIR [PART...]       run on this machine's first GPU

The parts are `rust` and `torch`, which test, and `bench`. All run by default.

PYTHON=python3    for build, one with pip; for run, one with PyTorch
PROFILE=release   Cargo's profile, for build
WHEEL=            ringway's wheel, for build; it is built if this is empty
LARGEST_MIB=256   the largest size that is timed
TEST_CUDA=real    `mock` tries this script on the mock driver and on CPU tensors

A failed test or a wrong result fails the run. A missed goal is only reported.
END
  exit 2
}

build() {
  local messages kind wheel=${WHEEL:+$(realpath "$WHEEL")}
  cd "$(dirname "$0")/.."
  messages=$(cargo test --locked --workspace --profile "${PROFILE:-release}" --test cuda --no-run \
    --message-format json-render-diagnostics)
  for kind in bin:ringway test:cuda-tests; do
    grep "\"kind\":\[\"${kind%:*}\"\]" <<<"$messages" | sed 's/.*"executable":"\([^"]*\)".*/\1/' |
      xargs -d '\n' -I {} install {} "$dir/${kind#*:}"
  done
  install "$(grep -o '[^"]*/libringway_cuda_mock\.so' <<<"$messages" | head -n 1)" "$dir"
  strip "$dir/ringway" "$dir/cuda-tests" "$dir"/*.so
  # pytest needs the last two on Python 3.10, which the other machine may have.
  "$python" -m pip install --quiet --upgrade --no-compile --target "$dir/python" \
    "${wheel:-./integrations/torch}" pytest exceptiongroup tomli
  install -m 644 integrations/torch/tests/{ranks,test_collectives,test_cuda,test_gpu}.py \
    integrations/torch/benches/{compare,gpu}.py "$dir"
  install tests/gpu.sh "$dir"
  echo "copy $dir to a machine with a GPU, and there run: DIR/gpu.sh run DIR"
}

# Each rank of each test makes a context, which takes hundreds of MiB on the device.
part_rust() { "$dir/cuda-tests" --test-threads 2; }

part_torch() {
  local pytest=("$python" -m pytest -q -rs -p no:cacheprovider --rootdir "$dir") status=0
  "${pytest[@]}" "$dir/test_cuda.py" || status=1
  TEST_DEVICE=$device "${pytest[@]}" "$dir/test_gpu.py" \
    "$dir"/test_collectives.py::test_{every_reduction_of_every_type,every_collective_on_every_layout,uneven_blocks} ||
    status=1
  return "$status"
}

part_bench() {
  local ranks largest=${LARGEST_MIB:-256}
  for ranks in 2 4; do
    RINGWAY_TRANSPORT=tcp "$dir/ringway" bench --ranks "$ranks" --device cuda -b 8 -e "${largest}M" -f 32 -w 3 -n 10 &&
      GLOO_SOCKET_IFNAME=lo "$dir/ringway" run --ranks "$ranks" -- \
        "$python" "$dir/gpu.py" --device "$device" --largest-mib "$largest" || return
  done
}

run() {
  local part failed=() visible=${CUDA_VISIBLE_DEVICES:-0}
  [ $# -gt 0 ] || set -- rust torch bench
  for part; do [[ $part =~ ^(rust|torch|bench)$ ]] || usage; done
  export TEST_CUDA=${TEST_CUDA:-real} PYTHONPATH=$dir/python${PYTHONPATH:+:$PYTHONPATH}
  device=cuda
  if [ "$TEST_CUDA" = mock ]; then
    device=cpu
    mkdir -p "$dir/driver"
    ln -sf ../libringway_cuda_mock.so "$dir/driver/libcuda.so.1"
  fi
  "$dir/ringway" interfaces
  for part; do
    (
      # The Rust tests choose their own driver, and some use a second GPU if there is one.
      if [ "$part" != rust ]; then
        export CUDA_VISIBLE_DEVICES=${visible%%,*}
        [ "$TEST_CUDA" != mock ] || export LD_LIBRARY_PATH=$dir/driver
      fi
      "part_$part"
    ) || failed+=("$part")
  done
  [ ${#failed[@]} = 0 ] || { echo "FAILED: ${failed[*]}" >&2 && exit 1; }
}

[ $# -ge 2 ] || usage
dir=$(realpath -m "$2") python=${PYTHON:-python3}
case $1 in
  build) mkdir -p "$dir"; build ;;
  run) run "${@:3}" ;;
  *) usage ;;
esac
