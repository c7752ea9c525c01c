"""Runs a function on the ranks of a job. They are forked, so that PyTorch is imported only once."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import ringway.torch
import torch
import torch._dynamo  # Each rank would import it.
import torch.distributed as dist
from ringway import _plugin
from ringway.torch import _backend
from ringway.torch._handles import find_work

PATIENCE = 120
# Whether the back end is one of a device, as from PyTorch 2.14 on, and not a whole process group.
IS_BACKEND = _backend.is_supported()
# Where ranks make their tensors, if they are told. tests/gpu.sh sets it.
DEVICE = os.environ.get("TEST_DEVICE")
FORK = multiprocessing.get_context("fork")


def run(size, body, backend="ringway", *, env=None, dying=(), switch=False, timeout=PATIENCE, patience=PATIENCE):
    """Returns what `body(rank)` gives on each rank. The ranks in `dying` must end with no result.

    With no back end, `body` also gets a function that makes the default group. `switch` does what
    RINGWAY_REPLACE_GLOO would have done as PyTorch was imported.
    """
    port, listening = FORK.Value("i", 0), FORK.Event()

    def start(rank, backend):
        store_options = {"timeout": timedelta(seconds=PATIENCE), "wait_for_workers": False}
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, size, True, **store_options)
            port.value = store.port
            listening.set()
        else:
            assert listening.wait(PATIENCE)
            store = dist.TCPStore("127.0.0.1", port.value, size, False, **store_options)
        stores.append(store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))

    def main(rank, pipe):
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **(env or {})})
        # A shell has its background jobs ignore this.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        try:
            torch.set_default_device(DEVICE)
            if switch:
                _plugin.replace_gloo()
            if backend is None:
                result = body(rank, lambda backend: start(rank, backend))
            else:
                start(rank, backend)
                result = body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()
            pipe.send((result, None))
        except BaseException:  # noqa: BLE001
            pipe.send((None, traceback.format_exc()))
        # Rank 0 holds the store.
        time.sleep(PATIENCE)

    stores, processes, pipes, results = [], [], {}, [None] * size
    try:
        for rank in range(size):
            ours, theirs = FORK.Pipe(duplex=False)
            processes.append(FORK.Process(target=main, args=(rank, theirs)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + patience
        while pipes:
            ready = wait(list(pipes), deadline - time.monotonic())
            assert ready, f"ranks {sorted(pipes.values())} have not ended"
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    results[rank], failure = pipe.recv()
                except EOFError:
                    processes[rank].join()
                    assert rank in dying, f"rank {rank} ended with {processes[rank].exitcode}"
                    continue
                assert failure is None, f"on rank {rank}:\n{failure}"
                assert rank not in dying, f"rank {rank} lived"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=False)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of summing gives the same bits."""
    source = torch.Generator().manual_seed(rank)
    numbers = torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=source, device="cpu").to(DEVICE)
    return numbers * (1 + 2j) if dtype == torch.complex64 else numbers.to(dtype)


def strided(tensor):
    """The same values, with gaps between them."""
    return torch.zeros(*tensor.shape, 2, dtype=tensor.dtype)[..., 1].copy_(tensor)


def until(condition):
    """Waits for what another thread brings about, with no call into the back end."""
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline, "it has not come about"
        time.sleep(0.001)


def bytes_sent(group=None):
    return sum(rail.sent for link in ringway.torch.counters(group).links for rail in link.rails)


def register_fake_backend():
    """Only a rank may call this. Before PyTorch 2.14, any plugin would break the "cpu:gloo" groups of later tests."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401


def threads():
    """The names of this process's threads."""
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append(Path("/proc/self/task", task, "comm").read_text())
    return names


def requests_of(handle):
    return (find_work(handle) or handle)._requests
