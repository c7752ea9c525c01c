"""One operation, from when the program issues it until its result is in place."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from ringway._native import Operation

# An address, a number of bytes, and whether they are written.
Access = tuple[int, int, bool]


class Memory(Protocol):
    """The tensors of an operation. Any thread may call these."""

    @property
    def copies_back(self) -> bool: ...

    def accesses(self) -> Iterable[Access]:
        """An access is asked for only once those before it conflict with no collective in progress."""

    def copy_in(self) -> None:
        """Runs just before the operation starts."""

    def copy_back(self, operation: Operation) -> None:
        """Runs when the operation has succeeded, if ``copies_back`` holds."""


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """``start`` gives no operation for a refusal, and raises if it has refused the call itself.

    ``timeout`` is the call's own limit in seconds. ``number`` is its place in the queue, or 0 if it has none yet.
    """

    start: Callable[[], Operation | None] | None
    memory: Memory | None = None
    timeout: float | None = None
    is_barrier: bool = False
    is_message: bool = False
    number: int = 0
    operation: Operation | None = None
    # A failure outside the operation.
    error: Exception | None = None
    reported: bool = False
    done: bool = False
    abandoned: bool = False
    on_done: Callable[[], None] | None = None

    def mark_done(self) -> None:
        self.done = True
        self.start = self.memory = None

    def ends_with_its_operation(self) -> bool:
        """Whether it has started, and nothing need be done when its operation ends."""
        copies_back = (memory := self.memory) is not None and memory.copies_back
        return self.operation is not None and not (copies_back or self.is_barrier or self.abandoned)

    def has_ended(self) -> bool:
        """Whether it is done, or could be with no further work."""
        if not self.done and self.ends_with_its_operation() and self.operation and self.operation.is_finished():
            self.mark_done()
        return self.done

    def check(self) -> None:
        """Raises the failure of a request that is done."""
        self.reported = True
        if self.error is not None:
            raise self.error
        if self.operation is not None and not self.operation.wait():
            self.operation.result()
