"""Keeping ``torch.compile`` out of the back end, as it stays out of those that are written in C++."""

import inspect
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def untraced(cls: _Class) -> _Class:
    """The public methods of the class, under all their names, and all that they call."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not member.__name__.startswith("_"):
            setattr(cls, name, torch.compiler.disable(member))  # type: ignore[no-untyped-call]
    return cls
