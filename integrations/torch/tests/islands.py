"""Groups of the even and of the odd ranks, as written for Gloo. `tests/networks/pytorch.rs` runs it."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

timeout = timedelta(seconds=float(sys.argv[1]))
# The rendezvous comes first, so that the timeout is not spent on waiting for the others to import PyTorch.
store, rank, size = next(dist.rendezvous("env://"))
print(f"rank {rank} has met the others", flush=True)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
evens = dist.new_group(list(range(0, size, 2)), backend="gloo", timeout=timeout)
odds = dist.new_group(list(range(1, size, 2)), backend="gloo", timeout=timeout)
total = torch.full((1 << 20,), rank)
dist.all_reduce(total, group=odds if rank % 2 else evens)
print(f"rank {rank} has {total.unique().tolist()}", flush=True)
dist.destroy_process_group()
