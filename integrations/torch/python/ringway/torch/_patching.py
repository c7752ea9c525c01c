"""Replacing a function of PyTorch's."""

import functools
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
