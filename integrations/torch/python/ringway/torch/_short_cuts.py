"""Quicker ways to make the commonest calls, which are often so small that Python takes longer than the network.

Each takes only ordinary tensors on the CPU, and leaves any other call to ``Calls``.
"""

import functools
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    AllgatherOptions,
    AllreduceOptions,
    BroadcastOptions,
    _allow_inflight_collective_as_graph_input,
)
from torch.distributed import distributed_c10d

from ringway._native import Call, Reduce
from ringway.torch._calls import Calls
from ringway.torch._profiling import is_profiling
from ringway.torch._reductions import cached
from ringway.torch._request import Request
from ringway.torch._tensors import InPlace, Plain, plain_blocks, plain_buffer
from ringway.torch._tracing import untraced
from ringway.torch._work import Work

_ZERO = timedelta(0)
_ALL_REDUCE, _SUM, _PYTORCH_SUM, _BOOL = Call.ALL_REDUCE, Reduce.SUM, dist.ReduceOp.SUM, torch.bool
_PYTORCH = vars(distributed_c10d)
_BLOCKING_MESSAGES = {"send", "recv"}


@untraced
class ShortCuts(Calls):
    # Whether a profiler or a tracer rules them out.
    _is_observed = staticmethod(is_profiling)

    def allreduce(self, *args: Any, **named: Any) -> Any:
        if not (
            len(args) == 2
            and type(opts := args[1]) is AllreduceOptions
            and not named
            and opts.timeout <= _ZERO
            and (plain := self._plain(tensors := args[0]))
        ):
            return super().allreduce(*args, **named)
        (dtype, element, target, storage), channel, op = plain, self._channel, opts.reduceOp
        # Asking which reduction it is takes five times as long as asking whether it is the sum.
        reduction = _SUM if op == _PYTORCH_SUM and dtype is not _BOOL else cached(op, dtype)
        if reduction is None:
            return super().allreduce(*args)
        self._sequence += 1
        blocking = not opts.asyncOp
        if blocking and channel.queue.is_idle():
            channel.group.run(_ALL_REDUCE, element, None, target, storage, reduction)
            return self._handle_if_needed(tensors)
        arguments = _ALL_REDUCE, element, None, None, target, storage, blocking, reduction
        request = Request(functools.partial(channel.group.start, *arguments), InPlace(target[0][0], tensors[0].nbytes))
        return self._launch([request], tensors, opts)()

    def broadcast(self, *args: Any, **named: Any) -> Any:
        if not (
            len(args) == 2
            and not named
            and self._may_run(opts := args[1], BroadcastOptions)
            and 0 <= (root := opts.rootRank) < self._size
            and (plain := self._plain(args[0]))
        ):
            return super().broadcast(*args, **named)
        _, element, target, storage = plain
        self._sequence += 1
        self._channel.group.run(Call.BROADCAST, element, None, target, storage, None, root)
        return self._handle_if_needed(args[0])

    def allgather(self, *args: Any, **named: Any) -> Any:
        if not (
            len(args) == 3
            and not named
            and self._may_run(args[2], AllgatherOptions)
            and (plain := self._plain(args[1]))
            and len(outputs := args[0]) == 1
            and len(outputs[0]) == self._size
            and (blocks := plain_blocks(outputs[0], plain))
        ):
            return super().allgather(*args, **named)
        self._sequence += 1
        self._channel.group.run(Call.ALL_GATHER, plain[1], plain[2], *blocks)
        return self._handle_if_needed(outputs[0])

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._run_message(Call.SEND, tensors, dstRank, tag) or super().send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._run_message(Call.RECV, tensors, srcRank, tag) or super().recv(tensors, srcRank, tag)

    def _plain(self, tensors: Any) -> Plain | None:
        if type(tensors) is list and len(tensors) == 1 and not self._is_observed():
            return plain_buffer(tensors[0])
        return None

    def _may_run(self, opts: Any, options: Any) -> bool:
        """Whether a collective is a blocking one with the group's timeout, and has none before it."""
        return type(opts) is options and not opts.asyncOp and opts.timeout <= _ZERO and self._channel.queue.is_idle()

    def _handle_if_needed(self, outputs: list[Tensor]) -> Work | None:
        """PyTorch's own functions need no handle from a blocking collective, unless C++ is set to register each one."""
        caller = sys._getframe(1).f_back
        if caller is not None and caller.f_globals is _PYTORCH and not _allow_inflight_collective_as_graph_input():
            return None
        return Work(self._channel, (), outputs)

    def _run_message(self, call: Call, tensors: list[Tensor], peer: int, tag: int) -> Work | None:
        """Takes the calls of ``dist.send`` and ``dist.recv``, which come through ``isend`` and ``irecv``."""
        caller = sys._getframe(1).f_back
        if not (
            caller is not None
            and caller.f_back is not None
            and caller.f_back.f_globals is _PYTORCH
            and caller.f_back.f_code.co_name in _BLOCKING_MESSAGES
            and 0 <= peer < self._size
            and (plain := self._plain(tensors))
        ):
            return None
        _, element, pieces, storage = plain
        source, target = (pieces, []) if call is Call.SEND else (None, pieces)
        self._sequence += 1
        self._channel.group.run(call, element, source, target, storage, None, peer, tag)
        return Work(self._channel, (), tensors, (peer,))
