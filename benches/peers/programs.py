"""Building the contenders' programs and installing the peers, each when first needed."""

import json
import os
import shlex
import shutil
import sys
from functools import cached_property
from pathlib import Path

from process import Command, Failed, run

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PACKAGES = ("pytorch-cpu", "openmpi")
INTEL_PACKAGES = ("impi-rt", "impi-devel")
BUILD_TIMEOUT_S = 1800
# The bare sockets' addition should be vectorised, as the libraries' are.
C_FLAGS = ("-O3", "-march=native", "-Wall", "-Wextra")


class Programs:
    def __init__(self, peers: Path, scratch: Path) -> None:
        self.peers = peers.resolve()
        self.scratch = scratch
        self.shared_file = scratch / "shared"

    @cached_property
    def launcher(self) -> Path:
        return self._cargo("--bin", "ringway")

    @cached_property
    def ringway(self) -> Path:
        return self._cargo("--example", "ringway_collectives")

    @cached_property
    def ringway_scale(self) -> Path:
        return self._cargo("--example", "ringway_scale")

    @cached_property
    def sockets(self) -> Path:
        return self._compile(system_cc(), "sockets_allreduce", {})

    @cached_property
    def mpi(self) -> Path:
        # conda's mpicc names conda's own compiler, which the package does not bring.
        return self._compile(
            self.peer("mpicc"), "mpi_collectives", {"OMPI_CC": system_cc()}
        )

    @cached_property
    def floor(self) -> Path:
        return self._compile(system_cc(), "floor_allreduce", {})

    @cached_property
    def intel(self) -> Path:
        """Intel MPI's prefix. Its files have the names of Open MPI's, so it has its own."""
        prefix = self.peers.with_name(f"{self.peers.name}-intel")
        if not prefix.exists():
            print(f"installing Intel MPI in {prefix}", file=sys.stderr)
            install: Command = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--prefix",
                prefix,
            ]
            run([*install, "--ignore-installed", *INTEL_PACKAGES], BUILD_TIMEOUT_S)
        return prefix

    @cached_property
    def intel_mpi(self) -> Path:
        program, libraries = self.scratch / "impi_collectives", self.intel / "lib"
        compiler: Command = [
            system_cc(),
            *C_FLAGS,
            f"-I{self.intel}/include",
            HERE / "mpi_collectives.c",
        ]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lmpi"]
        run([*compiler, *linking, "-o", program], BUILD_TIMEOUT_S)
        return program

    def intel_version(self) -> str:
        found = self.intel.glob("lib/python*/site-packages/impi_rt-*.dist-info")
        return ", ".join(path.stem.removeprefix("impi_rt-") for path in found)

    def peer(self, name: str) -> Path:
        program = self.peers / "bin" / name
        options = [
            "-y",
            "-p",
            str(self.peers),
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        if not self.peers.exists() and shutil.which("micromamba"):
            print(f"installing the peers in {self.peers}", file=sys.stderr)
            run(["micromamba", "create", *options, *PACKAGES], BUILD_TIMEOUT_S)
        if not program.exists():
            verb = "install" if (self.peers / "conda-meta").exists() else "create"
            raise Failed(
                f"{program} is missing. Install the peers (conda or mamba will do too):\n"
                f"  {shlex.join(['micromamba', verb, *options, *PACKAGES])}\n"
                "or leave them out with --contenders ringway,sockets"
            )
        return program

    def peer_versions(self) -> dict[str, str]:
        records = (
            json.loads(path.read_text())
            for name in ("pytorch", "openmpi")
            for path in self.peers.glob(f"conda-meta/{name}-[0-9]*.json")
        )
        return {record["name"]: record["version"] for record in records}

    def _cargo(self, kind: str, name: str) -> Path:
        build = ["cargo", "build", "--release", kind, name]
        messages = run(
            [*build, "--message-format=json-render-diagnostics"],
            BUILD_TIMEOUT_S,
            cwd=ROOT,
        )
        built = [json.loads(line).get("executable") for line in messages.splitlines()]
        # A copy, so that a build during the benchmark does not change what is measured.
        return Path(shutil.copy(next(filter(None, built)), self.scratch))

    def _compile(self, compiler: str | Path, name: str, env: dict[str, str]) -> Path:
        program = self.scratch / name
        command: Command = [compiler, *C_FLAGS, HERE / f"{name}.c", "-o", program]
        run(command, BUILD_TIMEOUT_S, env | dict(os.environ))
        return program


def system_cc() -> str:
    return os.environ.get("CC", "cc")
