"""The profiler's event for a call, which lasts until the call has ended, as Gloo's does."""

import math
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ringway.torch._channel import Channel
from ringway.torch._queue import Countdown
from ringway.torch._request import Request

is_profiling = torch.autograd._profiler_enabled


class Span:
    def __init__(self, title: str, inputs: object) -> None:
        self._handle = torch.autograd._record_function_with_args_enter(title, *_tensors(inputs))
        self._ended = threading.Event()

    def end_with(self, channel: Channel, requests: Sequence[Request]) -> None:
        """Another thread ends it, which has the profiler show it beside the caller's events, and not around them."""

        def end() -> None:
            try:
                channel.wait(requests, Countdown(math.inf))
            finally:
                self.end()

        channel.span_threads.submit(end)

    def end(self) -> None:
        torch.autograd._record_function_with_args_exit(self._handle)
        self._ended.set()

    def wait(self) -> None:
        """The program may stop the profiler as soon as its call has ended."""
        self._ended.wait()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
