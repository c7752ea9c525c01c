"""torchft's nightly release, which calls `reconfigure` on a group of PyTorch's."""

import torch.distributed as dist
from replicas import REPLICA, TIMEOUT, main


def make_group():
    # Gloo needs a store that the replicas share, and ringway does not.
    store = dist.FileStore("store", -1)
    dist.init_process_group("gloo", store=store, rank=REPLICA, world_size=2, timeout=TIMEOUT, enable_reconfigure=True)
    return dist.group.WORLD


main(make_group)
