"""The buffers of an operation, from the program's tensors.

A contiguous tensor is used in place. Any other is replaced by a copy, and so is one that overlaps what the call
writes. A copy is filled when the operation starts, and an output is copied back when the operation has ended.
"""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ringway._native import Element, Operation
from ringway.torch._errors import Error
from ringway.torch._request import Access

Piece = tuple[int, int]
# An ordinary tensor's type, element, one piece, and storage.
Plain = tuple[torch.dtype, Element, list[Piece], UntypedStorage]

# Each type's element, and how many of those make one value.
NUMBERS = {
    torch.float16: (Element.F16, 1),
    torch.bfloat16: (Element.BF16, 1),
    torch.float32: (Element.F32, 1),
    torch.float64: (Element.F64, 1),
    torch.complex32: (Element.F16, 2),
    torch.complex64: (Element.F32, 2),
    torch.complex128: (Element.F64, 2),
    torch.int8: (Element.I8, 1),
    torch.int16: (Element.I16, 1),
    torch.int32: (Element.I32, 1),
    torch.int64: (Element.I64, 1),
    torch.uint8: (Element.U8, 1),
    torch.uint16: (Element.U16, 1),
    torch.uint32: (Element.U32, 1),
    torch.uint64: (Element.U64, 1),
    torch.bool: (Element.BOOL, 1),
}
_STRIDED = torch.strided
# Each real type's element and size in bytes.
_REALS = {dtype: (element, dtype.itemsize) for dtype, (element, width) in NUMBERS.items() if width == 1}
# These can be moved, but not reduced.
_BYTES = {
    torch.float8_e4m3fn: Element.F8E4M3FN,
    torch.float8_e4m3fnuz: Element.F8E4M3FNUZ,
    torch.float8_e5m2: Element.F8E5M2,
    torch.float8_e5m2fnuz: Element.F8E5M2FNUZ,
    torch.float8_e8m0fnu: Element.F8E8M0FNU,
    torch.float4_e2m1fn_x2: Element.F4E2M1FNX2,
}


def element_of(dtype: torch.dtype) -> tuple[Element, int]:
    """The type's element, and how many of those make one value."""
    return NUMBERS.get(dtype) or (_BYTES.get(dtype, Element.OTHER), dtype.itemsize)


def extent(tensor: Tensor) -> int:
    """The bytes from a strided tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    return (1 + sum(step * (length - 1) for step, length in zip(tensor.stride(), tensor.shape))) * tensor.itemsize


def on_stream(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def plain_buffer(tensor: Tensor) -> Plain | None:
    """A fast path that replaces ``Buffers`` for an ordinary tensor of real numbers on the CPU. Otherwise ``None``."""
    if type(tensor) is Tensor and tensor.is_cpu and tensor.layout is _STRIDED and tensor.is_contiguous():
        dtype, address, storage, count = tensor.dtype, tensor.data_ptr(), tensor.untyped_storage(), tensor.numel()
        real = address and not tensor.is_neg() and _REALS.get(dtype)
        if real and (tensor.storage_offset() + count) * real[1] <= storage.nbytes():
            return dtype, real[0], [(address, count)], storage
    return None


def plain_blocks(tensors: Sequence[Tensor], source: Plain) -> tuple[list[Piece], list[UntypedStorage]] | None:
    """The pieces of ordinary tensors that are like ``source`` and apart, and all storages. Otherwise ``None``."""
    dtype, _, [(address, count)], storage = source
    pieces, storages, addresses = [], [storage], [address]
    for tensor in tensors:
        if (plain := plain_buffer(tensor)) is None or plain[0] is not dtype or (piece := plain[2][0])[1] != count:
            return None
        pieces.append(piece)
        storages.append(plain[3])
        addresses.append(piece[0])
    addresses.sort()
    size = count * dtype.itemsize
    return (pieces, storages) if all(one + size <= later for one, later in itertools.pairwise(addresses)) else None


class InPlace:
    """The memory of a call that writes one tensor in place."""

    __slots__ = ("_access",)
    copies_back = False

    def __init__(self, address: int, size: int) -> None:
        self._access = address, size, True

    def accesses(self) -> list[Access]:
        return [self._access]

    def copy_in(self) -> None:
        pass

    def copy_back(self, operation: Operation) -> None:
        pass


class Buffers:
    """The tensors of one operation, which all have the type and the device of the first."""

    __slots__ = ("_accesses", "_copies", "_device", "_dtype", "_stream", "copies_back", "element", "storages", "width")

    def __init__(self, first: Tensor) -> None:
        self._dtype = dtype = first.dtype
        self._device = device = first.device
        self._accesses: list[Access] = []
        # The program's memory, its copy, and whether the call writes it.
        self._copies: list[tuple[Tensor, Tensor, bool]] = []
        self.copies_back = False
        self.element, self.width = element_of(dtype)
        # A tensor may be given other memory while the call goes on.
        self.storages: list[UntypedStorage] = []
        self._stream: torch.cuda.Stream | None = None
        if not first.is_cpu:
            if not first.is_cuda:
                raise Error(f"ringway takes tensors on the CPU or on a CUDA device, not on {device}")
            self._stream = torch.cuda.current_stream(device)

    @property
    def stream(self) -> int | None:
        """The CUDA stream that the call was issued on."""
        return None if self._stream is None else int(self._stream.cuda_stream)

    def write(self, tensors: Sequence[Tensor]) -> list[Piece]:
        """Adds the tensors that the call writes, and may read too."""
        pieces = [self._add(tensor, written=True) for tensor in tensors]
        if len(pieces) > 1:
            end, size = 0, self._dtype.itemsize // self.width
            for index in sorted(range(len(pieces)), key=pieces.__getitem__):
                address, count = pieces[index]
                if count and address < end:
                    pieces[index] = self._copy(tensors[index], written=True)
                elif count:
                    end = address + count * size
        return pieces

    def read(self, tensors: Sequence[Tensor], written: Sequence[Piece] = ()) -> list[Piece]:
        """Adds the tensors that the call only reads, given what ``write`` has returned."""
        taken, size = sorted(piece for piece in written if piece[1]), self._dtype.itemsize // self.width
        pieces = []
        for tensor in tensors:
            address, count = piece = self._add(tensor, written=False)
            before = bisect.bisect_left(taken, (address + count * size,))
            if count and before and taken[before - 1][0] + taken[before - 1][1] * size > address:
                piece = self._copy(tensor, written=False)
            pieces.append(piece)
        return pieces

    def read_copies(self, tensors: Sequence[Tensor]) -> list[Piece]:
        """As ``read``, but the call leaves the tensors alone once it has started."""
        pieces = [self._add(tensor, written=False) for tensor in tensors]
        return [self._copy(one, written=False) if _is_plain(one) else piece for one, piece in zip(tensors, pieces)]

    def is_block(self, part: Tensor, whole: Sequence[Tensor], index: int, blocks: int) -> bool:
        """Whether ``part`` is that block itself, of one tensor with even blocks or of a list with a tensor for each."""
        holder, offset = (whole[index], 0) if len(whole) == blocks else (whole[0], index * part.nbytes)
        return (
            _is_plain(part)
            and _is_plain(holder)
            and (part.dtype, part.device) == (holder.dtype, holder.device)
            and holder.data_ptr() != 0
            and part.data_ptr() == holder.data_ptr() + offset
            and part.numel() * (blocks // len(whole)) == holder.numel()
        )

    def accesses(self) -> list[Access]:
        return self._accesses

    def copy_in(self) -> None:
        if self._copies:
            # Only in this mode can any tensor be written, whichever mode it was made in.
            with torch.inference_mode(), on_stream(self._stream):
                for tensor, copy, _ in self._copies:
                    copy.copy_(tensor)

    def copy_back(self, operation: Operation) -> None:
        with torch.inference_mode(), on_stream(self._stream):
            for tensor, copy, written in self._copies:
                if written:
                    _write(tensor, copy)
        if self._stream is not None:
            # As with any result, it is then there for every stream.
            self._stream.synchronize()

    def _add(self, tensor: Tensor, written: bool) -> Piece:
        if tensor.dtype is not self._dtype or tensor.device != self._device:
            raise Error(
                "the tensors of a call must have one type and device, but there are both "
                f"{self._dtype} on {self._device} and {tensor.dtype} on {tensor.device}"
            )
        if type(tensor) is not Tensor:
            tensor = _unwrap(tensor)
        if tensor.layout is not torch.strided:
            raise Error(f"a tensor has the layout {tensor.layout}; only all_reduce takes a sparse one, in COO form")
        plain, address, storage = _is_plain(tensor), tensor.data_ptr(), tensor.untyped_storage()
        size = tensor.nbytes if plain else extent(tensor)
        if size and (not address or tensor.storage_offset() * tensor.itemsize + size > storage.nbytes()):
            raise Error("a tensor has no memory: its storage has been freed or shrunk, or it never had any")
        self._accesses.append((address, size, written))
        if not plain:
            return self._copy(tensor, written)
        self.storages.append(storage)
        return address, tensor.numel() * self.width

    def _copy(self, tensor: Tensor, written: bool) -> Piece:
        copy = torch.empty(tensor.shape, dtype=self._dtype, device=self._device)
        self.storages.append(copy.untyped_storage())
        self._copies.append((_unwrap(tensor).data, copy, written))
        self.copies_back |= written
        return copy.data_ptr(), copy.numel() * self.width


def _write(tensor: Tensor, values: Tensor) -> None:
    """Elements that share memory, as after ``expand``, can take only values that are the same."""
    for dimension, (step, length) in enumerate(zip(tensor.stride(), tensor.shape)):
        if step == 0 and length > 1:
            tensor, first = tensor.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
            if not torch.equal(*(one.contiguous().view(torch.uint8) for one in (values, first.expand_as(values)))):
                raise Error("a tensor's elements share memory, as after expand(), but their results differ; clone it")
            values = first
    tensor.copy_(values)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _unwrap(tensor: Tensor) -> Tensor:
    """A subclass that stands for other tensors has no memory of its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        return _unwrap(tensor.trigger_wait())
    raise Error(f"a {type(tensor).__name__} has no memory of its own; pass its local tensor")
