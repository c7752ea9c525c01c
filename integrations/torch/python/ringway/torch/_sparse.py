"""The sum of sparse tensors. Every rank gets every rank's entries, and adds them up in order of rank.

A rank's part is a line of text that describes its tensor, padded to 16 bytes, and then the values and the indices.
"""

import contextlib
import math
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from ringway._native import Operation, Reduce, sum_rows
from ringway.torch._errors import Error
from ringway.torch._request import Access
from ringway.torch._tensors import element_of, extent, on_stream


class SparseSum:
    """The memory of a sparse ``all_reduce`` among these global ranks."""

    copies_back = True

    def __init__(self, tensor: Tensor, reduction: Reduce | float, ranks: list[int]) -> None:
        if reduction is not Reduce.SUM and reduction is not Reduce.AVG:
            raise Error("sparse tensors take ReduceOp.SUM or ReduceOp.AVG")
        if not tensor.is_cpu and not tensor.is_cuda:
            raise Error(f"ringway takes tensors on the CPU or on a CUDA device, not on {tensor.device}")
        self._tensor, self._reduction, self._ranks = tensor, reduction, ranks
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._header = b""
        self._part = bytearray()

    def accesses(self) -> Iterator[Access]:
        """The tensor's own address stands for it. An earlier sum into it replaces its entries, so they come second."""
        yield self._tensor._cdata, 1, True
        for part in (self._tensor._values(), self._tensor._indices()):
            yield part.data_ptr(), extent(part), False

    def copy_in(self) -> None:
        tensor = self._tensor
        shape = f"{list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"
        line = f"{self._reduction} of {tensor.dtype} {shape}\n".encode()
        self._header = line.ljust(-(-len(line) // 16) * 16)
        with on_stream(self._stream):
            indices, values = tensor._indices().cpu(), tensor._values().detach().cpu()
        if not tensor.is_coalesced():
            indices, values = _coalesce(indices, values, tensor.shape)
        self._part = bytearray(self._header) + _to_bytes(values) + _to_bytes(indices)

    def take_part(self) -> bytearray:
        """What ``copy_in`` has made for this rank to send."""
        part, self._part = self._part, bytearray()
        return part

    def copy_back(self, operation: Operation) -> None:
        tensor = self._tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            total = self._add_up(operation.result())
            with on_stream(self._stream):
                tensor.copy_(total)
        if self._stream is not None:
            self._stream.synchronize()

    def _add_up(self, parts: list[bytearray]) -> Tensor:
        tensor, header, sparse_dims = self._tensor, self._header, self._tensor.sparse_dim()
        row = tensor.shape[sparse_dims:]
        value_bytes = math.prod(row) * tensor.itemsize
        values, indices = [], []
        for rank, part in zip(self._ranks, parts):
            count, rest = divmod(len(part) - len(header), max(value_bytes + 8 * sparse_dims, 1))
            if rest or not part.startswith(header):
                theirs, ours = (bytes(data[:200]).split(b"\n")[0].decode(errors="replace") for data in (part, header))
                text = f"all_reduce failed: rank {rank} passed {theirs!r}, but this rank passed {ours!r}"
                raise Error(text, "Mismatch")
            middle = len(header) + count * value_bytes
            values.append(_from_bytes(part[len(header) : middle], tensor.dtype).view(count, *row))
            indices.append(_from_bytes(part[middle:], torch.int64).view(sparse_dims, count))
        divisor = len(parts) if self._reduction is Reduce.AVG else 1
        entries = _coalesce(torch.cat(indices, 1), torch.cat(values), tensor.shape, divisor)
        return torch.sparse_coo_tensor(*entries, tensor.shape, device="cpu", check_invariants=True, is_coalesced=True)


def _coalesce(indices: Tensor, values: Tensor, shape: torch.Size, divisor: int = 1) -> tuple[Tensor, Tensor]:
    """Sorts the entries, adds up those of one index in the order given, and divides the sums."""
    offsets = indices.new_zeros(indices.shape[1])
    for coordinates, length in zip(indices, shape):
        offsets = offsets * length + coordinates
    offsets, order = offsets.sort(stable=True)
    counts = torch.unique_consecutive(offsets, return_counts=True)[1]
    (element, width), row = element_of(values.dtype), values.shape[1:]
    rows = _to_bytes(values, order)
    with _keeping_subnormals():
        sums = sum_rows(element, math.prod(row) * width, rows, counts.tolist(), divisor)
    return indices[:, order[counts.cumsum(0) - counts]], _from_bytes(sums, values.dtype).view(len(counts), *row)


@contextlib.contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """``torch.set_flush_denormal`` acts on the thread that calls it."""
    flushes = sys.float_info.min / 2 == 0
    try:
        torch.set_flush_denormal(False)
        yield
    finally:
        torch.set_flush_denormal(flushes)


def _to_bytes(tensor: Tensor, order: Tensor | None = None) -> bytearray:
    """With an ``order``, the rows are in that order."""
    data = bytearray(tensor.nbytes)
    if data:
        copy = _from_bytes(data, tensor.dtype).view(tensor.shape).copy_(tensor)
        if order is not None:
            rows = copy.view(len(order), -1).view(torch.uint8)
            rows.copy_(rows.index_select(0, order))
    return data


def _from_bytes(data: bytearray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
