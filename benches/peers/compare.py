#!/usr/bin/env python3
"""Times collectives of f32 on this host under ringway, Gloo, Open MPI, Intel MPI and
bare sockets or memory, and prints the medians and their ratios as Markdown. The exit code
is 1 if a contender failed; a missed target is only marked."""

import json
import platform
import re
import sys
import tempfile
from pathlib import Path

import tables
from contenders import (
    ALGORITHMS,
    ALL_REDUCE,
    BARRIER,
    PEERS,
    SHM,
    TRANSPORTS,
    command,
    entries,
    measure,
)
from options import Options, parse
from pin import cores
from process import Failed
from programs import Programs
from results import Results

JSON_VERSION = 1


def main() -> int:
    options = parse(__doc__)
    with tempfile.TemporaryDirectory(prefix="ringway-peers-") as scratch:
        programs = Programs(options.peers, Path(scratch))
        results = take_turns(options, programs)
    setup = machine()
    if set(PEERS) & set(options.contenders):
        setup |= programs.peer_versions()
    if "impi" in options.contenders:
        setup["impi"] = programs.intel_version()

    only_all_reduce = options.collectives == [ALL_REDUCE]
    subject = "Allreduce" if only_all_reduce else "Collectives"
    medium = TRANSPORTS[options.transport]
    print(f"{subject} of f32 over {medium}, in µs; median of {options.rounds}.")
    print(", ".join(f"{name}: {value}" for name, value in setup.items()))
    shared = options.transport == SHM
    main_table = (ALL_REDUCE, BARRIER) if shared else (ALL_REDUCE,)
    if points := [p for p in results.points() if p.collective in main_table]:
        table = tables.against_shared_memory if shared else tables.against_peers
        print(f"\n{table(results, points)}")
        if set(ALGORITHMS) & set(options.contenders):
            print(f"\n{tables.against_forced(results, points)}")
    if points := [p for p in results.points() if p.collective not in main_table]:
        print(f"\n{tables.other_collectives(results, points)}")
    for entry, why in results.failures.items():
        print(f"\nFailed: {entry}: {why}")

    if options.json:
        document = {
            "version": JSON_VERSION,
            "collective": ",".join(options.collectives),
            "transport": options.transport,
            "setup": setup,
            **results.to_json(),
        }
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if results.failures else 0


def take_turns(options: Options, programs: Programs) -> Results:
    fields = [
        field
        for ranks in options.rank_counts()
        if (
            field := [
                e
                for name in options.contenders
                for e in entries(name, ranks, options.transport)
                if options.cases_for(e)
            ]
        )
    ]
    if not fields:
        raise Failed(
            "nothing to run: bare sockets and the floor are for 2 ranks only, and "
            "they, bf16 and the forced algorithms for all_reduce only"
        )
    # Everything is built before anything is timed.
    for field in fields:
        for entry in field:
            command(entry, programs)

    results = Results(options.transport)
    for number in range(options.rounds):
        for field in fields:
            # The order rotates, so that no contender always has the same place in a round.
            first = number * len(field) // options.rounds
            for entry in field[first:] + field[:first]:
                if entry in results.failures:
                    continue
                print(f"round {number + 1}/{options.rounds}: {entry}", file=sys.stderr)
                cases = options.cases_for(entry)
                try:
                    times = measure(
                        entry, cases, programs, options.batch_ms, options.timeout
                    )
                    results.add(entry, times)
                except Failed as failure:
                    print(failure, file=sys.stderr)
                    results.failures[entry] = str(failure)
    return results


def machine() -> dict[str, str | int]:
    model = re.search(
        r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
    )
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(cores()),
        "kernel": platform.release(),
    }


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failed as failure:
        sys.exit(f"compare.py: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
