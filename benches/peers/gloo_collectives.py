"""Collectives under PyTorch's Gloo back end, timed as method.h says.

Usage: ringway run --ranks N -- python gloo_collectives.py STORE_FILE BATCH_MS [COLLECTIVE BYTES]...

The times include PyTorch's dispatch and its hand-off to Gloo's threads, as its users' do.
Its reduce exists only in place.
"""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

BATCHES = 5
WARM_UPS = 2
MAX_CALLS = 10_000
PERIOD = 251

Call = Callable[[], object]


def main() -> None:
    store_file, batch_ms, *cases = sys.argv[1:]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    # The TCP store would listen on every interface.
    store = dist.FileStore(store_file, ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    for name, size in zip(cases[::2], cases[1::2], strict=True):
        call = checked(name, rank, ranks, int(size) // 4)
        result = (
            f"{time_call(call, int(batch_ms) / 1e3) * 1e6:.3f}"
            if call
            else "unsupported"
        )
        del call
        if rank == 0:
            print(name, size, result, flush=True)
    dist.barrier()
    dist.destroy_process_group()


def checked(name: str, rank: int, ranks: int, count: int) -> Call | None:
    """Makes one call and zeroes its input. None if Gloo lacks the call."""
    if name == "sendrecv" and ranks == 1:
        return None
    call, x, out, expected = prepare(name, rank, ranks, count)
    try:
        call()
    except RuntimeError as error:
        if re.search("not support|unsupported|not implemented", str(error)):
            return None
        raise
    if expected is not None and not torch.equal(out, expected):
        sys.exit(f"wrong result of {name}")
    x.zero_()
    return call


def prepare(
    name: str, rank: int, ranks: int, count: int
) -> tuple[Call, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The call, its input, its output, and what that must hold if this rank gets a result."""
    block, root = count // ranks, rank == 0
    own = slice(rank * block, (rank + 1) * block)
    pattern = torch.arange(PERIOD, dtype=torch.float32).repeat(count // PERIOD + 1)[
        :count
    ]

    def inputs(length: int) -> torch.Tensor:
        return pattern[:length] + rank

    def blank(length: int) -> torch.Tensor:
        return torch.full((length,), -1.0)

    def summed(part: torch.Tensor) -> torch.Tensor:
        return (part * ranks).add_(ranks * (ranks - 1) // 2)

    def from_each(part: torch.Tensor) -> torch.Tensor:
        return torch.cat([part + sender for sender in range(ranks)])

    def blocks_at_root(whole: torch.Tensor) -> list[torch.Tensor] | None:
        return list(whole.view(ranks, block)) if root else None

    match name:
        case "all_reduce":
            x = inputs(count)
            return partial(dist.all_reduce, x), x, x, summed(pattern)
        case "broadcast":
            x = inputs(count)
            return partial(dist.broadcast, x, 0), x, x, pattern
        case "reduce":
            x = inputs(count)
            return partial(dist.reduce, x, 0), x, x, summed(pattern) if root else None
        case "all_gather":
            x, out = inputs(block), blank(block * ranks)
            # Newer versions warn at each call by the older name.
            function = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            return partial(function, out, x), x, out, from_each(pattern[:block])
        case "reduce_scatter":
            x, out = inputs(block * ranks), blank(block)
            function = getattr(
                dist, "reduce_scatter_single", dist.reduce_scatter_tensor
            )
            return partial(function, out, x), x, out, summed(pattern[own])
        case "gather":
            x, out = inputs(block), blank(block * ranks if root else 0)
            call = partial(dist.gather, x, blocks_at_root(out), 0)
            return call, x, out, from_each(pattern[:block]) if root else None
        case "scatter":
            x, out = inputs(block * ranks if root else 0), blank(block)
            return (
                partial(dist.scatter, out, blocks_at_root(x), 0),
                x,
                out,
                pattern[own],
            )
        case "all_to_all":
            x, out = inputs(block * ranks), blank(block * ranks)
            return (
                partial(dist.all_to_all_single, out, x),
                x,
                out,
                from_each(pattern[own]),
            )
        case "sendrecv":
            x, out = inputs(count), blank(count)
            to, source = (rank + 1) % ranks, (rank - 1) % ranks
            return partial(shift, x, to, out, source), x, out, pattern + source
        case _:
            sys.exit("no such collective")


def shift(x: torch.Tensor, to: int, out: torch.Tensor, source: int) -> None:
    for work in (dist.irecv(out, source), dist.isend(x, to)):
        assert work is not None
        work.wait()


def time_call(call: Call, batch_seconds: float) -> float:
    calls = 1
    for _ in range(WARM_UPS):
        calls = max(1, min(MAX_CALLS, int(batch_seconds / batch(call, calls))))
    return statistics.median(batch(call, calls) for _ in range(BATCHES))


def batch(call: Call, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds.item())


if __name__ == "__main__":
    main()
