"""An in-place sum allreduce of CUDA tensors under PyTorch's Gloo back end.

Usage: ringway run --ranks N -- python gloo_cuda.py STORE_FILE DEVICE WARM_UPS CALLS BYTES...

It is timed as `ringway bench` is, and prints for each size the mean microseconds a call on the
slowest rank. DEVICE is a name of PyTorch's, such as cuda:0.
"""

import os
import sys
import time

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

PERIOD = 251


def main() -> None:
    store_file, device, warm_ups, calls, *sizes = sys.argv[1:]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    # The TCP store would listen on every interface.
    store = dist.FileStore(store_file, ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    for size in sizes:
        pattern = (torch.arange(int(size) // 4, device=device) % PERIOD).float()
        values = pattern * (rank + 1)
        dist.all_reduce(values)
        if not torch.equal(values, pattern * (ranks * (ranks + 1) // 2)):
            sys.exit(f"wrong sum of {size} bytes")
        values.zero_()
        repeat(values, int(warm_ups))
        dist.barrier()
        slowest = torch.tensor([repeat(values, int(calls)) / int(calls)])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        if rank == 0:
            print(size, f"{slowest.item() * 1e6:.1f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def repeat(values: torch.Tensor, calls: int) -> float:
    """The seconds that they take."""
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(values)
    # Gloo returns once the copy back is queued.
    if values.is_cuda:
        torch.cuda.synchronize(values.device)
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
