"""The command line of compare.py."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from contenders import (
    ALGORITHMS,
    ALL_REDUCE,
    BARRIER,
    COLLECTIVES,
    MPIS,
    NAMES,
    ONLY_OVER,
    OTHERS,
    PEERS,
    SHM,
    TCP,
    TRANSPORTS,
    Case,
    Entry,
)
from programs import ROOT
from results import OTHER_SIZES, SIZES, target_sizes

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    transport: str
    collectives: list[str]
    ranks: list[int] | None
    sizes: list[int] | None
    contenders: list[str]
    rounds: int
    batch_ms: int
    timeout: int
    peers: Path
    json: Path | None

    def rank_counts(self) -> list[int]:
        return self.ranks or sorted(
            {n for name in self.collectives for n in target_sizes(name)}
        )

    def cases_for(self, entry: Entry) -> list[Case]:
        cases: list[Case] = []
        for name in self.collectives:
            targets = target_sizes(name)
            rivals = (*MPIS, "floor") if name == BARRIER else PEERS
            takes_part = name == ALL_REDUCE or entry.name in ("ringway", *rivals)
            if takes_part and entry.ranks in (self.ranks or targets):
                usual = SIZES if name == ALL_REDUCE else OTHER_SIZES
                sizes = self.sizes or targets.get(entry.ranks, usual)
                cases += [(name, size) for size in ([0] if name == BARRIER else sizes)]
        return cases


def parse(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--transport",
        choices=TRANSPORTS,
        default=TCP,
        help=f"what joins the ranks; default: {TCP}",
    )
    add(
        "--collectives",
        type=collectives,
        metavar="LIST",
        help=f"from {', '.join(COLLECTIVES)}; 'others' is all but the first two; default: {ALL_REDUCE}, and over shm {BARRIER}",
    )
    add(
        "--ranks",
        type=listed(positive),
        help="default: 2,3,4,8 for all_reduce, and 2,4 for the others",
    )
    add(
        "--sizes",
        type=listed(size),
        help="such as 8,64K,1M; default: those with targets",
    )
    add(
        "--contenders",
        type=contenders,
        help=f"from {','.join(NAMES)}; 'forced' is all the algorithms; default: all that the transport has, but over shm not 'forced'",
    )
    add("--rounds", type=positive, default=3, help="turns that each takes; default: 3")
    add(
        "--batch-ms",
        type=positive,
        default=100,
        help="the length of a timed batch; default: 100",
    )
    add(
        "--timeout",
        type=positive,
        default=300,
        help="seconds for one turn; default: 300",
    )
    add(
        "--peers",
        type=Path,
        default=ROOT / "target" / "peers",
        metavar="PREFIX",
        help="a conda prefix with the peers, created if missing; default: target/peers",
    )
    add(
        "--json",
        type=writable,
        metavar="FILE",
        help="also write every round's times here",
    )
    args = parser.parse_args()
    shared = args.transport == SHM
    args.collectives = args.collectives or (
        [ALL_REDUCE, BARRIER] if shared else [ALL_REDUCE]
    )
    other = TCP if shared else SHM
    left_out = (*ONLY_OVER[other], *(ALGORITHMS if shared else ()))
    args.contenders = args.contenders or [n for n in NAMES if n not in left_out]
    if misplaced := [name for name in ONLY_OVER[other] if name in args.contenders]:
        parser.error(f"{' and '.join(misplaced)} can run only over {other}")
    return Options(**vars(args))


def listed(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(
        dict.fromkeys(item(part.strip()) for part in text.split(","))
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 up")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([KMG]?)(?:I?B)?", text.upper())
    value = int(match[1]) << 10 * ["", "K", "M", "G"].index(match[2]) if match else 0
    if value == 0 or value % 4:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a multiple of 4 bytes, like 8 or 64K"
        )
    return value


def collectives(text: str) -> list[str]:
    return chosen(text, COLLECTIVES, "others", OTHERS)


def contenders(text: str) -> list[str]:
    return chosen(text, NAMES, "forced", ALGORITHMS)


def chosen(
    text: str, known: tuple[str, ...], alias: str, meaning: tuple[str, ...]
) -> list[str]:
    names = listed(str)(text.replace(alias, ",".join(meaning)))
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(
                f"{name!r} is not one of {', '.join(known)}, {alias}"
            )
    return names


def writable(text: str) -> Path:
    path = Path(text)
    if path.exists():
        ok = not path.is_dir() and os.access(path, os.W_OK)
    else:
        ok = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    if not ok:
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path
