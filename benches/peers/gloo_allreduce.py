"""Allreduce under PyTorch's Gloo back end, timed as method.h says.

Usage: ringway run --ranks N -- python gloo_allreduce.py STORE_FILE BYTES...

The times include PyTorch's dispatch and its hand-off to Gloo's threads, as its users' do.
"""

import os
import statistics
import sys
import time

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

BATCHES = 5
WARM_UPS = 2
BATCH_SECONDS = 0.1
MAX_CALLS = 10_000
PERIOD = 251


def main() -> None:
    store_file, *sizes = sys.argv[1:]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    # The TCP store would listen on every interface.
    store = dist.FileStore(store_file, ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    for size in sizes:
        seconds = time_size(rank, ranks, int(size) // 4)
        if rank == 0:
            print(size, f"{seconds * 1e6:.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def time_size(rank: int, ranks: int, count: int) -> float:
    pattern = torch.arange(PERIOD, dtype=torch.float32).repeat(count // PERIOD + 1)
    x = pattern[:count] + rank
    dist.all_reduce(x)
    if not torch.equal(x, pattern[:count].mul_(ranks).add_(ranks * (ranks - 1) // 2)):
        sys.exit("wrong sum")
    del pattern
    x.zero_()

    calls = 1
    for _ in range(WARM_UPS):
        calls = max(1, min(MAX_CALLS, int(BATCH_SECONDS / batch(x, calls))))
    return statistics.median(batch(x, calls) for _ in range(BATCHES))


def batch(x: torch.Tensor, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(x)
    seconds = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds.item())


if __name__ == "__main__":
    main()
