#!/usr/bin/env bash
# usage: tests/verbs/run.sh [CARGO_FLAGS...] [-- FILTER...]
# Runs the verbs tests in a guest with Soft-RoCE. guest.sh lists what that needs.
set -euo pipefail
cd "$(dirname "$0")/../.."
flags=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  flags+=("$1")
  shift
done
exec cargo test --locked --test verbs "${flags[@]}" \
  --config "target.'cfg(all())'.runner='tests/verbs/guest.sh'" -- --ignored --test-threads 1 "${@:2}"
