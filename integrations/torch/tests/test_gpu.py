"""What programs do with a GPU, with all ranks sharing one. tests/gpu.sh runs these.

Without `TEST_DEVICE=cuda` the same steps are taken on the CPU, with smaller sizes and Gloo in NCCL's place. That checks
only the tests themselves.
"""

import contextlib
import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, IS_BACKEND, PATIENCE, run, same, values
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.skipif(DEVICE is None, reason="tests/gpu.sh runs it")

ON_GPU = DEVICE == "cuda"
OTHER = "nccl" if ON_GPU else "gloo"
COUNT = 3_000_001 if ON_GPU else 30_001
# About a quarter of a second.
BUSY_CYCLES = 400_000_000


def side_stream():
    if not ON_GPU:
        return contextlib.nullcontext()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)


def keep_stream_busy():
    if ON_GPU:
        torch.cuda._sleep(BUSY_CYCLES)


def let_nccl_share_the_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless they seem to be on different hosts."""
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")


def check_sum(rank, ranks, group=None, device=DEVICE):
    dist.all_reduce(tensor := values(rank, COUNT).to(device), group=group)
    same(tensor, sum(values(one, COUNT) for one in ranks).to(device))


def test_rows_and_columns_of_a_matrix_are_sent_and_received():
    def body(rank):
        mine, theirs, other = values(rank, 600, 700), values(1 - rank, 600, 700), 1 - rank
        expected = mine.clone()
        expected[-1, 1:-1], expected[1:-1, -1] = theirs[1, 1:-1], theirs[1:-1, 1]
        keep_stream_busy()
        edges = [(dist.isend, mine[1, 1:-1]), (dist.isend, mine[1:-1, 1])]
        edges += [(dist.irecv, mine[-1, 1:-1]), (dist.irecv, mine[1:-1, -1])]
        for work in dist.batch_isend_irecv([dist.P2POp(call, edge, other) for call, edge in edges]):
            work.wait()
        same(mine, expected)

    run(2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_waits_for_work_that_is_queued_on_a_side_stream(async_op):
    def body(rank):
        source, tensor = values(rank, COUNT), torch.zeros(COUNT)
        with side_stream():
            keep_stream_busy()
            work = dist.all_reduce(tensor.copy_(source), async_op=async_op)
        assert not async_op or work.wait()
        same(tensor, values(0, COUNT) + values(1, COUNT))

    run(2, body)


def test_a_tensor_that_is_freed_while_its_call_runs_is_not_reused():
    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1, device="cpu"), 0)
        output = torch.empty(2 * COUNT)
        works = [dist.all_gather_into_tensor(output, values(rank, COUNT), async_op=True)]
        works.append(dist.all_reduce(values(rank, COUNT), async_op=True))
        later = [torch.full((COUNT,), 9.0) for _ in range(8)]
        if rank == 0:
            dist.send(torch.empty(1, device="cpu"), 1)
        assert all(work.wait() for work in works)
        same(output, torch.cat([values(0, COUNT), values(1, COUNT)]))
        same(later, [torch.full((COUNT,), 9.0)] * 8)

    run(2, body)


@pytest.mark.parametrize("expandable", [False, True])
def test_over_two_gibibytes_from_either_allocator(expandable):
    def body(rank):
        if ON_GPU:
            torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expandable}")
        rows = 2**21 + 1001 if ON_GPU else 1001
        pattern = torch.arange(rows, dtype=torch.int32).unsqueeze(1) + torch.arange(256, dtype=torch.int32)
        dist.all_reduce(tensor := pattern + rank)
        assert torch.equal(tensor, pattern.mul_(2).add_(1))
        dist.broadcast(tensor.add_(rank), 1)
        assert torch.equal(tensor, pattern.add_(1))

    run(2, body)


def test_calls_on_the_cpu_do_not_start_cuda():
    def body(rank):
        torch.set_default_device(None)
        dist.all_reduce(torch.ones(COUNT))
        dist.broadcast_object_list([rank], 0)
        dist.barrier(dist.new_group(backend="ringway"))
        assert not torch.cuda.is_initialized()
        assert not ON_GPU or not torch._C._cuda_hasPrimaryContext(0)

    run(2, body)


@pytest.mark.parametrize("binds_device", [False, True])
def test_groups_beside_nccl(binds_device, tmp_path):
    def body(rank, _):
        let_nccl_share_the_gpu(rank)
        device = torch.device("cuda:0") if ON_GPU and binds_device else None
        meeting = {"init_method": f"file://{tmp_path}/store", "timeout": timedelta(seconds=PATIENCE)}
        dist.init_process_group(OTHER, rank=rank, world_size=3, device_id=device, **meeting)
        whole, evens = dist.new_group(backend="ringway"), dist.new_group([0, 2], backend="ringway")
        later = dist.new_group([0, 1])
        for group, ranks in [(None, [0, 1, 2]), (whole, [0, 1, 2]), (evens, [0, 2]), (later, [0, 1])]:
            if rank in ranks:
                check_sum(rank, ranks, group)
        check_sum(rank, range(3), whole, "cpu")

    run(3, body, None)


def test_the_first_call_ends_while_an_nccl_kernel_waits_for_the_peer():
    def body(rank, start):
        let_nccl_share_the_gpu(rank)
        start(OTHER)
        check_sum(rank, [0, 1])
        ours, first, second = dist.new_group(backend="ringway"), torch.ones(COUNT), torch.ones(COUNT)
        early = dist.all_reduce(first, async_op=True) if rank == 0 else None
        dist.all_reduce(second, group=ours)
        (early or dist.all_reduce(first, async_op=True)).wait()
        same([first, second], [torch.full((COUNT,), 2.0)] * 2)

    run(2, body, None)


@pytest.mark.skipif(not IS_BACKEND, reason="a device map needs PyTorch 2.14")
def test_ringway_for_the_cpu_and_nccl_for_the_gpu():
    def body(rank, start):
        let_nccl_share_the_gpu(rank)
        start(f"cpu:ringway,cuda:{OTHER}")
        evens = dist.new_group([0, 2])
        for device in ("cpu", DEVICE):
            check_sum(rank, range(3), None, device)
            if rank != 1:
                check_sum(rank, [0, 2], evens, device)

    run(3, body, None)


@pytest.mark.parametrize("way", ["DDP", "FSDP2"])
def test_a_transformer_of_100_million_parameters_gets_the_gradients_of_one_process(way):
    width = 1024 if ON_GPU else 32

    def train(network, ranks):
        optimiser = torch.optim.SGD(network.parameters(), lr=0.1)
        for step in range(3):
            inputs = torch.cat([values(10 * step + rank, 2, 16, width) for rank in ranks])
            optimiser.zero_grad()
            nn.functional.mse_loss(network(inputs), inputs.flip(1)).backward()
            optimiser.step()
        return [one.grad.full_tensor() if isinstance(one, DTensor) else one.grad for one in network.parameters()]

    def body(rank):
        torch.manual_seed(0)
        # ReLU would turn a difference in the last bit into a large one.
        shape = {"dim_feedforward": 4 * width, "dropout": 0, "activation": "gelu", "batch_first": True}
        network = nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, **shape) for _ in range(8)))
        expected = train(copy.deepcopy(network), [0, 1])
        if way == "DDP":
            network = DistributedDataParallel(network)
        else:
            mesh = init_device_mesh(DEVICE, (2,))
            for part in (*network, network):
                fully_shard(part, mesh=mesh)
        scale = max(one.abs().max().item() for one in expected)
        torch.testing.assert_close(train(network, [rank]), expected, rtol=0, atol=1e-3 * scale)

    run(2, body, env={"LOCAL_RANK": "0"})
