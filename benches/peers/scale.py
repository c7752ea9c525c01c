#!/usr/bin/env python3
"""Starts jobs of many ranks on this host under `ulimit -n 1024`, and prints what they cost.

Each rank joins, allreduces one float and then 1,000,003, checks the sum, and prints:
when it called, when it had joined and when it had the sum; the growth of its private
memory in KiB; its sockets; its threads. Start-up runs from the last rank's call to the
last rank's return. The other columns are those of the worst rank.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

from contenders import FOREIGN
from process import Command, Failed, run
from programs import HERE, ROOT, Programs

TIMEOUT_S = 300
LIMITED: Command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
COLUMNS = ("start-up, ms", "first allreduces, ms", "memory, MiB", "sockets", "threads")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=ROOT / "target" / "peers")
    parser.add_argument("--ranks", type=int, nargs="*", default=[16, 64, 256])
    parser.add_argument("--gloo-ranks", type=int, nargs="*", default=[16])
    parser.add_argument(
        "--rounds", type=int, choices=range(1, 100), default=3, metavar="N"
    )
    options = parser.parse_args()
    jobs = [("Gloo", ranks) for ranks in options.gloo_ranks]
    jobs += [("ringway", ranks) for ranks in options.ranks]
    with tempfile.TemporaryDirectory(prefix="ringway-scale-") as scratch:
        programs = Programs(options.peers, Path(scratch))
        rounds = [
            [measure(*job, programs) for job in jobs] for _ in range(options.rounds)
        ]
    print("| | ranks |", " | ".join(COLUMNS), "|")
    print("|---|" + "--:|" * (1 + len(COLUMNS)))
    for (name, ranks), runs in zip(jobs, zip(*rounds)):
        medians = [statistics.median(column) for column in zip(*runs)]
        cells = [f"{median:,.{int(at == 2)}f}" for at, median in enumerate(medians)]
        print(f"| {name} | {ranks} |", " | ".join(cells), "|")


def measure(name: str, ranks: int, programs: Programs) -> list[float]:
    store = programs.scratch / "gloo-store"
    store.unlink(missing_ok=True)
    program: Command = (
        [programs.peer("python"), HERE / "gloo_scale.py", store]
        if name == "Gloo"
        else [programs.ringway_scale]
    )
    env = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN)}
    launcher: Command = [programs.launcher, "run", "--ranks", str(ranks), "--"]
    command = [*LIMITED, *launcher, *program]
    stdout = run(command, TIMEOUT_S, env | {"GLOO_SOCKET_IFNAME": "lo"})
    lines = re.findall(r"\] scale (.*)$", stdout, re.MULTILINE)
    if len(lines) != ranks:
        raise Failed(f"expected a line from each of {ranks} ranks, got {len(lines)}")
    rows = (map(float, line.split()) for line in lines)
    called, joined, reduced, kib, sockets, threads = map(max, zip(*rows))
    return [
        1e3 * (joined - called),
        1e3 * (reduced - joined),
        kib / 1024,
        sockets,
        threads,
    ]


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"scale.py: {error}")
