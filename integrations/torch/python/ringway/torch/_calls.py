"""The collectives and messages, under the names and with the arguments that PyTorch gives them."""

import functools
import itertools
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ringway._native import Call, Group, Reduce
from ringway.torch._channel import Channel
from ringway.torch._errors import Error
from ringway.torch._methods import Launch, collective, takes
from ringway.torch._profiling import Span, is_profiling
from ringway.torch._reductions import translate
from ringway.torch._request import Request
from ringway.torch._sparse import SparseSum
from ringway.torch._tensors import Buffers, Piece
from ringway.torch._tracing import untraced
from ringway.torch._work import Work

_ZERO = timedelta(0)


@untraced
class Calls:
    # The class whose methods these override.
    _pytorch_class: ClassVar[type]
    _channel: Channel
    _name: str
    _rank: int
    _size: int
    _ranks: list[int]
    # How many calls have been made.
    _sequence = 0

    @takes(dist.AllreduceOptions)
    @collective("all_reduce")
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Launch:
        tensor = _only(tensors)
        reduction = translate(opts.reduceOp, tensor.dtype)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, reduction, opts)
        buffers = Buffers(tensor)
        request = self._prepare(Call.ALL_REDUCE, buffers, None, buffers.write(tensors), opts, reduction)
        return self._launch([request], tensors, opts)

    @takes(dist.AllreduceCoalescedOptions)
    @collective("all_reduce")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Launch:
        runs = [list(run) for _, run in itertools.groupby(tensors, lambda tensor: (tensor.dtype, tensor.device))]
        checked = [(Buffers(run[0]), run, translate(opts.reduceOp, run[0].dtype)) for run in runs]
        calls = [(buffers, buffers.write(run), reduction) for buffers, run, reduction in checked]
        prepared = [self._prepare(Call.ALL_REDUCE, buffers, None, target, opts, how) for buffers, target, how in calls]
        return self._launch(prepared, tensors, opts)

    @takes(dist.ReduceOptions)
    @collective("reduce")
    def reduce(self, tensors: list[Tensor], opts: Any) -> Launch:
        buffers, reduction = Buffers(_only(tensors)), translate(opts.reduceOp, tensors[0].dtype)
        prepared = self._prepare(Call.REDUCE, buffers, None, buffers.write(tensors), opts, reduction, self._root(opts))
        return self._launch([prepared], tensors, opts)

    @takes(dist.BroadcastOptions)
    @collective("broadcast")
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Launch:
        buffers, root = Buffers(_only(tensors)), self._root(opts)
        pieces = buffers.read(tensors) if root == self._rank else buffers.write(tensors)
        return self._launch([self._prepare(Call.BROADCAST, buffers, None, pieces, opts, None, root)], tensors, opts)

    @takes(c10d.AllgatherOptions)
    @collective("all_gather", inputs=1)
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Launch:
        blocks = self._blocks(_only(outputs), "output")
        return self._launch([self._all_gather(blocks, _only(inputs), opts)], blocks, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @collective("all_gather", inputs=1)
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Launch:
        opts = opts or c10d.AllgatherOptions()
        return self._launch([self._all_gather([all], own, opts) for all, own in _pairs(outputs, inputs)], outputs, opts)

    @collective("all_gather", inputs=1)
    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None
    ) -> Launch:
        opts = opts or c10d.AllgatherOptions()
        sizes = [tensor.numel() for tensor in input_list]
        for outputs in self._blocks(output_lists, "output"):
            if [tensor.numel() for tensor in outputs] != sizes:
                raise Error("each list of outputs must have tensors of the sizes of the inputs")
        outputs = list(itertools.chain.from_iterable(output_lists))
        if not outputs:
            return self._launch([], [], opts)
        buffers = Buffers(input_list[0])
        target = buffers.write(outputs)
        request = self._prepare(Call.ALL_GATHER, buffers, buffers.read(input_list, target), target, opts)
        return self._launch([request], outputs, opts)

    @takes(dist.ReduceScatterOptions)
    @collective("reduce_scatter", inputs=1)
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Launch:
        request = self._reduce_scatter(_only(outputs), self._blocks(_only(inputs), "input"), opts)
        return self._launch([request], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @collective("reduce_scatter", inputs=1)
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Launch:
        opts = opts or dist.ReduceScatterOptions()
        requests = [self._reduce_scatter(own, [all], opts) for own, all in _pairs(outputs, inputs)]
        return self._launch(requests, outputs, opts)

    @takes(dist.GatherOptions)
    @collective("gather", inputs=1)
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Launch:
        blocks = self._even_blocks(_only(outputs), _only(inputs), "output") if self._root(opts) == self._rank else []
        return self._rooted(Call.GATHER, blocks, [_only(inputs)], opts)

    @collective("gather", inputs=1)
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Launch:
        opts = opts or dist.GatherOptions()
        return self._rooted(Call.GATHER, [output] if self._root(opts) == self._rank else [], [input], opts)

    @takes(dist.ScatterOptions)
    @collective("scatter", inputs=1)
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Launch:
        blocks = self._even_blocks(_only(inputs), _only(outputs), "input") if self._root(opts) == self._rank else []
        return self._rooted(Call.SCATTER, [_only(outputs)], blocks, opts)

    @takes(dist.AllToAllOptions)
    @collective("all_to_all", inputs=1)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Launch:
        sent = [tensor.numel() for tensor in self._blocks(inputs, "input")]
        received = [tensor.numel() for tensor in self._blocks(outputs, "output")]
        return self._all_to_all(outputs, inputs, sent, received, opts)

    @takes(dist.AllToAllOptions)
    @collective("all_to_all", inputs=1)
    def alltoall_base(
        self, output: Tensor, input: Tensor, output_split_sizes: list[int], input_split_sizes: list[int], opts: Any
    ) -> Launch:
        sent = self._split(input, input_split_sizes, "input")
        received = self._split(output, output_split_sizes, "output")
        return self._all_to_all([output], [input], sent, received, opts)

    @takes(dist.BarrierOptions)
    @collective("barrier")
    def barrier(self, opts: Any) -> Launch:
        group, blocking = self._handle(opts), not opts.asyncOp
        request = Request(lambda: group.barrier(blocking), None, _own_timeout(opts), is_barrier=True)
        return self._launch([request], [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Any call that runs out of time names all the ranks that have not come to it.

        C++ passes its options as ``timeout``. A negative time means the group's.
        """
        opts: Any = dist.BarrierOptions()
        timeout = getattr(timeout, "timeout", timeout)
        if timeout is not None and timeout >= _ZERO:
            opts.timeout = max(timeout, timedelta(milliseconds=1))
        self.barrier(opts).wait()

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._message(Call.SEND, "send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._message(Call.RECV, "recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._message(Call.RECV_ANY, "recvAnySource", tensors, -1, tag)

    # The names that PyTorch's C++, or its older releases, use.
    allreduce_sparse = allreduce
    recvAnysource = recv_anysource
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    all_to_all_single = alltoall_base

    def _refuse_tracers(self) -> None:
        """Raises if a tracer would miss the call. None misses a call that has come through the dispatcher."""

    def _profile(self, title: str, inputs: object, launch: Launch) -> Work:
        span = Span(f"{self._name}:{title}", inputs)
        try:
            work = launch()
        except BaseException:
            span.end()
            raise
        work.end_span(span)
        return work

    def _allreduce_sparse(self, tensor: Tensor, reduction: Reduce | float, opts: Any) -> Launch:
        memory, group, blocking = SparseSum(tensor, reduction, self._ranks), self._handle(opts), not opts.asyncOp
        request = Request(lambda: group.all_gather_bytes(memory.take_part(), blocking), memory, _own_timeout(opts))
        return self._launch([request], [tensor], opts)

    def _all_gather(self, blocks: list[Tensor], own: Tensor, opts: Any) -> Request:
        buffers = Buffers(own)
        target = buffers.write(blocks)
        in_place = not buffers.copies_back and buffers.is_block(own, blocks, self._rank, self._size)
        source = None if in_place else buffers.read([own], target)
        return self._prepare(Call.ALL_GATHER, buffers, source, target, opts, counts=_uneven(target))

    def _reduce_scatter(self, own: Tensor, blocks: list[Tensor], opts: Any) -> Request:
        buffers, reduction = Buffers(own), translate(opts.reduceOp, own.dtype)
        target = buffers.write([own])
        if len(blocks) == 1 and buffers.is_block(own, blocks, self._rank, self._size):
            return self._prepare(Call.REDUCE_SCATTER, buffers, None, buffers.write(blocks), opts, reduction)
        # Gloo copies the input as the call begins, so a program may reuse it at once.
        is_copied = opts.asyncOp and self._channel.stands_for_gloo
        source = buffers.read_copies(blocks) if is_copied else buffers.read(blocks, target)
        return self._prepare(Call.REDUCE_SCATTER, buffers, source, target, opts, reduction, counts=_uneven(source))

    def _rooted(self, call: Call, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Launch:
        buffers = Buffers([*inputs, *outputs][0])
        target = buffers.write(outputs)
        prepared = self._prepare(call, buffers, buffers.read(inputs, target), target, opts, None, opts.rootRank)
        return self._launch([prepared], outputs, opts)

    def _all_to_all(
        self, outputs: list[Tensor], inputs: list[Tensor], sent: list[int], received: list[int], opts: Any
    ) -> Launch:
        """The counts are always given, since a rank whose own blocks are even cannot know that the others' are."""
        buffers = Buffers(inputs[0])
        target = buffers.write(outputs)
        counts = [count * buffers.width for count in sent], [count * buffers.width for count in received]
        prepared = self._prepare(Call.ALL_TO_ALL, buffers, buffers.read(inputs, target), target, opts, counts=counts)
        return self._launch([prepared], outputs, opts)

    def _message(self, call: Call, title: str, tensors: list[Tensor], rank: int, tag: int) -> Work:
        """A receive from any source ignores ``rank``."""
        self._sequence += 1
        self._refuse_tracers()
        launch = functools.partial(self._start_message, call, tensors, rank, tag)
        return self._profile(title, tensors, launch) if is_profiling() else launch()

    def _start_message(self, call: Call, tensors: list[Tensor], rank: int, tag: int) -> Work:
        buffers = Buffers(_only(tensors))
        source, target = (buffers.read(tensors), []) if call is Call.SEND else (None, buffers.write(tensors))
        peer = None if call is Call.RECV_ANY else self._peer(rank)
        channel, memory = self._channel, (buffers.element, buffers.stream, source, target, buffers.storages)
        start = functools.partial(channel.group.start, call, *memory, False, None, peer or 0, tag)
        channel.queue.start(request := Request(start, buffers, is_message=True))
        if request.error is not None:
            raise request.error
        if buffers.copies_back:
            channel.queue.watch(request)
        return Work(channel, [request], tensors, (peer,))

    def _prepare(
        self,
        call: Call,
        buffers: Buffers,
        source: list[Piece] | None,
        target: list[Piece],
        opts: Any,
        reduction: Reduce | float | None = None,
        root: int = 0,
        counts: tuple[list[int], list[int]] | None = None,
    ) -> Request:
        memory = buffers.element, buffers.stream, source, target, buffers.storages
        start = functools.partial(self._handle(opts).start, call, *memory, not opts.asyncOp, reduction, root, 0, counts)
        return Request(start, buffers, _own_timeout(opts))

    def _launch(self, requests: list[Request], outputs: list[Tensor], opts: Any) -> Launch:
        def launch() -> Work:
            queue, blocking = self._channel.queue, not opts.asyncOp
            alone = blocking and len(requests) == 1 and queue.is_idle()
            for request in requests:
                (queue.start if alone else queue.submit)(request)
            work = Work(self._channel, requests, outputs)
            if blocking:
                work.wait()
            for request in requests:
                if request.done and request.operation is None:
                    request.check()  # It was refused as it started.
            return work

        return launch

    def _handle(self, opts: Any) -> Group:
        timeout, group = _own_timeout(opts), self._channel.group
        return group if timeout is None else group.with_timeout(timeout)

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


def _own_timeout(opts: Any) -> float | None:
    timeout: timedelta = opts.timeout
    return timeout.total_seconds() if timeout > _ZERO else None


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
