#!/usr/bin/env bash
# usage: benches/verbs.sh RINGWAY SENDING_DEVICE RECEIVING_DEVICE [GID_INDEX]
# One-way bandwidth between two RDMA devices of this host, beside perftest's ib_write_bw. In the guest:
#
#   cargo build --release && tests/verbs/guest.sh benches/verbs.sh target/release/ringway rxe0 rxe1 1
#
# The contenders take turns, and each figure is a median. A wrong result fails the run; a missed
# goal is only reported.
set -euo pipefail
[ $# -ge 3 ] || { sed -n '2s/^# //p' "$0" >&2 && exit 2; }
ringway=$1 sender=$2 receiver=$3 gid=${4:-0}
rounds=${ROUNDS:-3} total=$((${TOTAL_MIB:-24} << 20)) port=18515
# The KiB that ringway's ranks may lock. Under the last, a link has the short ring that it gets among many peers.
read -ra limits <<<"${LOCKED_KIB:-unlimited 8192 1024}"
# ib_write_bw locks its whole messages. Without the right to raise the limit, it stays as it is.
ulimit -l unlimited 2>/dev/null || true
unprivileged=()
[ "$(id -u)" != 0 ] || unprivileged=(setpriv --bounding-set=-ipc_lock)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# perftest BYTES: prints MB/s.
perftest() {
  local calls=$((total / $1)) server
  local flags=(-F -N -x "$gid" -p "$((++port))" -s "$1" -n "$((calls < 5 ? 5 : calls))" --report_gbits)
  ib_write_bw -d "$receiver" "${flags[@]}" >/dev/null &
  server=$!
  until [ -n "$(ss -Hltn "sport = $port")" ]; do
    kill -0 "$server"
    sleep 0.1
  done
  ib_write_bw -d "$sender" "${flags[@]}" 127.0.0.1 | awk -v bytes="$1" '$1 == bytes { print $4 * 125 }'
  wait "$server"
}

# ours BYTES REGISTERED LIMIT: prints MB/s. A broadcast between two ranks goes one way.
ours() (
  ulimit -l "$3"
  # shellcheck disable=SC2016 # The rank's own shell expands these.
  RINGWAY_LOG=error RINGWAY_TRANSPORT=verbs "${unprivileged[@]}" "$ringway" run --ranks 2 -- \
    bash -c 'export RINGWAY_HCA=${*:RANK+1:1}; exec "${@:3}"' - \
    "$sender" "$receiver" "$ringway" bench broadcast -b "$1" -e "$1" -w 1 -n "$((total / $1))" -R "$2" |
    awk -v bytes="$1" '$2 == bytes { print bytes / $11 }'
)

median() { sort -g "$scratch/$1" | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] }'; }

echo '| Message | ib_write_bw, MB/s | ulimit -l | ringway, MB/s | Share | Registered, MB/s | Share (goal 80%) |'
echo '|---|---|---|---|---|---|---|'
for mib in 1 8; do
  rm -f "$scratch"/*
  for ((round = 0; round < rounds; round++)); do
    perftest $((mib << 20)) >>"$scratch/perftest"
    for limit in "${limits[@]}"; do
      ours $((mib << 20)) 0 "$limit" >>"$scratch/copied$limit"
      ours $((mib << 20)) 1 "$limit" >>"$scratch/registered$limit"
    done
  done
  for limit in "${limits[@]}"; do
    echo "$mib $(median perftest) $limit $(median "copied$limit") $(median "registered$limit")" | awk '
      function share(ours) { return sprintf("%.1f | %.0f%%%s", ours, 100 * ours / best, ours < 0.8 * best ? " missed" : "") }
      { best = $2; printf "| %d MiB | %.1f | %s | %s | %s |\n", $1, best, $3, share($4), share($5) }'
  done
done
