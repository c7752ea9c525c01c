"""The results as Markdown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from contenders import ALGORITHMS, ALL_REDUCE
from results import (
    AUTO_TARGET,
    BF16_TARGET,
    GLOO_TARGET,
    MPI_TARGET,
    Point,
    Results,
    Target,
    peer_target,
    shm_target,
    sockets_target,
)

EMPTY = "-"


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Point], str]


def against_peers(results: Results, points: Sequence[Point]) -> str:
    columns = [
        times(results, "ringway", "ringway"),
        times(results, "gloo", "Gloo"),
        times(results, "mpi", "Open MPI"),
        times(results, "sockets", "bare sockets"),
        ratios(results, "/ Gloo", lambda _: Target(("gloo",), 1.0), judged=False),
        ratios(results, "/ Open MPI", lambda _: Target(("mpi",), 1.0), judged=False),
        ratios(results, "/ faster peer (target 1)", peer_target),
        ratios(results, "/ sockets (target 1.1 to 64 KiB, then 1.2)", sockets_target),
    ]
    return table(points, columns)


def against_shared_memory(results: Results, points: Sequence[Point]) -> str:
    def limit(point: Point) -> str:
        if not results.has_target(point):
            return EMPTY
        target = shm_target(point)
        return f"{'≤' if target.tie_is_met else '<'} {target.limit:g}"

    columns = [
        times(results, "ringway", "ringway"),
        times(results, "mpi", "Open MPI"),
        times(results, "impi", "Intel MPI"),
        times(results, "floor", "floor"),
        ratios(results, "/ faster MPI", shm_target),
        Column("target", limit),
        ratios(results, "/ floor", lambda _: Target(("floor",), 1.0), judged=False),
        ratios(
            results, f"bf16 / f32 (target {BF16_TARGET.limit})", lambda _: BF16_TARGET
        ),
    ]
    return table(points, columns)


def against_forced(results: Results, points: Sequence[Point]) -> str:
    columns = [
        times(results, "ringway", "auto"),
        *(times(results, name, name) for name in ALGORITHMS),
        ratios(
            results, f"auto / best (target {AUTO_TARGET.limit})", lambda _: AUTO_TARGET
        ),
    ]
    return table(points, columns)


def other_collectives(results: Results, points: Sequence[Point]) -> str:
    columns = [
        times(results, "ringway", "ringway"),
        times(results, "gloo", "Gloo"),
        times(results, "mpi", "Open MPI"),
        times(results, "impi", "Intel MPI"),
        ratios(results, "/ Gloo (target < 1)", lambda _: GLOO_TARGET),
        ratios(
            results, f"/ Open MPI (target ≤ {MPI_TARGET.limit})", lambda _: MPI_TARGET
        ),
    ]
    return table(points, columns)


def times(results: Results, name: str, title: str) -> Column:
    def cell(point: Point) -> str:
        if (point, name) in results.unsupported:
            return "unsupported"
        time = results.median(point, name)
        if time is None:
            return "failed" if results.failed(point, name) else EMPTY
        return f"{time:,.{2 if time < 1 else 1 if time < 100 else 0}f}"

    return Column(title, cell)


def ratios(
    results: Results, title: str, target: Callable[[Point], Target], judged: bool = True
) -> Column:
    def cell(point: Point) -> str:
        ratio = results.ratio(point, target(point))
        if ratio is None:
            return EMPTY
        mark = {True: " met", False: " **missed**", None: ""}[
            ratio.met if judged else None
        ]
        return f"{ratio.value:.2f}{mark}"

    return Column(title, cell)


def table(points: Sequence[Point], columns: Sequence[Column]) -> str:
    """Columns with nothing in them are left out."""
    names = (EMPTY if p.collective == ALL_REDUCE else p.collective for p in points)
    cells = [
        ["collective", *names],
        ["ranks", *(str(point.ranks) for point in points)],
        ["size", *(size_text(point.bytes) for point in points)],
        *([column.title, *map(column.cell, points)] for column in columns),
    ]
    cells = [column for column in cells if set(column[1:]) != {EMPTY}]
    widths = [max(map(len, column)) for column in cells]
    rows = [list(map(str.rjust, row, widths)) for row in zip(*cells, strict=True)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def size_text(size: int) -> str:
    if size == 0:
        return EMPTY
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
