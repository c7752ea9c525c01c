"""The command line of compare.py."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from contenders import ALGORITHMS, NAMES
from programs import ROOT
from results import SIZES, TARGET_SIZES

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    ranks: list[int]
    sizes: list[int] | None
    contenders: list[str]
    rounds: int
    timeout: int
    peers: Path
    json: Path | None

    def sizes_for(self, ranks: int) -> Sequence[int]:
        return self.sizes or TARGET_SIZES.get(ranks, SIZES)


def parse(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--ranks",
        type=listed(positive),
        default=list(TARGET_SIZES),
        help="default: 2,3,4,8",
    )
    add(
        "--sizes",
        type=listed(size),
        help="such as 8,64K,1M; default: those with targets",
    )
    add(
        "--contenders",
        type=contenders,
        default=list(NAMES),
        help=f"from {','.join(NAMES)}; 'forced' is all the algorithms; default: all",
    )
    add("--rounds", type=positive, default=3, help="turns that each takes; default: 3")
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
    return Options(**vars(parser.parse_args()))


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


def contenders(text: str) -> list[str]:
    names = listed(str)(text.replace("forced", ",".join(ALGORITHMS)))
    for name in names:
        if name not in NAMES:
            raise argparse.ArgumentTypeError(
                f"{name!r} is not one of {', '.join(NAMES)}, forced"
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
