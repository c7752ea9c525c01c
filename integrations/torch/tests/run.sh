#!/usr/bin/env bash
# usage: integrations/torch/tests/run.sh PYTHON
# Tests the wheel that is installed for PYTHON, which also needs PyTorch, pytest and expecttest.
# TEST_CUDA=real uses this host's GPU instead of the mock of the driver.
set -euo pipefail
[ $# = 1 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
TEST_PYTHON=$(realpath --no-symlinks "$(command -v "$1")")
export TEST_PYTHON TEST_CUDA=${TEST_CUDA:-mock}
cd "$(dirname "$0")/../../.."

# This builds the mock too.
cargo test --locked --workspace --test networks -- --ignored pytorch

if [ "$TEST_CUDA" = mock ]; then
  driver=$(mktemp -d)
  trap 'rm -rf "$driver"' EXIT
  ln -s "$(realpath "${CARGO_TARGET_DIR:-target}/debug/deps/libringway_cuda_mock.so")" "$driver/libcuda.so.1"
  LD_LIBRARY_PATH=$driver "$TEST_PYTHON" -m pytest -q integrations/torch/tests/test_cuda.py
else
  "$TEST_PYTHON" -m pytest -q integrations/torch/tests/test_cuda.py
fi
"$TEST_PYTHON" -m pytest -q integrations/torch/tests --ignore integrations/torch/tests/test_cuda.py
"$TEST_PYTHON" integrations/torch/tests/upstream.py
