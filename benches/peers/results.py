"""The times that were measured, and the targets that they are held to."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from contenders import (
    ALGORITHMS,
    ALL_REDUCE,
    BARRIER,
    COLLECTIVES,
    MPIS,
    SHM,
    Case,
    Entry,
)

KIB = 1 << 10
MIB = 1 << 20
SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB)
TARGET_SIZES = {2: (*SIZES, 128 * MIB), 3: SIZES, 4: SIZES, 8: SIZES}
OTHER_SIZES = (KIB, MIB, 16 * MIB)


def target_sizes(collective: str) -> Mapping[int, Sequence[int]]:
    """By number of ranks."""
    if collective == BARRIER:
        return dict.fromkeys(TARGET_SIZES, (0,))
    return (
        TARGET_SIZES if collective == ALL_REDUCE else dict.fromkeys((2, 4), OTHER_SIZES)
    )


@dataclass(frozen=True)
class Point:
    collective: str
    ranks: int
    bytes: int


@dataclass(frozen=True)
class Target:
    """The most that the subject's time may be, as a multiple of the best of `rivals`."""

    rivals: tuple[str, ...]
    limit: float
    tie_is_met: bool = True
    subject: str = "ringway"
    from_bytes: int = 0


def peer_target(point: Point) -> Target:
    return Target(("gloo", "mpi"), 1.0, tie_is_met=point.ranks != 2)


def shm_target(point: Point) -> Target:
    if point.ranks != 2 or point.bytes < 64 * KIB:
        return Target(MPIS, 1.0)
    return Target(MPIS, 0.8 if point.bytes < 16 * MIB else 0.5)


def sockets_target(point: Point) -> Target:
    return Target(("sockets",), 1.1 if point.bytes <= 64 * KIB else 1.2)


BF16_TARGET = Target(("ringway",), 1.3, subject="bf16", from_bytes=MIB)
GLOO_TARGET = Target(("gloo",), 1.0, tie_is_met=False)
MPI_TARGET = Target(("mpi",), 1.05)
AUTO_TARGET = Target(ALGORITHMS, 1.15)


@dataclass(frozen=True)
class Ratio:
    value: float
    met: bool | None
    """None at a point with no target, or if a rival that could change it did not run."""


class Results:
    def __init__(self, transport: str) -> None:
        self.transport = transport
        self._times: dict[Point, dict[Entry, list[float]]] = defaultdict(dict)
        self.unsupported: set[tuple[Point, str]] = set()
        self.failures: dict[Entry, str] = {}

    def add(self, entry: Entry, times: dict[Case, float | None]) -> None:
        for (collective, size), time in times.items():
            point = Point(collective, entry.ranks, size)
            rounds = self._times[point]
            if time is None:
                self.unsupported.add((point, entry.name))
            else:
                rounds.setdefault(entry, []).append(time)

    def points(self) -> list[Point]:
        return sorted(
            self._times,
            key=lambda p: (COLLECTIVES.index(p.collective), p.ranks, p.bytes),
        )

    def failed(self, point: Point, name: str) -> bool:
        return any((e.name, e.ranks) == (name, point.ranks) for e in self.failures)

    def median(self, point: Point, name: str) -> float | None:
        """Over the rounds, of the contender's best entry."""
        if self.failed(point, name):
            return None
        rounds = [t for entry, t in self._times[point].items() if entry.name == name]
        return min(map(statistics.median, rounds), default=None)

    def ratio(self, point: Point, target: Target) -> Ratio | None:
        ours = self.median(point, target.subject)
        theirs = [t for name in target.rivals if (t := self.median(point, name))]
        if ours is None or not theirs:
            return None
        value = ours / min(theirs)
        met = value <= target.limit if target.tie_is_met else value < target.limit
        is_judged = self.has_target(point) and point.bytes >= target.from_bytes
        if not is_judged or (met and len(theirs) < len(target.rivals)):
            return Ratio(value, None)
        return Ratio(value, met)

    def has_target(self, point: Point) -> bool:
        if self.transport == SHM and point.collective not in (ALL_REDUCE, BARRIER):
            return False
        sizes = target_sizes(point.collective)
        return point.bytes in sizes.get(point.ranks, ())

    def to_json(self) -> dict[str, object]:
        return {
            "points": [self._point_json(point) for point in self.points()],
            "failures": [
                asdict(e) | {"error": why} for e, why in self.failures.items()
            ],
        }

    def _point_json(self, point: Point) -> dict[str, object]:
        targets = {"gloo": GLOO_TARGET, "mpi": MPI_TARGET}
        if point.collective == ALL_REDUCE or (point.collective, self.transport) == (
            BARRIER,
            SHM,
        ):
            targets = {
                "peers": (shm_target if self.transport == SHM else peer_target)(point),
                "sockets": sockets_target(point),
                "bf16": BF16_TARGET,
                "forced": AUTO_TARGET,
            }
        ratios = {name: self.ratio(point, target) for name, target in targets.items()}
        return asdict(point) | {
            "contenders": [
                {
                    "name": entry.name,
                    "pinned": entry.pinned,
                    "median_us": statistics.median(times),
                    "rounds_us": times,
                }
                for entry, times in self._times[point].items()
            ],
            "ratios": {name: asdict(ratio) for name, ratio in ratios.items() if ratio},
        }
