#!/usr/bin/env bash
# usage: integrations/torch/tests/frameworks/run.sh PYTHON NAME...
# Runs each framework's program on Gloo, then with RINGWAY_REPLACE_GLOO=1, and compares the two runs.
# The names are accelerate, deepspeed, lightning, torchft, torchft_nightly, trainer and vllm.
# PYTHON needs pip, PyTorch, NumPy and our wheel. Nothing is installed into its environment.
set -euo pipefail
usage() { sed -n '2,5s/^# //p' "$0" >&2; exit 2; }
[ $# -ge 2 ] || usage
python=$(command -v "$1") || usage
python=$(realpath --no-symlinks "$python")
names=("${@:2}")
here=$(realpath "$(dirname "$0")")
for name in "${names[@]}"; do [ -f "$here/requirements/$name.txt" ] || usage; done

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ringway-tools/frameworks
limit_seconds=300
PATH=$PATH:/usr/sbin:/sbin

# With process ids of its own, no rank outlives the time limit. OpenMP names files in /dev/shm by process id.
isolated=(unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc
  sh -c 'ip link set lo up && hostname localhost && mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh)

no_telemetry=(DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1
  TORCHFT_USE_OTEL=false OTEL_SDK_DISABLED=true)

# skip WHAT REASON: fails only in CI.
skip() {
  echo "SKIPPED $1: $2" >&2
  [ -z "${CI:-}" ]
}

# Sets $packages. The lists are complete, and --no-deps keeps pip from adding another PyTorch.
install_packages() {
  local list=$here/requirements/$1.txt key
  key=$({ cat "$list" && "$python" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))'; } | sha256sum)
  packages=$cache/$1-${key:0:12}
  [ ! -d "$packages" ] || return 0
  mkdir -p "$cache"
  partial=$(mktemp -d "$packages.XXXXXX")
  # Python compiles the few modules that are imported, which is much quicker than compiling all.
  "$python" -m pip install --quiet --root-user-action ignore --no-deps --no-compile \
    --target "$partial" --requirement "$list" || return
  # Another run may have installed the same meanwhile.
  mv --no-target-directory "$partial" "$packages" || [ -d "$packages" ] || return
  rm -rf "$partial"
}

# launch NAME RUN VARIABLE=VALUE...: leaves the output and the ranks' records in $scratch/NAME/RUN.
launch() {
  local folder=$scratch/$1/$2 status=0
  mkdir -p "$folder"
  timeout --foreground --signal KILL "$limit_seconds" "${isolated[@]}" \
    env --ignore-environment --chdir "$folder" HOME="$folder" TMPDIR="$scratch" \
    PATH="$packages/bin:$PATH" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}" PYTHONPATH="$packages" \
    PYTHONFAULTHANDLER=1 PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 TORCH_EXTENSIONS_DIR="$packages/extensions" \
    DS_ACCELERATOR=cpu VLLM_TARGET_DEVICE=cpu "${no_telemetry[@]}" "${@:3}" \
    "$python" -m torch.distributed.run --nproc-per-node 2 "$here/programs/with_$1.py" \
    </dev/null >"$folder/stdout" 2>"$folder/stderr" || status=$?
  [ "$status" != 0 ] || return 0
  cat "$folder/stdout" "$folder/stderr" >&2
  if [ "$status" = 137 ]; then
    echo "$1: the run '$2' was killed; its time limit is $limit_seconds s" >&2
  else
    echo "$1: the run '$2' ended with status $status" >&2
  fi
  return 1
}

check() {
  if [ "$1" = deepspeed ] && ! command -v c++ >/dev/null; then
    skip deepspeed 'it builds an extension, and c++ is not on PATH'
    return
  fi
  local began=$SECONDS installed
  install_packages "$1" || return
  installed=$SECONDS
  launch "$1" gloo || return
  launch "$1" switch RINGWAY_REPLACE_GLOO=1 || return
  "$python" "$here/compare.py" "$scratch/$1" || return
  echo "$1: ok (installing $((installed - began)) s, running $((SECONDS - installed)) s)"
}

if ! refusal=$("${isolated[@]}" true 2>&1); then
  skip "${names[*]}" "cannot make a network namespace with unshare, ip, hostname and mount: $refusal"
  exit
fi

scratch=$(mktemp -d)
partial=
trap 'rm -rf "$scratch" "$partial"' EXIT
failed=()
for name in "${names[@]}"; do check "$name" || failed+=("$name"); done
if [ ${#failed[@]} -gt 0 ]; then
  echo "FAILED: ${failed[*]}" >&2
  exit 1
fi
