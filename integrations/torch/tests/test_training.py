"""PyTorch's ways of training in parallel, against the same on Gloo."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from ranks import run, same
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

# Optimisers load this at their first use, which would take seconds in every rank.
import torch._dynamo  # isort: skip


def model(seed=0, sparse=False):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(50, 16, sparse=sparse), nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 5))


def train(network, *ranks, steps=8):
    """Returns the weights, after training on the data of these ranks."""
    optimiser = torch.optim.SGD(network.parameters(), lr=0.5)
    data = [torch.Generator().manual_seed(rank) for rank in ranks]
    for _ in range(steps):
        tokens = torch.cat([torch.randint(50, (12,), generator=source) for source in data])
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(tokens), tokens % 5).backward()
        optimiser.step()
    return weights(network)


def weights(network):
    whole = [one.full_tensor() if isinstance(one, DTensor) else one for one in network.parameters()]
    return torch.cat([one.detach().flatten() for one in whole]).tolist()


def ddp(rank, hook=None, **options):
    # Only rank 0's first weights count, and the buckets are small so that there are several.
    network = DistributedDataParallel(model(rank, **options), bucket_cap_mb=0.001)
    if hook:
        network.register_comm_hook(None, hook)
    return network


def fsdp(mesh=None, divisor=None):
    network = model()
    for part in (network[1], network[3], network):
        fully_shard(part, mesh=mesh)
        if divisor:
            part.set_gradient_divide_factor(divisor)
    return network


WAYS = {
    "DDP": (ddp, 1e-5),
    "DDP with sparse gradients": (lambda rank: ddp(rank, sparse=True), 1e-5),
    "DDP with the fp16 hook": (lambda rank: ddp(rank, default_hooks.fp16_compress_hook), 2e-3),
    "FSDP2": (lambda rank: fsdp(), 1e-5),
    "FSDP2 on a mesh": (lambda rank: fsdp(init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))), 1e-5),
}


@pytest.mark.parametrize("way", WAYS)
def test_training_reaches_the_weights_of_one_process_and_of_gloo(way):
    wrap, tolerance = WAYS[way]
    ours, gloos = (run(4, lambda rank: train(wrap(rank), rank), backend) for backend in ("ringway", "gloo"))
    assert all(one == ours[0] for one in ours)
    assert ours[0] == pytest.approx(run(1, lambda _: train(model(), *range(4)))[0], abs=tolerance), "one process"
    # On PyTorch 2.8, FSDP2 on Gloo does not reach the weights of one process.
    if not (way.startswith("FSDP2") and torch.__version__ < "2.9"):
        assert ours[0] == pytest.approx(gloos[0], abs=tolerance), "Gloo"


def test_a_divisor_of_fsdp2s_own():
    """Gloo lacks the scaled sum that this takes."""
    custom, plain = run(2, lambda rank: [train(fsdp(divisor=divisor), rank, steps=1) for divisor in (8, None)])[0]
    first = run(1, lambda rank: weights(model()))[0]
    assert custom == pytest.approx([start + (end - start) / 4 for start, end in zip(first, plain)], abs=1e-6)


def test_a_rank_killed_during_backward_is_an_exception_on_the_others():
    def body(rank):
        network = ddp(rank)
        train(network, rank, steps=3)
        dist.barrier()
        if rank == 1:
            network.module[1].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(RuntimeError, match=r"rank 1 \("):
            train(network, rank, steps=1)

    run(3, body, dying=[1])


def test_dtensor():
    def body(rank):
        mesh, whole = init_device_mesh("cpu", (3,)), torch.arange(70.0).view(10, 7)
        rows = distribute_tensor(whole + rank, mesh, [Shard(0)])
        same(rows.redistribute(placements=[Shard(1)]).to_local(), whole.chunk(3, 1)[rank])
        same((rows.t() @ rows).full_tensor(), whole.t() @ whole)
        partial = DTensor.from_local(whole, mesh, [Partial()])
        same(partial.redistribute(placements=[Shard(0)]).to_local(), 3 * whole.chunk(3)[rank])
        same(distribute_tensor(whole + rank, mesh, [Replicate()]).to_local(), whole)

    run(3, body)


@pytest.mark.parametrize("background", [False, True])
def test_a_checkpoint_of_three_ranks_loads_on_two(background, tmp_path):
    def save(rank):
        trained = train(network := fsdp(), rank, steps=2)
        if background:
            checkpoint.async_save(network.state_dict(), checkpoint_id=tmp_path).result()
        else:
            checkpoint.save(network.state_dict(), checkpoint_id=tmp_path)
        return trained

    def load(rank):
        network = fsdp()
        checkpoint.load(network.state_dict(), checkpoint_id=tmp_path)
        return weights(network)

    saved = run(3, save)[0]
    assert run(2, load) == [saved, saved]


def test_compiled_code_may_make_calls():
    def share(tensor):
        tensor = tensor + 1
        dist.broadcast(tensor, 1)
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        return tensor * 10

    def body(rank):
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), backend="eager")
        # DDP broadcasts its buckets in the second step.
        for _ in range(3):
            model(torch.tensor([float(rank)])).sum().backward()
        return model.module.weight.grad.item(), torch.compile(share, backend="eager")(torch.tensor(rank)).item()

    assert run(2, body) == [(1.5, 40)] * 2
