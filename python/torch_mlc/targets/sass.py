"""What ptxas made of a kernel, for checks that need no GPU."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

from torch_mlc.errors import CompileError
from torch_mlc.targets import toolkit

_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.MULTILINE)
_RESOURCES = re.compile(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)")


@dataclass(frozen=True)
class Sass:
    instructions: tuple[str, ...]
    registers: int
    """What each thread starts with."""
    stack_bytes: int
    """Each thread's local memory: spills, and arrays that could not be kept in registers."""

    @property
    def opcodes(self) -> list[str]:
        """`HGMMA` for `@P0 HGMMA.64x256x16.F32 R24, ...`"""
        return [re.sub(r"^@\S+\s+|[. ].*", "", text) for text in self.instructions]


@dataclass(frozen=True)
class Resources:
    registers: int
    stack_bytes: int
    shared_bytes: int
    """What a block has besides that which its launch asks for."""


def resources_of(cubin: bytes) -> Resources:
    return _dump(cubin)[0]


def disassemble(cubin: bytes) -> Sass:
    resources, text = _dump(cubin, "--dump-sass")
    return Sass(tuple(_INSTRUCTION.findall(text)), resources.registers, resources.stack_bytes)


def _dump(cubin: bytes, *flags: str) -> tuple[Resources, str]:
    with tempfile.NamedTemporaryFile(prefix="mlc-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(toolkit.cuobjdump()), *flags, "--dump-resource-usage", file.name]
        result = subprocess.run(command, capture_output=True, text=True)
    resources = _RESOURCES.search(result.stdout)
    if result.returncode != 0 or resources is None:
        raise CompileError(f"cuobjdump cannot read the kernel: {result.stderr.strip()}")
    return Resources(*map(int, resources.groups())), result.stdout
