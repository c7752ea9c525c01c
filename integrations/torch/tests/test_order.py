"""The order of collectives that share memory, and when their results are in place."""

import contextlib
import os
import random
import signal
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, PATIENCE, bytes_sent, requests_of, run, same, strided, until, values
from ringway.torch import Error

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

LAYOUTS = {
    "contiguous": torch.clone,
    "strided": strided,
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "conjugated": lambda tensor: tensor.to(torch.complex64).conj(),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.fixture
def rank_0_first():
    """Rank 0 issues all the calls of a block before the others issue any, so none may block there."""
    issued = FORK.Event()

    @contextlib.contextmanager
    def block(rank):
        assert rank == 0 or issued.wait(PATIENCE)
        yield
        issued.set()

    return block


def filled(value, layout="contiguous"):
    return LAYOUTS[layout](torch.full((2, 3, 4, 5), float(value)))


def holds(tensor, value):
    return bool((tensor.to_dense() == value).all())


def start_sum(tensor):
    """`dist.all_reduce` would not take a conjugated tensor."""
    options = dist.AllreduceOptions()
    options.asyncOp = True
    return dist.group.WORLD.allreduce([tensor], options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ending", ["wait", "future", "blocking", "destroy"])
def test_sums_into_one_tensor_run_in_order(layout, ending, rank_0_first):
    def body(rank):
        tensor = filled(rank + 1, layout)
        with rank_0_first(rank):
            start_sum(tensor)
            start_sum(tensor)
            last = None if ending == "blocking" else start_sum(tensor)
        if ending == "blocking":
            dist.group.WORLD.allreduce([tensor]).wait() if layout == "conjugated" else dist.all_reduce(tensor)
        elif ending == "destroy":
            del last
            dist.destroy_process_group()
        else:
            (last.get_future() if ending == "future" else last).wait()
        assert holds(tensor, 12), tensor

    run(2, body)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_on_views_of_one_tensor_give_what_blocking_ones_do(seed, rank_0_first):
    def program(rank, async_op):
        """All ranks make the same calls, each on views of its own."""
        common, own = random.Random(seed), random.Random(10 * seed + rank)
        memory = values(rank, 400, dtype=torch.int64)

        def view(count):
            step = own.choice([1, 1, 2, 3])
            return memory[own.randrange(len(memory) - count * step) :: step][:count]

        def blocks(count):
            return list(view(3 * count).split(count))

        for _ in range(300):
            count, root, named = common.randint(1, 12), common.randrange(3), {"async_op": async_op}
            match common.randrange(9):
                case 0:
                    dist.all_reduce(view(count), **named)
                case 1:
                    dist.broadcast(view(count), root, **named)
                case 2:
                    dist.reduce(view(count), root, **named)
                case 3:
                    dist.all_gather(blocks(count), view(count), **named)
                case 4:
                    dist.all_gather_into_tensor(view(3 * count), view(count), **named)
                case 5:
                    dist.reduce_scatter(view(count), [view(count) for _ in range(3)], **named)
                case 6:
                    dist.all_to_all_single(view(3 * count), view(3 * count), **named)
                case 7:
                    dist.gather(view(count), blocks(count) if rank == root else None, root, **named)
                case 8:
                    dist.scatter(view(count), blocks(count) if rank == root else None, root, **named)
        return memory

    def body(rank):
        with rank_0_first(rank):
            found = program(rank, async_op=True)
        dist.barrier()
        same(found, program(rank, async_op=False))

    run(3, body)


def test_a_write_waits_for_every_earlier_read(rank_0_first):
    def body(rank):
        shared, outputs = torch.full((600_000,), rank + 1.0), [torch.empty(1_200_000), torch.empty(20)]
        with rank_0_first(rank):
            dist.all_gather_into_tensor(outputs[0], shared, async_op=True)
            dist.all_gather_into_tensor(outputs[1], shared[10:20], async_op=True)
            dist.all_reduce(shared[-10:], async_op=True)
        dist.barrier()
        assert all(holds(half, one + 1) for output in outputs for one, half in enumerate(output.chunk(2)))
        assert holds(shared[-10:], 3)

    run(2, body)


def test_the_parts_of_a_coalesced_call_run_in_order():
    def body(rank):
        own, pair, four = torch.tensor([rank + 1.0]), torch.zeros(2), torch.zeros(4)
        dist.group.WORLD.allgather_into_tensor_coalesced([pair, four], [own, pair]).wait()
        assert four.tolist() == [1, 2, 1, 2]

    run(2, body)


def test_a_sparse_sum_follows_a_call_on_its_values(rank_0_first):
    def body(rank):
        tensor = filled(rank + 1, "sparse")
        with rank_0_first(rank):
            start_sum(tensor.values())
            work = start_sum(tensor)
        work.wait()
        assert holds(tensor, 6)

    run(2, body)


def test_calls_that_do_not_conflict_overlap_and_messages_are_never_held_back():
    checked = FORK.Event()

    def body(rank):
        dist.barrier()
        memory = torch.ones(3000)
        calls = [
            lambda: dist.all_reduce(memory[:1000], async_op=True),
            lambda: dist.all_reduce(memory[1000:2000], async_op=True),
            lambda: dist.broadcast(memory[2000:], 0, async_op=True),
            lambda: dist.broadcast(memory[2000:], 0, async_op=True),
            lambda: dist.all_reduce(memory, async_op=True),
        ]
        if rank == 1:
            dist.recv(message := torch.zeros(1), 0)
            dist.send(message, 0)
            assert checked.wait(PATIENCE)
        works = [call() for call in calls]
        if rank == 0:
            assert [requests_of(work)[0].operation is not None for work in works] == [True] * 4 + [False]
            dist.send(memory[-1:], 1)
            dist.recv(torch.zeros(1), 1)
            checked.set()
        works[-1].wait()
        assert holds(memory[:2000], 4) and holds(memory[2000:], 2)

    run(2, body)


def test_a_refusal_keeps_its_place_behind_a_deferred_call(rank_0_first):
    def body(rank):
        tensor, crooked = torch.ones(4), torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
        with rank_0_first(rank):
            # Only rank 0 defers any of these.
            for _ in range(2):
                dist.all_reduce(tensor, async_op=rank == 0)
            with pytest.raises(Error, match="cannot combine"):
                dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND)
        with pytest.raises(Error, match="misaligned"):
            dist.all_reduce(crooked)
        dist.all_reduce(tensor)
        assert holds(tensor, 8)

    run(2, body)


@pytest.mark.parametrize("layout", ["strided", "channels_last", "conjugated", "sparse"])
@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_completes_earlier_calls_and_a_later_wait_writes_nothing(layout, async_op):
    def body(rank):
        work = start_sum(tensor := filled(rank + 1, layout))
        barrier = dist.barrier(async_op=async_op)
        assert not async_op or barrier.wait()
        assert holds(tensor, 3)
        tensor.mul_(10)
        assert work.is_completed() and work.wait()
        assert holds(tensor, 30)

    run(2, body)


def test_results_arrive_with_no_wait_even_while_a_callback_blocks(rank_0_first):
    def body(rank):
        tensor, received, arrived = filled(rank + 1, "strided"), filled(0, "strided"), threading.Event()
        with rank_0_first(rank):
            first = dist.barrier(async_op=True).get_future()
            blocked = first.then(lambda _: rank == 1 or arrived.wait(PATIENCE))
            for _ in range(3):
                start_sum(tensor)
            dist.irecv(received, 1 - rank)
        dist.send(filled(7), 1 - rank)
        until(lambda: holds(tensor, 12) and holds(received, 7))
        arrived.set()
        assert blocked.wait()

    run(2, body)


def test_a_barrier_reports_a_sparse_mismatch_that_nobody_waited_for():
    def body(rank):
        start_sum(torch.ones(2 + rank).to_sparse())
        with pytest.raises(Error, match="passed") as failure:
            dist.barrier()
        return failure.value.kind

    assert run(2, body) == ["Mismatch"] * 2


def test_dropped_deferred_calls_release_their_tensor(rank_0_first):
    def body(rank):
        tensor = filled(1, "strided")
        storage = weakref.ref(tensor.untyped_storage())
        with rank_0_first(rank):
            for _ in range(3):
                start_sum(tensor)
            del tensor
            assert rank == 1 or storage() is not None
        until(lambda: bytes_sent() and storage() is None)

    run(2, body)


@pytest.mark.parametrize("way", ["wait", "call", "group", "interrupt"])
def test_a_deferred_call_does_not_wait_for_ever(way):
    over = FORK.Event()

    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.3 if way == "group" else PATIENCE))
        if rank == 1:
            return over.wait(PATIENCE)
        tensor = filled(1, "strided")
        works = [dist.all_reduce(tensor, group=group, async_op=True) for _ in range(3)]
        if way == "wait":
            with pytest.raises(Error, match="it goes on"):
                works[-1].wait(timedelta(seconds=0.3))
            assert not works[-1].is_completed()
            group.abort()
        elif way == "call":
            with pytest.raises(Error, match="its timeout") as failure:
                group.monitored_barrier(timedelta(seconds=0.3))
            assert failure.value.kind == "Timeout"
        elif way == "group":
            with pytest.raises(Error, match="rank 1"):
                works[-1].wait()
        else:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                works[-1].wait()
        assert all(work.is_completed() and not work.is_success() for work in works) and holds(tensor, 1)
        over.set()

    run(2, body)
