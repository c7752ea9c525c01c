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
# As on most RDMA clusters. Without the right to, it stays as it is.
ulimit -l "${LOCKED_KIB:-unlimited}" 2>/dev/null || true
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

# ours BYTES REGISTERED: prints MB/s. A broadcast between two ranks goes one way.
ours() {
  # shellcheck disable=SC2016 # The rank's own shell expands these.
  RINGWAY_TRANSPORT=verbs "$ringway" run --ranks 2 -- bash -c 'export RINGWAY_HCA=${*:RANK+1:1}; exec "${@:3}"' - \
    "$sender" "$receiver" "$ringway" bench broadcast -b "$1" -e "$1" -w 1 -n "$((total / $1))" -R "$2" |
    awk -v bytes="$1" '$2 == bytes { print bytes / $11 }'
}

median() { sort -g "$scratch/$1" | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] }'; }

echo '| Message | ib_write_bw, MB/s | ringway, MB/s | Share | Registered, MB/s | Share (goal 80%) |'
echo '|---|---|---|---|---|---|'
for mib in 1 8; do
  rm -f "$scratch"/*
  for ((round = 0; round < rounds; round++)); do
    perftest $((mib << 20)) >>"$scratch/perftest"
    ours $((mib << 20)) 0 >>"$scratch/copied"
    ours $((mib << 20)) 1 >>"$scratch/registered"
  done
  echo "$mib $(median perftest) $(median copied) $(median registered)" | awk '
    function share(ours) { return sprintf("%.1f | %.0f%%%s", ours, 100 * ours / best, ours < 0.8 * best ? " missed" : "") }
    { best = $2; printf "| %d MiB | %.1f | %s | %s |\n", $1, best, share($3), share($4) }'
done
