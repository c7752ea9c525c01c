#!/usr/bin/env bash
# Type-checks and lints ringway-candle with all its features, on a host that need not have a CUDA toolkit.
# Nothing is linked or run. Further arguments go to cargo.
set -euo pipefail
cd "$(dirname "$0")/.."

# candle's build script compiles its kernels with nvcc. A check reads none of them, so empty files will do.
# They get a folder of their own, where no real build can pick them up.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/check-cuda
mkdir -p "$CARGO_TARGET_DIR/bin"
NVCC=$(realpath "$CARGO_TARGET_DIR/bin")/nvcc
cat >"$NVCC" <<'SCRIPT'
#!/usr/bin/env bash
while [ $# -gt 0 ]; do
  case $1 in
    -o) : >"$2" ;;
    --output-directory) : >"$2/$(basename "${!#}" .cu).ptx" ;;
  esac
  shift
done
SCRIPT
chmod +x "$NVCC"

export NVCC CUDA_COMPUTE_CAP=80 CUDARC_CUDA_VERSION=12000
cargo clippy --locked -p ringway-candle --all-features --all-targets "$@" -- -D warnings
