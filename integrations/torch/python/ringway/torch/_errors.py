"""ringway's errors as Python exceptions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

_MOST_RANKS_SHOWN = 32
# Advice for Rust programs, and what takes its place.
_ADVICE = {
    r"raise RINGWAY_(INIT_)?TIMEOUT( or the call's own limit)?": (
        "raise the `timeout` of init_process_group or new_group"
    ),
    r"call `busy`": "use `ringway.torch.busy`",
    r"use `Uneven`": "use the call that takes a list of tensors",
}


class Culprit(NamedTuple):
    """The process at fault: its global rank, its host's name and its process id there."""

    rank: int
    host: str
    pid: int


class Error(dist.DistBackendError):
    """A call failed. The text gives the details, and its wording may change.

    ``kind`` is the name of a ``ringway::ErrorKind``, such as ``"RankLost"``, ``"Mismatch"`` or ``"Timeout"``.
    ``rank`` is the global rank at fault, if one can be singled out, and ``culprit`` says which process that is.
    """

    __module__ = "ringway.torch"

    def __init__(
        self, text: str, kind: str = "Argument", rank: int | None = None, culprit: Culprit | None = None
    ) -> None:
        super().__init__(text)
        self.kind = kind
        self.rank = rank
        self.culprit = culprit


class Explainer:
    """Makes the errors of a group, in a job that has these global ranks."""

    def __init__(self, ranks: Sequence[int], job: "Explainer | None" = None) -> None:
        self.ranks = ranks
        self._job = job
        self.has_reported = False

    @property
    def job(self) -> "Explainer":
        """The explainer of the whole job, which has reported a failure if that of any of its groups has."""
        return self._job or self

    def note_failure(self) -> None:
        self.has_reported = self.job.has_reported = True

    def __call__(self, kind: str, rank: int | None, text: str, process: tuple[str, int] | None = None) -> Error:
        if kind != "Argument":
            self.note_failure()
        for pattern, advice in _ADVICE.items():
            text = re.sub(pattern, advice, text)
        if any(ours != theirs for ours, theirs in enumerate(self.ranks)):
            text += f"\n  {self._legend(rank)}"
        if rank is None or self.ranks[rank] < 0:
            return Error(text, kind)
        return Error(text, kind, self.ranks[rank], process and Culprit(self.ranks[rank], *process))

    def _legend(self, rank: int | None) -> str:
        shown = ", ".join(str(one) if one >= 0 else "none" for one in self.ranks[:_MOST_RANKS_SHOWN])
        if len(self.ranks) > _MOST_RANKS_SHOWN:
            shown += ", ..."
        legend = f"ranks 0, 1, ... above are PyTorch's ranks {shown}"
        if rank is None or self.ranks[rank] < 0:
            return legend
        return f"{legend}: the one at fault is PyTorch's rank {self.ranks[rank]}"
