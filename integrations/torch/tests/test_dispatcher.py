"""What PyTorch builds on its dispatcher and on a back end's further methods, against the same on Gloo."""

import json
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import IS_BACKEND, PATIENCE, register_fake_backend, run, same, until
from ringway.torch import Error, counters
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")
only_as_backend = pytest.mark.skipif(not IS_BACKEND, reason="needs PyTorch 2.14")


def on_both(size, body, **options):
    """The results on ringway, which must be those on Gloo."""
    ours, gloos = (run(size, body, backend, **options) for backend in ("ringway", "gloo"))
    assert ours == gloos
    return ours


def double_and_sum(tensor):
    dist.all_reduce(doubled := tensor * 2)
    return doubled + 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this profiler loses an event that another thread ends")
def test_the_profiler_shows_each_call_with_its_shapes():
    def body(rank):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(3))
            dist.broadcast(torch.ones(2, 2), 0, async_op=True).wait()
            dist.all_gather([torch.ones(5), torch.ones(5)], torch.ones(5))
            (dist.send, dist.recv)[rank](torch.ones(7), 1 - rank)
        prefix = f"{dist.get_backend()}:"
        events = [event for event in profile.events() if event.name.startswith(prefix)]
        return [(event.name.removeprefix(prefix), event.input_shapes, event.is_async) for event in events]

    assert [event[0] for event in on_both(2, body)[0]] == ["all_reduce", "broadcast", "all_gather", "send"]


@only_as_backend
def test_modes_see_the_calls():
    def body(rank):
        with CommDebugMode() as mode:
            total = double_and_sum(torch.ones(2))
        with FakeTensorMode():
            fake = double_and_sum(torch.ones(3))
        dist.all_reduce(torch.ones(2, device="meta"))
        return {str(op): count for op, count in mode.get_comm_counts().items()}, total.tolist(), list(fake.shape)

    assert on_both(2, body)[0] == ({"c10d.allreduce_": 1}, [5, 5], [3])


@only_as_backend
def test_a_traced_graph_keeps_its_collective():
    def body(rank):
        return make_fx(double_and_sum)(torch.zeros(2))(torch.full((2,), rank + 1.0)).tolist()

    # On Gloo the graph goes on without waiting for the sum.
    assert run(2, body) == [[7, 7]] * 2


@pytest.mark.skipif(IS_BACKEND, reason="only a whole process group goes past the dispatcher")
@pytest.mark.parametrize(
    "trace", [lambda call, tensor: make_fx(call)(tensor), lambda call, tensor: torch.jit.trace(call, tensor)]
)
def test_a_tracer_that_would_miss_a_collective_is_refused(trace):
    def body(rank):
        double_and_sum(torch.ones(2))
        with pytest.raises(Error, match="tracer cannot see"):
            trace(double_and_sum, torch.ones(2))
        return double_and_sum(torch.ones(2)).tolist()

    assert run(2, body) == [[5, 5]] * 2


@only_as_backend
def test_function_transforms_work_around_a_collective():
    def body(rank):
        def loss(weights):
            dist.all_reduce(scale := torch.full((2,), rank + 1.0))
            return (weights * scale).sum()

        return torch.func.grad(loss)(torch.ones(2)).tolist()

    assert on_both(2, body) == [[3, 3]] * 2


@only_as_backend
@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddps_own_hooks_work(hook):
    def body(rank):
        network = DistributedDataParallel(torch.nn.Linear(2, 1))
        network._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        network(torch.full((1, 2), rank + 1.0)).sum().backward()
        return network.module.weight.grad.tolist()

    assert on_both(2, body) == [[[1.5, 1.5]]] * 2


@only_as_backend
@pytest.mark.parametrize("devices", ["cpu:ringway,cuda:gloo", "cpu:ringway,cuda:fake", "cuda:fake,cpu:ringway"])
def test_each_device_of_a_map_keeps_its_back_end(devices):
    def body(rank, start):
        register_fake_backend()
        start(devices)
        for group in (dist.group.WORLD, dist.new_group()):
            calls = counters(group).calls
            dist.all_reduce(tensor := torch.ones(1), group=group)
            assert tensor == 2 and counters(group).calls == calls + 1
            assert f"cuda:{group._get_backend(torch.device('cuda')).name()}" in devices

    run(2, body, None)


@only_as_backend
def test_a_group_can_be_split_and_leave_ranks_out():
    def body(rank):
        split = dist.group.WORLD.split_group([0, 2], timeout=timedelta(seconds=77), group_name="ends")
        if split is None:
            return None
        split.allreduce([tensor := torch.tensor(rank + 1)]).wait()
        return split.rank(), tensor.item(), split.group_name, split._get_backend(CPU).options._timeout.seconds

    assert on_both(3, body) == [(0, 4, "ends", 77), None, (1, 4, "ends", 77)]


@only_as_backend
def test_the_flight_recorder_has_the_calls():
    def body(rank):
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(2), 0)
        # From PyTorch 2.16 on, each back end has a recorder of its own.
        named = {"backend": "ringway"} if "backend" in c10d._dump_fr_trace_json.__doc__ else {}
        entries = json.loads(c10d._dump_fr_trace_json(**named))["entries"]
        return [(entry["profiling_name"].split(":")[1], entry["input_sizes"]) for entry in entries]

    found = run(2, body, env={"TORCH_FR_BUFFER_SIZE": "10"})[0]
    assert [(name.replace("_", ""), sizes) for name, sizes in found] == [("allreduce", [[3]]), ("broadcast", [[2]])]


def test_a_blocking_call_may_be_registered_as_a_graphs_input():
    def body(rank):
        for _ in range(2):
            with functional.allow_inflight_collective_as_graph_input_ctx():
                dist.all_reduce(tensor := torch.ones(1))
                functional.wait_tensor(tensor)
        return tensor.item()

    assert on_both(2, body) == [2, 2]


@only_as_backend
def test_a_gather_into_one_tensor_is_traced():
    def gather(own):
        dist.gather_single(own, whole := torch.zeros(2, 1) if dist.get_rank() == 0 else None, 0)
        return own if whole is None else whole

    def body(rank):
        return make_fx(gather)(torch.zeros(1))(torch.tensor([rank + 5.0])).tolist()

    assert run(2, body) == [[[5], [6]], [6]]


@only_as_backend
def test_the_handles_of_other_python_back_ends_are_left_alone():
    class Work(dist.Work):
        pass

    def body(rank):
        with pytest.raises(RuntimeError, match="not implemented"):
            Work().get_future()
        return Work().is_completed()

    assert run(1, body) == [False]


def test_a_future_is_complete_once_its_call_is_seen_to_have_ended():
    def body(rank):
        for _ in range(50):
            work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
            work.get_future().then(lambda _, tensor=tensor: tensor.div_(2))
            work.wait()
            assert tensor == 1
            (work := dist.all_reduce(tensor, async_op=True)).wait()
            assert work.get_future().value()[0] == 2
            future = (work := dist.all_reduce(tensor, async_op=True)).get_future()
            until(work.is_completed)
            assert future.value()[0] == 4

    run(2, body)


def test_ddp_takes_uneven_inputs():
    def body(rank):
        torch.manual_seed(0)
        network = DistributedDataParallel(torch.nn.Linear(1, 1))
        with network.join(divide_by_initial_world_size=False):
            for _ in range(2 + rank):
                network(torch.ones(1, 1)).sum().backward()
        return network.module.weight.grad.item()

    assert on_both(2, body) == [2, 3]


def test_sequence_numbers_count_the_calls():
    def body(rank):
        numbers = [dist.group.WORLD._get_sequence_number_for_group()]
        for call in (
            dist.all_reduce,
            dist.all_reduce,
            lambda tensor: dist.broadcast(tensor, 0),
            lambda _: dist.barrier(),
        ):
            call(torch.ones(1))
            numbers.append(dist.group.WORLD._get_sequence_number_for_group())
        return [number - numbers[0] for number in numbers]

    assert on_both(2, body) == [[0, 1, 2, 3, 4]] * 2


def test_a_timeout_can_be_changed_and_its_passing_is_kept():
    def body(rank):
        group = dist.new_group()
        backend = group._get_backend(CPU)
        assert backend.get_error() == c10d.ErrorType.SUCCESS
        dist.barrier()
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=200), group)
            assert backend.options._timeout == timedelta(milliseconds=200)
            with pytest.raises(Error, match="200ms"):
                dist.all_reduce(torch.ones(1), group=group)
        until(lambda: backend.get_error() == c10d.ErrorType.TIMEOUT)
        dist.barrier()

    run(2, body)


@pytest.mark.parametrize("call", [dist.all_reduce, lambda tensor: dist.recv(tensor, 1)])
def test_a_signal_early_in_a_blocking_call_fails_the_group(call):
    def body(rank):
        def interrupt(*_):
            if counters().calls > calls:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
                raise InterruptedError

        side = dist.new_group()
        calls = counters().calls
        if rank == 0:
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
            with pytest.raises(InterruptedError):
                call(torch.ones(2))
        dist.barrier(side)
        with pytest.raises(Error, match="interrupted by InterruptedError"):
            dist.barrier()

    run(2, body)


def test_a_death_shows_with_no_call_and_its_error_names_the_process():
    def body(rank):
        dist.all_gather_object(pids := [None, None], os.getpid())
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.send(torch.empty(1), 1)
        until(lambda: dist.group.WORLD._get_backend(CPU).get_error() == c10d.ErrorType.COMM_ERROR)
        with pytest.raises(Error) as failure:
            dist.barrier()
        assert failure.value.culprit == (1, os.uname().nodename, pids[1])

    run(2, body, dying=[1])


def test_monitored_barrier_names_the_late_rank():
    def body(rank):
        group = dist.new_group()
        dist.monitored_barrier(group)
        group.monitored_barrier()
        if rank != 1:
            with pytest.raises(Error, match="rank 1") as failure:
                dist.monitored_barrier(group, timedelta(milliseconds=300 if rank == 0 else 1000 * PATIENCE))
            assert failure.value.kind == "Timeout"
        dist.barrier()

    run(3, body)


def test_a_receive_takes_a_shorter_message():
    def body(rank):
        if rank == 0:
            return [dist.send(torch.ones(length), 1) for length in (2, 1)] and None
        dist.recv(first := torch.zeros(3), 0)
        dist.irecv(second := torch.zeros(3)).wait()
        return first.tolist(), second.tolist()

    assert on_both(2, body)[1] == ([1, 1, 0], [1, 0, 0])


def test_an_expanded_tensor_takes_a_result_unless_that_would_lose_values():
    def body(rank):
        dist.all_reduce(expanded := torch.tensor([[1.0], [2.0]]).expand(2, 3))
        same(expanded, torch.tensor([[2.0], [4.0]]).expand(2, 3))
        if rank == 0:
            return dist.broadcast(torch.arange(3.0), 0)
        with pytest.raises(Error, match="share memory"):
            dist.broadcast(torch.ones(1).expand(3), 0)

    run(2, body)


@only_as_backend
def test_gloo_beside_ringway_keeps_its_handles_and_its_lazy_views():
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        work = dist.all_reduce(tensor := torch.ones(1), group=gloo, async_op=True)
        until(work.is_completed)
        same(work.get_future().wait()[0], tensor)
        dist.all_gather(parts := [torch.empty(1), torch.empty(1)], torch.tensor([rank * 1j]).conj().imag, group=gloo)
        return gloo.name(), dist.group.WORLD.name(), [part.item() for part in parts]

    assert run(2, body) == [("gloo", "ringway", [0, -1])] * 2
