"""The profiler's event for a call, which lasts until the call has ended, as Gloo's does."""

import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ringway.torch._callbacks import CallbackThreads
from ringway.torch._request import Request

is_profiling = torch.autograd._profiler_enabled
# A call that nobody waits for is looked at after every twentieth of its age, within these limits.
_POLL_SECONDS = 0.0002, 0.05


class Span:
    def __init__(self, title: str, inputs: object) -> None:
        self._handle = torch.autograd._record_function_with_args_enter(title, *_tensors(inputs))
        self.ended = threading.Event()

    def end(self) -> None:
        torch.autograd._record_function_with_args_exit(self._handle)
        self.ended.set()


class Spans:
    """Ends a group's spans on another thread, so that they show beside the caller's events and not around them."""

    def __init__(self) -> None:
        self._open: dict[Span, Sequence[Request]] = {}
        self._thread = CallbackThreads(grows=False)
        self._changed = threading.Event()

    def add(self, span: Span, requests: Sequence[Request]) -> None:
        self._open[span] = requests
        self._changed.set()
        self._thread.submit(self._end_all)

    def wait(self, span: Span) -> None:
        """Waits for the span of a call that has ended, since the program may now stop the profiler."""
        self._changed.set()
        span.ended.wait()

    def close(self, deadline: float) -> None:
        self._thread.close(deadline)

    def _end_all(self) -> None:
        (least, most), since = _POLL_SECONDS, time.monotonic()
        while self._open:
            if self._changed.wait(min(max((time.monotonic() - since) / 20, least), most)):
                self._changed.clear()
                since = time.monotonic()
            for span, requests in list(self._open.items()):
                if all(one.done or (one.operation and one.operation.is_finished()) for one in requests):
                    del self._open[span]
                    span.end()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
