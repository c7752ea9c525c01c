"""Replacing a function of PyTorch's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ringway.torch._tracing import untraced_function

Function = Callable[..., Any]


def patch(owner: object, name: str) -> Callable[[Function], Function]:
    """Replaces a function by the decorated one, which gets the original as its first argument."""

    def apply(replacement: Function) -> Function:
        original = getattr(owner, name)

        @untraced_function
        @functools.wraps(original)
        def patched(*args: Any, **named: Any) -> Any:
            return replacement(original, *args, **named)

        setattr(owner, name, patched)
        return replacement

    return apply


class _VirtualMethod:
    def __init__(self, owner: type, original: Any, replacement: Function) -> None:
        self._owner, self._original, self._replacement = owner, original, replacement

    def __get__(self, instance: object, owner: type) -> Any:
        original = self._original.__get__(instance, owner)
        return functools.partial(self._replacement, original, instance) if type(instance) is self._owner else original


def patch_virtual(owner: type, name: str, replacement: Function) -> None:
    """Replaces a virtual method of a C++ class, but not in its subclasses, where C++ would take that for an override.

    ``replacement`` gets the original, bound, and then the object.
    """
    setattr(owner, name, _VirtualMethod(owner, inspect.getattr_static(owner, name), replacement))
