#!/usr/bin/env bash
# Builds and runs the fuzz targets. README.md says how to call it.
set -euo pipefail
cd "$(dirname "$0")"

# The coverage flags of `cargo fuzz --sanitizer none`. Naming the target keeps them from build scripts.
host=$(rustc -vV | sed -n 's/^host: //p')
export CARGO_BUILD_TARGET=$host CARGO_TARGET_DIR=$PWD/target
export RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module \
-Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
-Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares"

# Fuzz the versions that the workspace is locked to.
if [ ../Cargo.lock -nt Cargo.lock ] || [ Cargo.toml -nt Cargo.lock ]; then cp ../Cargo.lock .; fi

fuzz() {
  local name=$1
  shift
  if [ -f "$name.dict" ]; then set -- -dict="$name.dict" "$@"; fi
  mkdir -p findings
  "target/$host/debug/$name" -artifact_prefix="findings/$name-" -timeout=20 -max_len=2048 \
    -len_control=20 -print_final_stats=1 "$@"
}

case ${1:-} in
  '')
    echo "usage: $0 lint | check | all SECONDS | TARGET [FILE | LIBFUZZER_OPTION]..." >&2
    exit 2
    ;;
  lint)
    cargo fmt --check
    cargo clippy -- -D warnings
    ;;
  check)
    cargo build
    for source in src/bin/*; do
      name=$(basename "$source" .rs)
      echo "== $name"
      fuzz "$name" -seed=1 -max_total_time=4 -verbosity=0
    done
    ;;
  all)
    seconds=${2:?give the seconds for each target}
    cargo build
    failed=()
    for source in src/bin/*; do
      name=$(basename "$source" .rs)
      echo "== $name"
      mkdir -p "corpus/$name"
      fuzz "$name" -max_total_time="$seconds" -verbosity=0 "corpus/$name" || failed+=("$name")
    done
    if [ ${#failed[@]} -gt 0 ]; then
      echo "failed: ${failed[*]}; the inputs are in fuzz/findings/" >&2
      exit 1
    fi
    ;;
  *)
    cargo build --bin "$1"
    if [ -f "${2:-}" ]; then
      fuzz "$@"
    else
      mkdir -p "corpus/$1"
      fuzz "$@" "corpus/$1"
    fi
    ;;
esac
