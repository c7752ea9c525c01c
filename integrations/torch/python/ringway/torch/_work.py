"""The handle that each call returns."""

import itertools
import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ringway.torch._callbacks import in_callback
from ringway.torch._channel import Channel
from ringway.torch._errors import Error
from ringway.torch._profiling import Span
from ringway.torch._queue import Countdown
from ringway.torch._request import Request
from ringway.torch._tracing import untraced

_calls = itertools.count()


@untraced
class Work(dist.Work):
    """The requests of one call.

    As on Gloo, a collective's future is complete once the program has seen the call end, and ``wait`` returns only after
    the future's callbacks. DDP relies on the first of these.
    """

    _future: Future[list[Tensor]] | None = None
    _completion: "_Completion | None" = None
    _span: Span | None = None
    _is_seen_to_have_ended = False

    def __init__(
        self,
        channel: Channel,
        requests: Sequence[Request],
        outputs: list[Tensor],
        message: tuple[int | None] | None = None,
    ) -> None:
        """``message`` holds the sender of one between two ranks, if that is known."""
        dist.Work.__init__(self)
        self._channel = channel
        self._requests = requests
        self.outputs = outputs
        self._message = message
        self._issued = next(_calls)

    def __del__(self) -> None:
        for request in self._requests:
            if not (request.done or request.is_message or self._channel.closed):
                self._channel.queue.abandon(request)

    def end_span(self, span: Span) -> None:
        """Has the profiler's event end with this call."""
        self._span = span
        self._channel.spans.add(span, self._requests)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If ``timeout`` passes, this raises and the call goes on. An interrupted wait fails the group."""
        if self._requests or self._span is not None:
            self._wait_for_requests(timeout.total_seconds() if timeout else 0)
        if self._completion is not None:
            self._completion.wait()
        return True

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is not None:
            return self._future
        devices: list[Any] = [tensor.device for tensor in self.outputs[:1] if tensor.is_cuda]
        future: Future[list[Tensor]]
        if self._message is None:
            trigger: Future[None] = Future(devices=devices)
            # DDP crashes on `set_exception`, and understands only an error that a callback has raised.
            future = trigger.then(lambda _: self._outputs_or_error())
        else:
            future = _MessageFuture(self._channel, self._requests[0], devices)
        # This is atomic, so only one of several threads that ask at once goes on.
        first: Future[list[Tensor]] = vars(self).setdefault("_future", future)
        if first is not future:
            return first

        if isinstance(future, _MessageFuture):
            future.follow(self.outputs)
        elif in_callback() or self._is_seen_to_have_ended or not self._requests:
            # A callback that waits for a further collective, as PowerSGD's do, would wait for its own thread.
            self._channel.wait(self._requests)
            trigger.set_result(None)
        else:
            self._completion = _Completion(trigger)
            self._channel.complete_in_order(self._issued, self._requests, self._completion.run)
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def is_completed(self) -> bool:
        if not all(map(self._channel.queue.poll, self._requests)):
            return False
        self.exception()
        return self._completion is None or self._future is None or self._future.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if all(map(self._channel.queue.poll, self._requests)):
                self._wait_for_requests(0)
        except Exception as error:  # noqa: BLE001
            return error
        return None

    def source_rank(self) -> int:
        if self._message is None:
            raise Error("only a receive has a source rank")
        self.wait()
        if self._message[0] is not None:
            return self._message[0]
        operation = self._requests[0].operation
        assert operation is not None
        return int(operation.result())

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def _wait_for_requests(self, seconds: float) -> None:
        if not self._channel.wait(self._requests, Countdown(seconds) if seconds > 0 else None):
            raise Error(f"the call has not ended within the {seconds:g}s that wait() was given; it goes on", "Timeout")
        self._is_seen_to_have_ended = True
        if self._span is not None:
            self._channel.spans.wait(self._span)
        for request in self._requests:
            request.check()

    def _outputs_or_error(self) -> list[Tensor]:
        self._wait_for_requests(0)
        return self.outputs


class _Completion:
    """Completes a collective's future, and so runs its callbacks, once."""

    def __init__(self, trigger: Future[None]) -> None:
        self._trigger, self._pid = trigger, os.getpid()
        self._once, self._ended = threading.Lock(), threading.Event()

    def run(self) -> None:
        if self._once.acquire(blocking=False):
            try:
                self._trigger.set_result(None)
            finally:
                self._ended.set()

    def wait(self) -> None:
        """A callback would wait for its own thread, and a forked child for one that it lacks."""
        if in_callback() or self._pid != os.getpid():
            self.run()
        else:
            self._ended.wait()


@untraced
class _MessageFuture(Future[list[Tensor]]):
    """The future of a message. No thread waits for the message, so its deadline starts only with ``wait``."""

    def __init__(self, channel: Channel, request: Request, devices: list[Any]) -> None:
        super().__init__(devices=devices)
        self._channel, self._request = channel, request

    def wait(self) -> list[Tensor]:
        self._channel.wait([self._request])
        return super().wait()

    def follow(self, outputs: list[Tensor]) -> None:
        """Has the future completed with ``outputs`` when its message is done."""
        once = threading.Lock()

        def complete() -> None:
            if not once.acquire(blocking=False):
                return
            try:
                self._request.check()
            except Exception as error:  # noqa: BLE001
                self.set_exception(error)  # type: ignore[arg-type]
            else:
                self.set_result(outputs)

        self._request.on_done = lambda: self._channel.message_callbacks.submit(complete)
        self._channel.queue.watch(self._request)
