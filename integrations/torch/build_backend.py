"""maturin's build back end, with the options for a wheel that runs on any glibc from 2.17.

maturin takes those options only as arguments, and without them `pip wheel` makes a wheel for the build host's glibc.
"""

import platform
from collections.abc import Mapping
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    arguments = maturin.get_maturin_pep517_args(config_settings)
    if platform.libc_ver()[0] == "glibc" and not any(one.startswith("--compatibility") for one in arguments):
        # Zig links against the symbols of an older glibc than the host has.
        arguments = [*arguments, "--zig", "--compatibility", "manylinux2014"]
    return maturin.build_wheel(wheel_directory, {"maturin.build-args": arguments}, metadata_directory)
