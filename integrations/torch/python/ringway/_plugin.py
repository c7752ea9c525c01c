"""Tells PyTorch of the back end.

Every ``import torch`` runs this, and would fail if it did. So it loads nothing else of ours until a group is made.
"""

from typing import Any

NAME = "ringway"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> Any:
    from ringway.torch._creation import create

    return create(options, backend_options)
