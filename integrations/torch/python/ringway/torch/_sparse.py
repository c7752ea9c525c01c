"""The sum of sparse tensors. Every rank gets every rank's entries, and adds them up in order of rank.

A rank's part is a line of text that describes its tensor, padded to 16 bytes, and then the values and the indices.
"""

import math

import torch
from torch import Tensor

from ringway._native import Reduce
from ringway.torch._errors import Error


def pack(tensor: Tensor, reduction: Reduce | float) -> bytearray:
    if reduction is not Reduce.SUM and reduction is not Reduce.AVG:
        raise Error("sparse tensors take ReduceOp.SUM or ReduceOp.AVG")
    entries, header = tensor.detach().coalesce(), _header(tensor, reduction)
    parts = [part.cpu().contiguous().view(-1).view(torch.uint8) for part in (entries.values(), entries.indices())]
    data = bytearray(header) + bytearray(sum(len(part) for part in parts))
    torch.cat(parts, out=torch.frombuffer(data, dtype=torch.uint8)[len(header) :])
    return data


def add_up(tensor: Tensor, reduction: Reduce | float, ranks: list[int], parts: list[bytearray]) -> None:
    """Sets ``tensor`` to the result."""
    header, sparse_dims = _header(tensor, reduction), tensor.sparse_dim()
    row = tensor.shape[sparse_dims:]
    value_bytes = math.prod(row) * tensor.itemsize
    values, indices = [], []
    for rank, part in zip(ranks, parts):
        count, rest = divmod(len(part) - len(header), max(value_bytes + 8 * sparse_dims, 1))
        if rest or not part.startswith(header):
            theirs, ours = (bytes(data[:200]).split(b"\n")[0].decode(errors="replace") for data in (part, header))
            text = f"all_reduce failed: rank {rank} passed {theirs!r}, but this rank passed {ours!r}"
            raise Error(text, "Mismatch")
        body = torch.frombuffer(part, dtype=torch.uint8)[len(header) :]
        values.append(body[: count * value_bytes].clone().view(tensor.dtype).view(count, *row))
        indices.append(body[count * value_bytes :].clone().view(torch.int64).view(sparse_dims, count))
    total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=True)
    total = total.coalesce()
    if reduction is Reduce.AVG:
        total = total.div_(
            len(parts), rounding_mode=None if tensor.is_floating_point() or tensor.is_complex() else "trunc"
        )
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _header(tensor: Tensor, reduction: Reduce | float) -> bytes:
    line = f"{reduction} of {tensor.dtype} {list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions\n"
    return line.encode().ljust(-(-len(line) // 16) * 16)
