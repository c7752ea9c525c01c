"""Keeping ``torch.compile`` out of the back end, and noticing the tracers that would not see its calls."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
_PROXY = torch._C._TorchDispatchModeKey.PROXY


def untraced(cls: _Class) -> _Class:
    """Applies ``untraced_function`` to the methods of a class."""
    for member in vars(cls).values():
        if inspect.isfunction(member):
            untraced_function(member)
    return cls


def untraced_function(function: _Function) -> _Function:
    """Keeps the compiler out of a function, and of all that it calls, as it stays out of C++.

    ``torch.compiler.disable`` would import the compiler, which takes seconds, and would slow down every call.
    """
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
    vars(function)["_torchdynamo_disable"] = True
    return function


def is_tracing() -> bool:
    """Whether ``make_fx``, ``torch.export`` or ``torch.jit.trace`` is recording what goes through the dispatcher."""
    internals: Any = torch._C
    if internals._is_tracing() or internals._get_dispatch_mode(_PROXY) is not None:
        return True
    return bool(internals._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch))
