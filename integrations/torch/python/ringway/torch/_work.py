"""The handle that each call returns."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ringway._native import Operation
from ringway.torch._channel import Channel
from ringway.torch._compiling import untraced
from ringway.torch._errors import Error


@untraced
class Work(dist.Work):
    """Operations in progress, and what is left to do when they have ended."""

    _done = False
    _future: Future[list[Tensor]] | None = None

    def __init__(
        self,
        channel: Channel,
        operations: list[Operation],
        outputs: list[Tensor],
        epilogue: Callable[[], None] | None = None,
        message: tuple[int | None] | None = None,
    ) -> None:
        """``message`` holds the sender of one between two ranks, if that is known."""
        dist.Work.__init__(self)
        self._channel = channel
        self._operations = operations
        self._outputs = outputs
        self._epilogue = epilogue
        self._message = message
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If ``timeout`` passes, this raises and the call goes on. An interrupted wait fails the group."""
        if self._done:
            return True
        try:
            if timeout and timeout > timedelta(0):
                self._wait_up_to(timeout.total_seconds())
            failure = None
            for operation in self._operations:
                try:
                    operation.result()
                except Error as error:
                    failure = failure or error
        except Error:
            raise
        except BaseException as interruption:
            # Otherwise the call would go on writing into tensors that the program takes for its own.
            self._channel.abort(f"its wait was interrupted by {type(interruption).__name__}")
            for operation in self._operations:
                operation.wait()
            raise
        if failure is not None:
            raise failure
        if self._epilogue is not None:
            with self._lock:
                if not self._done:
                    self._epilogue()
                    self._done = True
        self._done = True
        return True

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            devices: list[Any] = [tensor.device for tensor in self._outputs[:1] if tensor.is_cuda]
            trigger: Future[None] = Future(devices=devices)
            # DDP crashes on `set_exception`, and understands only an error that a callback has raised.
            future = self._future = trigger.then(lambda _: self.result())

        def complete() -> None:
            for operation in self._operations:
                operation.wait()
            trigger.set_result(None)

        self._channel.complete(complete, in_order=self._message is None)
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        if not all(operation.is_finished() for operation in self._operations):
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            if all(operation.is_finished() for operation in self._operations):
                self.wait()
        except Error as error:
            return error
        return None

    def source_rank(self) -> int:
        if self._message is None:
            raise Error("only a receive has a source rank")
        self.wait()
        sender = self._message[0]
        return int(self._operations[0].result()) if sender is None else sender

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def _wait_up_to(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if not all(operation.wait(deadline - time.monotonic()) for operation in self._operations):
            raise Error(f"the call has not ended within the {seconds:g}s that wait() was given; it goes on", "Timeout")
