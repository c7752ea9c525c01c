"""vLLM's CPU groups: a GroupCoordinator, and the stateless group of its data-parallel engines."""

import os
from datetime import timedelta

import torch
from record import record
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state, utils

rank = int(os.environ["RANK"])
peer = 1 - rank


def values(rank):
    return torch.randn(100, generator=torch.Generator().manual_seed(rank))


def batch(rank):
    return {"hidden": values(rank), "ids": torch.arange(5) + rank, "empty": torch.empty(0), "step": rank}


def use_coordinator():
    parallel_state.init_distributed_environment(2, rank, "env://", rank, backend="gloo")
    group = parallel_state.init_model_parallel_group(
        [[0, 1]], rank, "gloo", use_message_queue_broadcaster=True, group_name="dp"
    )
    world = parallel_state.get_world_group()
    shared = {
        "same node": parallel_state.in_the_same_node_as(world.cpu_group),
        "object": world.broadcast_object({"from": rank}, src=1),
        "object by message queue": group.broadcast_object({"from": rank}),
        "tensor dict": world.broadcast_tensor_dict(batch(0) if rank == 0 else None),
        "all_reduce": group.all_reduce(values(rank)),
        "all_gather": group.all_gather(values(rank)),
        "cpu_all_reduce_": world.cpu_all_reduce_(values(rank)),
    }
    assert shared["same node"] == [True, True]
    assert (shared["object"], shared["object by message queue"]) == ({"from": 1}, {"from": 0})
    torch.testing.assert_close(shared["tensor dict"], batch(0))
    torch.testing.assert_close(shared["all_reduce"], values(0) + values(1))
    torch.testing.assert_close(shared["all_gather"], torch.cat([values(0), values(1)]))
    torch.testing.assert_close(shared["cpu_all_reduce_"], values(0) + values(1))

    for sender in (0, 1):
        if rank == sender:
            world.send_object({"from": rank}, peer)
            world.send_tensor_dict(batch(rank), peer)
        else:
            received = {"object": world.recv_object(peer), "tensor dict": world.recv_tensor_dict(peer)}
    torch.testing.assert_close(received, {"object": {"from": peer}, "tensor dict": batch(peer)})
    world.barrier()
    torch.distributed.monitored_barrier(world.cpu_group)

    record("coordinator", rank, shared=shared, own=received)
    group.destroy()
    parallel_state.destroy_distributed_environment()


def use_stateless_group():
    # Under torchrun every rank is a client of the launcher's store.
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    group = utils.stateless_init_torch_distributed_process_group(host, port, rank, 2, "gloo")
    utils.set_gloo_backend_timeout(group, timedelta(seconds=60))
    shared = {
        "unfinished": ParallelConfig.has_unfinished_dp(group, rank == 1),
        "cache bytes": ParallelConfig.sync_kv_cache_memory_size(group, 2**40 - rank),
        "cpu_all_reduce_": utils.cpu_all_reduce_(values(rank), group),
    }
    assert (shared["unfinished"], shared["cache bytes"]) == (True, 2**40 - 1)
    torch.testing.assert_close(shared["cpu_all_reduce_"], values(0) + values(1))
    record("stateless", rank, shared=shared, own=values(rank))
    utils.stateless_destroy_torch_distributed_process_group(group)


# The stateless group comes first, so that the threads recorded with it are its own.
use_stateless_group()
use_coordinator()
