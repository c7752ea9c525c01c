"""Changing the rank and the size that C++ keeps for a back end.

They are two protected fields of ``c10d::Backend``. A back end in C++ assigns them in ``reconfigure``, and PyTorch gives
one in Python no way to. Overriding ``rank`` and ``size`` would not do: DDP reads the fields, and would divide its
gradients by the old size. So the fields are written in place. Their offset is found in a back end that holds two
unlikely numbers, and is proven there before it is used.
"""

import ctypes
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

_Fields = ctypes.c_int * 2
_MARKS = 0x1A2B3C4D, 0x5A6B7C0D
# The search ends at the fields, and so reads nothing beyond the object unless PyTorch no longer has them.
_MOST_BYTES = 256


class _Probe(c10d.Backend):
    """It is never used for a call."""


def renumber(backend: Any, rank: int, size: int) -> None:
    _Fields.from_address(_address(backend) + _offset())[:] = [rank, size]


@functools.cache
def _offset() -> int:
    probe = _Probe(*_MARKS)
    address = _address(probe)
    for offset in range(0, _MOST_BYTES, ctypes.sizeof(ctypes.c_int)):
        fields = _Fields.from_address(address + offset)
        if tuple(fields) == _MARKS:
            fields[:] = [1, 2]
            if (probe.rank(), probe.size()) == (1, 2):
                return offset
            break
    raise RuntimeError(f"ringway cannot change a back end's rank in PyTorch {torch.__version__}; please report it")


def _address(backend: Any) -> int:
    """Only a process group tells it."""
    group: Any = dist.ProcessGroup(dist.HashStore(), 0, 1)
    backend_type = getattr(backend, "backend_type", dist.ProcessGroup.BackendType.CUSTOM)
    group._register_backend(torch.device("cpu"), backend_type, backend)
    address: int = group._backend_id(backend_type)
    return address
