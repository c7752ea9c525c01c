"""From PyTorch's reductions to ringway's."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from ringway._native import Reduce
from ringway.torch._errors import Error
from ringway.torch._tensors import NUMBERS

_KIND: Any = ReduceOp.RedOpType
_PREMUL_SUM = _KIND.PREMUL_SUM.value
_OF_NUMBERS = {
    _KIND.SUM.value: Reduce.SUM,
    _KIND.PRODUCT.value: Reduce.PROD,
    _KIND.MIN.value: Reduce.MIN,
    _KIND.MAX.value: Reduce.MAX,
    _KIND.AVG.value: Reduce.AVG,
    _KIND.BAND.value: Reduce.AND,
    _KIND.BOR.value: Reduce.OR,
    _KIND.BXOR.value: Reduce.XOR,
}
_BITWISE = {_KIND.BAND.value, _KIND.BOR.value, _KIND.BXOR.value}
_OF_COMPLEX = {_KIND.SUM.value: Reduce.SUM, _KIND.AVG.value: Reduce.AVG}
# They travel as bytes, whose sum would not stay 0 or 1.
_OF_BOOLS = {**_OF_NUMBERS, _KIND.SUM.value: Reduce.OR, _KIND.PRODUCT.value: Reduce.AND}
del _OF_BOOLS[_KIND.AVG.value]
_KNOWN: dict[tuple[int, torch.dtype], Reduce] = {}


def cached(op: Any, dtype: torch.dtype) -> Reduce | None:
    """The result of an earlier ``translate`` with these arguments, if there was one."""
    return _KNOWN.get((op.op.value, dtype))


def translate(op: Any, dtype: torch.dtype) -> Reduce | float:
    """A float is the factor of a scaled sum."""
    kind = op.op.value
    if dtype in NUMBERS:
        if kind == _PREMUL_SUM and (dtype.is_floating_point or dtype.is_complex):
            return float(op.__getstate__()[1])
        table = _OF_BOOLS if dtype is torch.bool else _OF_COMPLEX if dtype.is_complex else _OF_NUMBERS
        if kind in table and not (dtype.is_floating_point and kind in _BITWISE):
            return _KNOWN.setdefault((kind, dtype), table[kind])
    raise Error(f"ReduceOp.{op.op.name} cannot combine values of {dtype}")
