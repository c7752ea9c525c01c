#!/usr/bin/env bash
# Counts the instructions of one blocking allreduce of 8 B on two ranks, and fails if they are over the budget.
# Unlike a time, the count is the same on a busy machine. It leaves out the kernel's work.
set -euo pipefail
cd "$(dirname "$0")/../.."

# About a tenth above the counts with Rust 1.95, on x86-64 with AVX2.
declare -A budgets=([shm]=1950 [tcp]=10700)
calls=2000

command -v valgrind >/dev/null || { echo "valgrind is needed to count instructions, and is not on PATH" >&2; exit 1; }
cargo build --quiet --locked --release --no-default-features --example instructions
counts=$(mktemp)
trap 'rm -f "$counts"' EXIT
status=0
for transport in shm tcp; do
  RINGWAY_TRANSPORT=$transport valgrind --quiet --tool=callgrind --log-file=/dev/null --callgrind-out-file="$counts" \
    --toggle-collect='*counted_all_reduce*' "${CARGO_TARGET_DIR:-target}/release/examples/instructions" "$calls"
  each=$(($(sed -n 's/^totals: //p' "$counts") / calls))
  echo "an allreduce of 8 B over $transport takes $each instructions, of a budget of ${budgets[$transport]}"
  ((0 < each && each <= budgets[$transport])) || status=1
done
exit "$status"
