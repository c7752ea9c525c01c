"""ringway's errors as Python exceptions."""

import re
from collections.abc import Sequence

import torch.distributed as dist

_MOST_RANKS_SHOWN = 32
# Advice for Rust programs, and what takes its place.
_ADVICE = {
    r"(have it call `busy`, or )?raise RINGWAY_(INIT_)?TIMEOUT( or the call's own limit)?": (
        "raise the `timeout` of init_process_group or new_group"
    ),
    r"use `Uneven`": "use the call that takes a list of tensors",
}


class Error(dist.DistBackendError):
    """A call failed. The text gives the details, and its wording may change.

    ``kind`` is the name of a ``ringway::ErrorKind``, such as ``"RankLost"``, ``"Mismatch"`` or ``"Timeout"``.
    ``rank`` is the global rank at fault, if one can be singled out.
    """

    __module__ = "ringway.torch"

    def __init__(self, text: str, kind: str = "Argument", rank: int | None = None) -> None:
        super().__init__(text)
        self.kind = kind
        self.rank = rank


class Explainer:
    """Makes the errors of a group, in a job that has these global ranks."""

    def __init__(self, ranks: Sequence[int], job: "Explainer | None" = None) -> None:
        self._ranks = ranks
        self._job = job
        self.has_reported = False

    @property
    def job(self) -> "Explainer":
        """The explainer of the whole job, which has reported a failure if that of any of its groups has."""
        return self._job or self

    def note_failure(self) -> None:
        self.has_reported = self.job.has_reported = True

    def __call__(self, kind: str, rank: int | None, text: str) -> Error:
        if kind != "Argument":
            self.note_failure()
        for pattern, advice in _ADVICE.items():
            text = re.sub(pattern, advice, text)
        if any(ours != theirs for ours, theirs in enumerate(self._ranks)):
            text += f"\n  {self._legend(rank)}"
        return Error(text, kind, None if rank is None else self._ranks[rank])

    def _legend(self, rank: int | None) -> str:
        shown = ", ".join(str(one) for one in self._ranks[:_MOST_RANKS_SHOWN])
        if len(self._ranks) > _MOST_RANKS_SHOWN:
            shown += ", ..."
        legend = f"ranks 0, 1, ... above are PyTorch's ranks {shown}"
        return legend if rank is None else f"{legend}: the one at fault is PyTorch's rank {self._ranks[rank]}"
