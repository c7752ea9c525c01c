"""The collectives and messages, under the names and with the arguments that PyTorch gives them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ringway._native import Call, Group, Operation, Reduce
from ringway.torch import _sparse
from ringway.torch._channel import Channel
from ringway.torch._errors import Error
from ringway.torch._reductions import translate
from ringway.torch._tensors import Loan, Piece, as_it_lies
from ringway.torch._work import Work

_Started = tuple[Operation, Loan]
_Method = TypeVar("_Method", bound=Callable[..., Work])
_ZERO = timedelta(0)
_AllreduceOptions = dist.AllreduceOptions


def _takes(options: type) -> Callable[[_Method], Any]:
    """Keeps PyTorch's other forms of a method, such as ``allreduce(tensor)``: it turns those into calls of this one."""

    def decorate(method: _Method) -> Callable[..., Work]:
        arity = method.__code__.co_argcount - 1

        # PyTorch does not come back to a Python function that has the method's name, so this has another.
        def call(self: "Calls", *args: Any, **named: Any) -> Work:
            if len(args) == arity and type(args[-1]) is options and not named:
                return method(self, *args)
            if len(args) == arity - 1 and named.keys() <= {"opts"} and all(type(arg) is list for arg in args):
                return method(self, *args, named.get("opts") or options())
            work: Work = getattr(dist.ProcessGroup, method.__name__.lstrip("_"))(self, *args, **named)
            return work

        return functools.wraps(method)(call)

    return decorate


class Calls:
    _channel: Channel
    _rank: int
    _size: int
    _ranks: list[int]

    def allreduce(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Work:
        """The commonest call by far is often so small that Python takes longer than the network. So it has a short cut."""
        simple = type(opts) is _AllreduceOptions and type(tensors) is list and len(tensors) == 1 and not (more or named)
        plain = as_it_lies(tensors[0]) if simple and opts.timeout <= _ZERO else None
        if plain is None:
            other: Work = self._allreduce(tensors, *([] if opts is None else [opts]), *more, **named)
            return other
        (dtype, element, target), channel, blocking = plain, self._channel, not opts.asyncOp
        reduction = translate(opts.reduceOp, dtype)
        operation = channel.group.start(Call.ALL_REDUCE, element, None, None, target, tensors[0], blocking, reduction)
        work = Work(channel, [operation], tensors)
        if blocking:
            work.wait()
        return work

    @_takes(dist.AllreduceOptions)
    def _allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor = _only(tensors)
        reduction = translate(opts.reduceOp, tensor.dtype)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, reduction, opts)
        loan = Loan(tensor)
        return self._work(
            [self._start(Call.ALL_REDUCE, loan, None, loan.write(tensors), opts, reduction)], tensors, opts
        )

    @_takes(dist.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        runs = [list(run) for _, run in itertools.groupby(tensors, lambda tensor: (tensor.dtype, tensor.device))]
        loans = [(Loan(run[0]), run, translate(opts.reduceOp, run[0].dtype)) for run in runs]
        calls = [(loan, loan.write(run), reduction) for loan, run, reduction in loans]
        started = [self._start(Call.ALL_REDUCE, loan, None, target, opts, how) for loan, target, how in calls]
        return self._work(started, tensors, opts)

    @_takes(dist.ReduceOptions)
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        loan, reduction = Loan(_only(tensors)), translate(opts.reduceOp, tensors[0].dtype)
        started = self._start(Call.REDUCE, loan, None, loan.write(tensors), opts, reduction, self._root(opts))
        return self._work([started], tensors, opts)

    @_takes(dist.BroadcastOptions)
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        loan, root = Loan(_only(tensors)), self._root(opts)
        pieces = loan.read(tensors) if root == self._rank else loan.write(tensors)
        return self._work([self._start(Call.BROADCAST, loan, None, pieces, opts, None, root)], tensors, opts)

    @_takes(c10d.AllgatherOptions)
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        blocks = self._blocks(_only(outputs), "output")
        return self._work([self._all_gather(blocks, _only(inputs), opts)], blocks, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        opts = opts or c10d.AllgatherOptions()
        return self._work([self._all_gather([all], own, opts) for all, own in _pairs(outputs, inputs)], outputs, opts)

    def allgather_coalesced(self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None) -> Work:
        opts = opts or c10d.AllgatherOptions()
        sizes = [tensor.numel() for tensor in input_list]
        for outputs in self._blocks(output_lists, "output"):
            if [tensor.numel() for tensor in outputs] != sizes:
                raise Error("each list of outputs must have tensors of the sizes of the inputs")
        outputs = list(itertools.chain.from_iterable(output_lists))
        if not outputs:
            return self._work([], [], opts)
        loan = Loan(input_list[0])
        target = loan.write(outputs)
        return self._work(
            [self._start(Call.ALL_GATHER, loan, loan.read(input_list, target), target, opts)], outputs, opts
        )

    @_takes(dist.ReduceScatterOptions)
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        return self._work(
            [self._reduce_scatter(_only(outputs), self._blocks(_only(inputs), "input"), opts)], outputs, opts
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        opts = opts or dist.ReduceScatterOptions()
        return self._work(
            [self._reduce_scatter(own, [all], opts) for own, all in _pairs(outputs, inputs)], outputs, opts
        )

    @_takes(dist.GatherOptions)
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        blocks = self._even_blocks(_only(outputs), _only(inputs), "output") if self._root(opts) == self._rank else []
        return self._rooted(Call.GATHER, blocks, [_only(inputs)], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        opts = opts or dist.GatherOptions()
        return self._rooted(Call.GATHER, [output] if self._root(opts) == self._rank else [], [input], opts)

    @_takes(dist.ScatterOptions)
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        blocks = self._even_blocks(_only(inputs), _only(outputs), "input") if self._root(opts) == self._rank else []
        return self._rooted(Call.SCATTER, [_only(outputs)], blocks, opts)

    @_takes(dist.AllToAllOptions)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        sent = [tensor.numel() for tensor in self._blocks(inputs, "input")]
        received = [tensor.numel() for tensor in self._blocks(outputs, "output")]
        return self._all_to_all(outputs, inputs, sent, received, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        sent, received = (
            self._split(input, input_split_sizes, "input"),
            self._split(output, output_split_sizes, "output"),
        )
        return self._all_to_all([output], [input], sent, received, opts or dist.AllToAllOptions())

    @_takes(dist.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        work = Work(self._channel, [self._handle(opts).barrier(not opts.asyncOp)], [])
        return _waited(work, opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Any call that runs out of time names all the ranks that have not come to it."""
        opts: Any = dist.BarrierOptions()
        if timeout is not None:
            opts.timeout = max(timeout, timedelta(milliseconds=1))
        self.barrier(opts).wait()

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        loan = Loan(_only(tensors))
        return self._message(Call.SEND, loan, loan.read(tensors), [], tensors, self._peer(dstRank), tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        loan = Loan(_only(tensors))
        return self._message(Call.RECV, loan, None, loan.write(tensors), tensors, self._peer(srcRank), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        loan = Loan(_only(tensors))
        return self._message(Call.RECV_ANY, loan, None, loan.write(tensors), tensors, None, tag)

    # The names that PyTorch's C++, or its older releases, use.
    recvAnysource = recv_anysource
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def _allreduce_sparse(self, tensor: Tensor, reduction: Reduce | float, opts: Any) -> Work:
        parts, ranks = (
            self._handle(opts).all_gather_bytes(_sparse.pack(tensor, reduction), not opts.asyncOp),
            self._ranks,
        )
        work = Work(self._channel, [parts], [tensor], lambda: _sparse.add_up(tensor, reduction, parts.result(), ranks))
        return _waited(work, opts)

    def _all_gather(self, blocks: list[Tensor], own: Tensor, opts: Any) -> _Started:
        loan = Loan(own)
        target = loan.write(blocks)
        in_place = not loan.has_copies() and loan.is_block(own, blocks, self._rank, self._size)
        source = None if in_place else loan.read([own], target)
        return self._start(Call.ALL_GATHER, loan, source, target, opts, counts=_uneven(target))

    def _reduce_scatter(self, own: Tensor, blocks: list[Tensor], opts: Any) -> _Started:
        loan, reduction = Loan(own), translate(opts.reduceOp, own.dtype)
        target = loan.write([own])
        if len(blocks) == 1 and loan.is_block(own, blocks, self._rank, self._size):
            return self._start(Call.REDUCE_SCATTER, loan, None, loan.write(blocks), opts, reduction)
        source = loan.read(blocks, target)
        return self._start(Call.REDUCE_SCATTER, loan, source, target, opts, reduction, counts=_uneven(source))

    def _rooted(self, call: Call, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        loan = Loan([*inputs, *outputs][0])
        target = loan.write(outputs)
        started = self._start(call, loan, loan.read(inputs, target), target, opts, None, opts.rootRank)
        return self._work([started], outputs, opts)

    def _all_to_all(
        self, outputs: list[Tensor], inputs: list[Tensor], sent: list[int], received: list[int], opts: Any
    ) -> Work:
        """It is always uneven, since a rank whose own blocks are even cannot know that the others' are."""
        loan = Loan(inputs[0])
        target = loan.write(outputs)
        counts = [count * loan.width for count in sent], [count * loan.width for count in received]
        started = self._start(Call.ALL_TO_ALL, loan, loan.read(inputs, target), target, opts, counts=counts)
        return self._work([started], outputs, opts)

    def _message(
        self,
        call: Call,
        loan: Loan,
        source: list[Piece] | None,
        target: list[Piece],
        tensors: list[Tensor],
        peer: int | None,
        tag: int,
    ) -> Work:
        operation = self._channel.group.start(
            call, loan.element, loan.stream, source, target, loan.keep, False, None, peer or 0, tag
        )
        return Work(self._channel, [operation], tensors, loan.copy_back if loan.has_copies() else None, (peer,))

    def _start(
        self,
        call: Call,
        loan: Loan,
        source: list[Piece] | None,
        target: list[Piece],
        opts: Any,
        reduction: Reduce | float | None = None,
        root: int = 0,
        counts: tuple[list[int], list[int]] | None = None,
    ) -> _Started:
        start = self._handle(opts).start
        return start(
            call, loan.element, loan.stream, source, target, loan.keep, not opts.asyncOp, reduction, root, 0, counts
        ), loan

    def _work(self, started: list[_Started], outputs: list[Tensor], opts: Any) -> Work:
        loans = [loan for _, loan in started if loan.has_copies()]

        def copy_back() -> None:
            for loan in loans:
                loan.copy_back()

        return _waited(Work(self._channel, [one for one, _ in started], outputs, copy_back if loans else None), opts)

    def _handle(self, opts: Any) -> Group:
        timeout, group = opts.timeout, self._channel.group
        return group.with_timeout(timeout.total_seconds()) if timeout > _ZERO else group

    def _root(self, opts: Any) -> int:
        return self._peer(opts.rootRank)

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise Error(f"rank {rank} is outside a group of {self._size}")
        return rank

    def _blocks(self, blocks: list[Any], side: str) -> list[Any]:
        if len(blocks) != self._size:
            raise Error(f"the {side} list has {len(blocks)} entries, but needs one for each of {self._size} ranks")
        return blocks

    def _even_blocks(self, blocks: list[Tensor], own: Tensor, side: str) -> list[Tensor]:
        for index, block in enumerate(self._blocks(blocks, side)):
            if block.numel() != own.numel():
                raise Error(f"{side} {index} has {block.numel()} elements, but this rank's tensor has {own.numel()}")
        return blocks

    def _split(self, tensor: Tensor, rows: list[int], side: str) -> list[int]:
        """The elements for each rank, given the rows for each or nothing."""
        length = tensor.shape[0] if tensor.dim() else 1
        if not rows and length % self._size:
            raise Error(f"the {side} has {length} rows, which {self._size} ranks cannot share evenly; give split sizes")
        rows = rows or [length // self._size] * self._size
        if len(rows) != self._size or min(rows) < 0 or sum(rows) != length:
            raise Error(f"the {side}'s split sizes {rows} must share its {length} rows among {self._size} ranks")
        return [count * math.prod(tensor.shape[1:]) for count in rows]


def _waited(work: Work, opts: Any) -> Work:
    if not opts.asyncOp:
        work.wait()
    return work


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"ringway takes one tensor, or one list, from each rank in a call, not {len(items)}")
    return items[0]


def _pairs(outputs: list[Tensor], inputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise Error(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs))


def _uneven(blocks: list[Piece]) -> tuple[list[int], list[int]] | None:
    counts = [count for _, count in blocks]
    return (counts, counts) if len(set(counts)) > 1 else None
