#!/usr/bin/env bash
# usage: .ci/planted-bugs.sh simulation | cuda | handover
# Shows that the tests can fail: it plants one bug at a time in a copy of the source, and they must
# catch each.
set -euo pipefail
[[ $* =~ ^(simulation|cuda|handover)$ ]] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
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
  suite=(-p ringway-engine --lib random_jobs)
  plant "either half of a partition may go on" engine/src/supervise/shrink/instance.rs \
    'usize::from(has_lowest)' '1' 'went on|two groups came of one'
  plant "a proof of life is ignored" control/src/plane/detector/news.rs \
    'self.mark_alive(from, now);' '' 'a wrong RankLost|stayed joined'
  plant "a failed call leaves half a frame on the wire" transport/src/link/writer.rs \
    'is_begun || !doomed(&frame.header)' '!doomed(&frame.header)' 'a wrong|wrong result|hang|stayed joined'
  plant "a stream resumes one byte early" transport/src/link/writer.rs \
    '= (offset, offset, 0);' '= (offset - u64::from(offset > first), offset, 0);' 'wrong result|stayed joined'
  suite=(-p ringway-engine --lib tests::successors)
  plant "a minority forgets a larger group that the dead had chosen" engine/src/supervise/shrink/proposer.rs \
    'fresh.ranks.without(&self.ever_formed).is_empty()' 'false' 'cut off after'
  plant "a minority goes on without proof" engine/src/supervise/shrink/proposer.rs \
    '!instance.have_others_exited(&fresh.ranks)' 'false' 'seed [0-9]+: '
}

plant_for_cuda() {
  suite=(--no-default-features --features cuda --test cuda a_call_waits_for_the_work_on_its_stream)
  plant "staging does not wait for the caller's stream" cuda/src/stream_wait.rs \
    'if event.is_complete() {' 'if true {' 'element [0-9]+ is'
}

# plant_in_protocol MODEL NAME FILE RIGHT WRONG SYMPTOM, where FILE is one of the hand-over protocol's
plant_in_protocol() {
  suite=(--no-default-features --lib "driver::handover::tests::$1")
  plant "$2" "src/driver/handover/$3" "${@:4}"
}

plant_for_handover() {
  plant_in_protocol a_sleeping_caller_drives "a change does not wake the sleeping driver" guard.rs \
    'self.lock.mailbox.notify();' '' 'deadlock'
  plant_in_protocol a_waiting_caller_takes_over "a driver leaves without waking the waiters" guard.rs \
    $'= false;\n        P::notify_all(&self.lock.changed);' '= false;' 'deadlock'
  plant_in_protocol a_caller_that_preempts "the progress thread clears a caller's eventfd" guard.rs \
    'sleeper == Sleeper::Caller || !self.state.caller_drives' 'true' 'deadlock'
  plant_in_protocol a_caller_that_preempts "the progress thread keeps a connection's wake-up" progress.rs \
    'guard.publish();' '' 'deadlock'
  plant_in_protocol the_progress_thread_takes_over "the progress thread drives beside a caller" progress.rs \
    'if state.caller_drives {' 'if false {' 'two threads drove'
  plant_in_protocol the_progress_thread_takes_over "nothing ends a suspension" guard.rs \
    'self.lock.parker.unpark();' '' 'deadlock'
  plant_in_protocol a_driving_caller_leaves "a request does not unpark the progress thread" mod.rs \
    'self.parker.unpark();' '' 'deadlock'
  plant_in_protocol stop_ends "the progress thread is suspended after a stop" progress.rs \
    'if !self.stopped.load(Relaxed) {' 'if true {' 'deadlock'
  plant_in_protocol a_callback_on "callbacks run under the lock" guard.rs \
    'P::unlocked(&mut self.state, || callbacks.into_iter().for_each(run));' \
    'callbacks.into_iter().for_each(run);' 'deadlock'
  plant_in_protocol a_panic_in_a_call_releases "a panic does not wake the waiters" mod.rs \
    'P::notify_all(&self.changed);' '' 'deadlock'
  plant_in_protocol a_panic_in_a_call_leaves "a sleeper returns to the engine after a panic" guard.rs \
    '!self.state.panicked && ' '' 'touched after a panic'
}

"plant_for_$1"
