"""Decorators that turn functions that prepare a collective into a back end's methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ringway.torch._profiling import is_profiling
from ringway.torch._work import Work

Launch = Callable[[], Work]
_Method = Callable[..., Work]


def collective(title: str, inputs: int = 0) -> Callable[[Callable[..., Launch]], _Method]:
    """The function checks everything and starts nothing. If it raises, the call still counts, so ranks stay in step.

    The profiler shows ``title``, and the shapes in the argument at the index ``inputs``.
    """

    def decorate(prepare: Callable[..., Launch]) -> _Method:
        def call(self: Any, *args: Any, **named: Any) -> Work:
            self._sequence += 1
            try:
                self._refuse_tracers()
                launch = prepare(self, *args, **named)
            except Exception as error:
                self._channel.refuse(str(error))
                raise
            work: Work = self._profile(title, args[inputs : inputs + 1], launch) if is_profiling() else launch()
            return work

        return functools.wraps(prepare)(call)

    return decorate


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
            work: Work = getattr(self._pytorch_class, method.__name__)(self, *args, **named)
            return work

        return functools.wraps(method)(call)

    return decorate
