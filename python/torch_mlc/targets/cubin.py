"""What ptxas made of a kernel, as cuobjdump tells it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

from torch_mlc.errors import CompileError
from torch_mlc.targets import toolkit

_RESOURCES = re.compile(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)")


@dataclass(frozen=True)
class Resources:
    registers: int
    stack_bytes: int
    shared_bytes: int
    """What a block has besides that which its launch asks for."""


def resources_of(cubin: bytes) -> Resources:
    if (found := _RESOURCES.search(dump(cubin, "--dump-resource-usage"))) is None:
        raise CompileError("cuobjdump finds no kernel in the binary")
    return Resources(*map(int, found.groups()))


def spills_halves(cubin: bytes) -> bool:
    return re.search(r"\bSTL\.[SU]16\b", dump(cubin, "--dump-sass")) is not None


def dump(cubin: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(prefix="mlc-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(toolkit.cuobjdump()), flag, file.name]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise CompileError(f"cuobjdump cannot read the kernel: {result.stderr.strip()}")
    return result.stdout
