"""Tensors on a GPU.

With `TEST_CUDA=real` these are PyTorch's own. With `mock` they are mock tensors whose memory is on the mock driver,
which `run.sh` provides: that checks all from the back end down, but not what PyTorch says of a tensor.
"""

import ctypes
import os
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, PATIENCE, bytes_sent, run, same, until, values

REAL = os.environ.get("TEST_CUDA") == "real"
COUNT = 1_000_000


class MockGpu:
    """Its copies take place later, on a stream of their own, so a call that used another stream would see junk."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, self.stream, self.sources = ctypes.c_void_p(), ctypes.c_void_p(), []
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)
        torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=self.stream.value)

    def call(self, name, *args):
        assert getattr(self.driver, name)(*args) == 0, name

    def upload(self, tensor):
        address, host, size = ctypes.c_uint64(), ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        self.sources.append(tensor)
        self.call("cuMemAlloc_v2", ctypes.byref(address), size)
        self.call("cuMemHostRegister_v2", host, size, 0)
        self.call("cuMemcpyHtoDAsync_v2", address, host, size, self.stream)
        return MockTensor(torch.empty_like(tensor), address.value)

    def download(self, mock):
        tensor = torch.empty(mock.shape)
        host, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        self.call("cuMemcpyDtoHAsync_v2", host, ctypes.c_uint64(mock.data_ptr()), size, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return tensor


class MockTensor:
    is_cpu, is_cuda, device = False, True, torch.device("cuda:0")

    def __init__(self, like, address):
        self.like, self.data_ptr = like, lambda: address

    def __getattr__(self, name):
        return getattr(self.like, name)


def backend():
    """PyTorch's C++ takes no mock tensor, so those go straight to the back end."""
    return dist.group.WORLD if REAL else dist.group.WORLD._get_backend(torch.device("cuda"))


@pytest.fixture(autouse=True)
def driver():
    if "TEST_CUDA" not in os.environ:
        assert "CI" not in os.environ, "CI is set, but TEST_CUDA is not"
        pytest.skip("it needs a GPU or the mock driver: see tests/run.sh")


def test_calls_on_a_device_meet_calls_on_the_host():
    def body(rank):
        if rank == 2:
            upload = download = lambda tensor: tensor
        elif REAL:
            upload, download = torch.Tensor.cuda, torch.Tensor.cpu
        else:
            upload, download = (gpu := MockGpu()).upload, gpu.download
        world, all = backend(), [values(one, 3, COUNT) for one in range(3)]
        world.allreduce([tensor := upload(all[rank].clone())]).wait()
        same(download(tensor), sum(all))
        world.all_gather_single(whole := upload(torch.zeros(3, COUNT)), upload(all[rank][0].clone())).wait()
        same(download(whole), torch.stack([one[0] for one in all]))
        world.reduce_scatter_single(own := upload(torch.zeros(COUNT)), upload(all[rank].clone())).wait()
        same(download(own), sum(all)[rank])
        sending = world.send([own], (rank + 1) % 3, 0)
        world.recv([received := upload(torch.zeros(COUNT))], (rank - 1) % 3, 0).wait()
        same(download(received), sum(all)[rank - 1])
        sending.wait()

    run(3, body, env={"CUDA_MOCK_MB_S": "200"})


def test_calls_on_one_tensor_run_in_order_and_dropped_ones_keep_their_memory():
    issued = FORK.Event()

    def body(rank):
        if REAL:
            upload, download = torch.Tensor.cuda, torch.Tensor.cpu
        else:
            upload, download = (gpu := MockGpu()).upload, gpu.download
        world, tensor = backend(), upload(torch.full((COUNT,), rank + 1.0))
        options = dist.AllreduceOptions()
        options.asyncOp = True
        assert rank == 0 or issued.wait(PATIENCE)
        for _ in range(3):
            world.allreduce([tensor], options)
        if rank == 0:
            world.recv([received := upload(torch.zeros(COUNT))], 1, 0)
            storage = weakref.ref(received.untyped_storage())
            del received
            assert storage() is not None
            issued.set()
        world.barrier().wait()
        same(download(tensor), torch.full((COUNT,), 12.0))
        if rank == 1:
            world.send([tensor], 0, 0).wait()
        else:
            # The storage is released by the next call after the receive has ended.
            until(lambda: bytes_sent() and storage() is None)

    run(2, body, env={"CUDA_MOCK_MB_S": "200"})
