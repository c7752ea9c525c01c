"""The C++ handle that PyTorch puts around each ``Work`` of a back end, and that passes on little more than ``wait``."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ringway.torch._patching import patch, patch_virtual
from ringway.torch._tracing import untraced_function
from ringway.torch._work import Work

_METHODS = "is_completed is_success exception source_rank _source_rank result synchronize block_current_stream"
# The OpType of every handle around an object of Python's.
_UNKNOWN_OP_TYPE = 100
_handles_future, _works_future = dist.Work.get_future, Work.get_future


class _Search(threading.local):
    """While this is a list, a ``Work`` that is asked for its future only adds itself to it."""

    found: list[Work] | None = None


_search = _Search()


def forward_methods() -> None:
    for name in _METHODS.split():
        patch_virtual(dist.Work, name, functools.partial(_forward, getattr(Work, name)))
    patch_virtual(dist.Work, "get_future", functools.partial(_forward, _works_future))
    patch(Work, "get_future")(_future_for_cpp)


def find_work(handle: Any) -> Work | None:
    """The ``Work`` in a handle, if it is ours. ``get_future`` is the one harmless call that every release passes on."""
    if type(handle) is not dist.Work or handle._get_op_type() != _UNKNOWN_OP_TYPE:  # type: ignore[attr-defined]
        return None
    found: list[Work] = []
    try:
        _search.found = found
        # Another back end's handle may have no future.
        with contextlib.suppress(Exception):
            _handles_future(handle)
    finally:
        _search.found = None
    return found[0] if found else None


@untraced_function
def _forward(method: Callable[[Work], Any], original: Callable[[], Any], handle: dist.Work) -> Any:
    work = find_work(handle)
    return original() if work is None else method(work)


def _future_for_cpp(original: Callable[[Work], Any], work: Work) -> Any:
    if _search.found is not None:
        _search.found.append(work)
        return torch.futures.Future()
    future = original(work)
    # DDP's C++ hook FP16_COMPRESS takes only a future whose C++ type is a list of tensors. Only TorchScript makes one.
    if work.outputs and work.outputs[0].dtype is torch.float16:
        return torch._C.fork(_script().after, future, work.outputs)
    return future


@functools.cache
def _script() -> Any:
    source = """
def after(future: Future[Any], outputs: List[Tensor]) -> List[Tensor]:
    torch.wait(future)
    return outputs
"""
    return torch._C.CompilationUnit(source)
