"""Decorators that turn functions that prepare a collective into a process group's methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ringway.torch._work import Work

Launch = Callable[[], Work]
_Method = Callable[..., Work]


def collective(prepare: Callable[..., Launch]) -> _Method:
    """``prepare`` checks everything and starts nothing. If it raises, the call still counts, so ranks stay in step."""

    def call(self: Any, *args: Any, **named: Any) -> Work:
        try:
            launch = prepare(self, *args, **named)
        except Exception as error:
            self._channel.refuse(str(error))
            raise
        return launch()

    return functools.wraps(prepare)(call)


def takes(options: type) -> Callable[[_Method], _Method]:
    """Keeps PyTorch's other forms of a method, such as ``allreduce(tensor)``: it turns those into calls of this one."""

    def decorate(method: _Method) -> _Method:
        arity = len(inspect.signature(method).parameters) - 1

        # PyTorch does not come back to a Python function that has the method's name, so this has another.
        def call(self: Any, *args: Any, **named: Any) -> Work:
            if len(args) == arity and type(args[-1]) is options and not named:
                return method(self, *args)
            if len(args) == arity - 1 and named.keys() <= {"opts"} and all(type(arg) is list for arg in args):
                return method(self, *args, named.get("opts") or options())
            work: Work = getattr(dist.ProcessGroup, method.__name__.lstrip("_"))(self, *args, **named)
            return work

        return functools.wraps(method)(call)

    return decorate
