"""Calls that overlap with the program, and waits that end badly."""

import gc
import os
import signal
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, PATIENCE, run, same, until, values
from ringway.torch import Error

# Far more than sockets and shared memory can hold.
LARGE = 8_000_000


def test_a_started_call_goes_on_while_the_program_does_something_else():
    finished = FORK.Event()

    def body(rank):
        work = dist.all_reduce(tensor := values(rank, LARGE), async_op=True)
        if rank == 0:
            assert finished.wait(PATIENCE)
        work.wait()
        finished.set()
        same(tensor, values(0, LARGE) + values(1, LARGE))

    run(2, body)


def test_other_threads_run_during_a_wait():
    def body(rank):
        side, started = dist.new_group(), threading.Event()

        def unblock():
            assert started.wait(PATIENCE)
            for _ in range(100):
                dist.barrier(side)

        thread = threading.Thread(target=unblock)
        thread.start()
        started.set()
        if rank == 1:
            thread.join()
        dist.barrier()
        thread.join()

    run(2, body)


def test_futures_give_the_list_of_outputs_and_callbacks_may_call_again():
    def again(future):
        [tensor] = future.value()
        return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]

    def body(rank):
        never = dist.irecv(torch.empty(1), 1 - rank).get_future()
        proceed = dist.irecv(torch.empty(1), 0, tag=1) if rank else None
        if rank:
            proceed.wait()
        chain = dist.all_reduce(torch.ones(3), async_op=True).get_future().then(again)
        if not rank:
            dist.send(torch.ones(1), 1, tag=1)
        same(chain.wait(), torch.full((3,), 4.0))
        assert not never.done()

    run(2, body)


def test_a_callback_may_post_a_receive_before_its_send():
    attached = FORK.Barrier(3)

    def body(rank):
        def exchange(_):
            receiving = dist.irecv(received, 1 - rank).get_future()
            dist.send(torch.tensor(rank), 1 - rank)
            receiving.then(lambda _: dist.barrier(pair, async_op=True).get_future().wait()).wait()

        received, pair = torch.tensor(-1), dist.new_group([0, 1])
        if rank == 2:
            attached.wait(PATIENCE)
            return dist.barrier()
        chain = dist.barrier(async_op=True).get_future().then(exchange)
        attached.wait(PATIENCE)
        chain.wait()
        return received.item()

    assert run(3, body) == [1, 0, None]


@pytest.mark.parametrize("call", ["all_reduce", "reduce"])
def test_a_call_keeps_its_memory_when_its_tensor_is_given_other(call):
    replaced = FORK.Event()

    def body(rank):
        dist.all_reduce(tensor := torch.ones(4))
        assert rank == 0 or replaced.wait(PATIENCE)
        work = getattr(dist, call)(tensor, *[0] * (call == "reduce"), async_op=True)
        storage = weakref.ref(tensor.untyped_storage())
        tensor.data = torch.zeros(1)
        # Rank 1's call may have ended already.
        assert rank == 1 or storage() is not None
        replaced.set()
        work.wait()

    run(2, body)


def test_a_dropped_handle_keeps_its_tensor_until_the_call_has_ended():
    dropped = FORK.Event()

    def body(rank):
        tensor = values(rank, LARGE)
        if rank == 0:
            dist.all_reduce(tensor, async_op=True)
            storage = weakref.ref(tensor.untyped_storage())
            del tensor
            gc.collect()
            assert storage() is not None
            dropped.set()
            dist.recv(torch.empty(1), 1)
            while storage() is not None:
                dist.barrier(dist.new_group([0], use_local_synchronization=True))
        else:
            assert dropped.wait(PATIENCE)
            dist.all_reduce(tensor)
            same(tensor, values(0, LARGE) + values(1, LARGE))
            dist.send(torch.empty(1), 0)

    run(2, body)


def test_a_wait_that_runs_out_leaves_the_call_going():
    waited = FORK.Event()

    def body(rank):
        assert rank == 0 or waited.wait(PATIENCE)
        work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
        if rank == 0:
            with pytest.raises(Error, match="it goes on"):
                work.wait(timedelta(milliseconds=10))
            assert not work.is_completed()
            waited.set()
        assert work.wait() and work.is_completed() and work.is_success()
        same(tensor, torch.full((2,), 2.0))

    run(2, body)


@pytest.mark.parametrize("way", ["group", "call"])
def test_a_deadline_names_the_rank_that_is_late(way):
    over = FORK.Event()

    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.3 if way == "group" else PATIENCE))
        if rank == 1:
            return over.wait(PATIENCE)
        with pytest.raises(Error, match="rank 1") as failure:
            dist.barrier(group) if way == "group" else group.monitored_barrier(timedelta(seconds=0.3))
        over.set()
        assert "`timeout` of init_process_group" in str(failure.value) and "RINGWAY_" not in str(failure.value)
        return failure.value.kind

    assert run(2, body) == ["Timeout", True]


@pytest.mark.parametrize("way", ["wait", "future", "timeout"])
def test_a_message_counts_its_time_from_its_wait(way):
    overdue = FORK.Event()

    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        dist.barrier()
        if rank == 1:
            assert overdue.wait(PATIENCE)
            sending = dist.isend(torch.ones(1), 0, group)
            receiving = dist.irecv(torch.empty(LARGE), 0, group)
            return sending.wait(timedelta(seconds=PATIENCE)) and receiving.wait(timedelta(seconds=PATIENCE))
        works = [dist.irecv(received := torch.zeros(1), 1, group), dist.isend(torch.ones(LARGE), 1, group)]
        futures = [work.get_future() for work in works if way == "future"]
        threading.Timer(2, overdue.set).start()
        if way != "timeout":
            assert overdue.wait(PATIENCE)
            until(lambda: all(one.done() for one in futures) and all(one.is_completed() for one in works))
        for work in works:
            assert work.wait(timedelta(seconds=PATIENCE)) if way == "timeout" else work.wait()
        assert received == 1

    run(2, body)


@pytest.mark.parametrize("way", ["wait", "future"])
def test_a_message_that_is_waited_for_runs_out_of_time(way):
    over = FORK.Event()

    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.3))
        if rank == 1:
            return over.wait(PATIENCE)
        work = dist.irecv(torch.empty(1), 1, group)
        with pytest.raises(RuntimeError, match="rank 1"):
            (work.get_future() if way == "future" else work).wait()
        with pytest.raises(RuntimeError, match="rank 1"):
            torch.futures.wait_all([work.get_future()])
        with pytest.raises(RuntimeError, match="rank 1"):
            work.get_future().then(lambda done: done.value()).wait()
        over.set()
        return work.exception().kind

    assert run(2, body) == ["Timeout", True]


def test_a_wait_does_not_count_the_time_in_which_its_process_was_stopped():
    pid, waiting = FORK.Value("i", 0), FORK.Event()

    def body(rank):
        if rank == 0:
            pid.value, work = os.getpid(), dist.irecv(torch.empty(1), 1)
            threading.Timer(0.2, waiting.set).start()
            return work.wait(timedelta(seconds=3))
        assert waiting.wait(PATIENCE)
        os.kill(pid.value, signal.SIGSTOP)
        time.sleep(4)
        os.kill(pid.value, signal.SIGCONT)
        time.sleep(0.5)
        dist.send(torch.ones(1), 0)

    assert run(2, body) == [True, None]


def test_the_callback_of_a_message_may_wait_for_that_of_a_later_one():
    attached = FORK.Event()

    def body(rank):
        if rank == 1:
            assert attached.wait(PATIENCE)
            return [dist.send(torch.ones(1), 0) for _ in range(5)]
        entered = threading.Barrier(5)
        futures = [dist.irecv(torch.empty(1), 1).get_future().then(lambda _: entered.wait(PATIENCE)) for _ in range(5)]
        attached.set()
        assert sorted(torch.futures.wait_all(futures)) == list(range(5))

    run(2, body)


def test_a_receive_whose_handle_is_dropped_still_takes_its_message():
    posted = FORK.Event()

    def body(rank):
        if rank == 1:
            assert posted.wait(PATIENCE)
            return [dist.send(torch.tensor(number), 0) for number in (111, 222)]
        dist.irecv(first := torch.tensor(0), 1)
        posted.set()
        dist.recv(second := torch.tensor(0), 1)
        assert (first, second) == (111, 222)

    run(2, body)


def test_ctrl_c_interrupts_a_wait_and_the_others_hear_of_it():
    interrupted = FORK.Event()

    def body(rank):
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                work.wait()
            interrupted.set()
        assert interrupted.wait(PATIENCE)
        with pytest.raises(Error, match="rank 0 .* interrupted by KeyboardInterrupt"):
            dist.recv(torch.ones(1), 1 - rank)

    run(2, body)


def test_ctrl_c_interrupts_the_start():
    def body(rank, start):
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                options = {"store": dist.HashStore(), "rank": 0, "world_size": 2}
                dist.init_process_group("ringway", **options)

    run(1, body, None, env={"RINGWAY_IFNAME": "lo"})


def test_a_mismatch_arrives_whole_through_waits_and_futures():
    def body(rank):
        work = dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]), async_op=True)
        with pytest.raises(RuntimeError) as through_future:
            work.get_future().wait()
        with pytest.raises(dist.DistBackendError) as failure:
            work.wait()
        assert work.exception().kind == "Mismatch" and not work.is_success()
        assert str(failure.value) in str(through_future.value)
        return str(failure.value)

    for text in run(2, body):
        assert "f32" in text and "i32" in text and text.count("\n") >= 2


def test_factors_that_differ_are_a_mismatch():
    def body(rank):
        with pytest.raises(Error) as failure:
            dist.all_reduce(torch.ones(4), dist._make_nccl_premul_sum(torch.tensor([rank + 1.0])))
        return failure.value.kind

    assert run(2, body) == ["Mismatch"] * 2


def test_futures_complete_in_the_order_issued_whichever_was_asked_for_first():
    def body(rank):
        if rank == 0:
            first, second = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
            later = second.get_future()
            dist.send(first.get_future().wait()[0], 1)
            return later.wait()[0].item()
        dist.all_reduce(torch.ones(1))
        dist.recv(total := torch.empty(1), 0)
        dist.all_reduce(total)
        return total.item()

    assert run(2, body) == [3, 3]
