#!/usr/bin/env bash
# usage: .ci/planted-bugs.sh simulation | cuda
# Shows that the tests can fail: it plants one bug at a time in a copy of the source, and they must
# catch each.
set -euo pipefail
[[ $* =~ ^(simulation|cuda)$ ]] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
cd "$(dirname "$0")/.."
copy=$PWD/target/planted
quick=$PWD/.ci/quick.toml
mkdir -p "$copy"
git ls-files -z | xargs -0 cp --no-dereference --parents --update --target-directory "$copy"

# plant NAME FILE RIGHT WRONG SYMPTOM, for the tests that `suite` names
plant() {
  local name=$1 file=$2 right=$3 wrong=$4 symptom=$5 source log=$copy/log
  source=$(<"$file")
  if [[ $source != *"$right"* ]]; then
    echo "cannot plant \"$name\": $file no longer has: $right" >&2
    return 1
  fi
  printf '%s\n' "${source/"$right"/"$wrong"}" >"$copy/$file"
  (cd "$copy" && RUST_BACKTRACE=0 cargo test --locked --config "$quick" "${suite[@]}") >"$log" 2>&1 || true
  cp "$file" "$copy/$file"
  if ! grep -q '^test result: FAILED' "$log" || ! grep -Eq "$symptom" "$log"; then
    tail -n 30 "$log" >&2
    echo "the tests missed \"$name\"" >&2
    return 1
  fi
  echo "caught \"$name\": $(grep -E -m1 "$symptom" "$log") $(grep -m1 -o '^SIM_SEEDS=[0-9.]*' "$log")"
}

plant_for_simulation() {
  suite=(-p ringway-collectives --lib random_jobs)
  plant "either half of a partition may go on" collectives/src/engine/shrink/mod.rs \
    'usize::from(has_lowest)' '1' 'went on|two groups came of one'
  plant "a proof of life is ignored" transport/src/control/watch/news.rs \
    'self.lives(from, now);' '' 'a wrong RankLost'
  plant "a failed call leaves half a frame on the wire" transport/src/link/writer.rs \
    'self.leftover.extend(piece);' '' 'a wrong|wrong result|hang'
}

plant_for_cuda() {
  suite=(--no-default-features --features cuda --test cuda a_call_waits_for_the_work_on_its_stream)
  plant "staging does not wait for the caller's stream" cuda/src/gate.rs \
    'if event.has_happened() {' 'if true {' 'element [0-9]+ is'
}

"plant_for_$1"
