"""Where NVIDIA's tools are. The triton wheel ships them; we never import it."""

import functools
import importlib.util
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from torch_mlc.errors import CompileError

_ADVICE = "install it with `pip install 'triton>=3.6'`"
# Before it, ptxas can reuse the registers of a `wgmma`'s left operand too early.
_FIRST_SOUND_RELEASE = (13, 3)


class Ptxas(NamedTuple):
    release: tuple[int, int]
    path: Path
    chips: frozenset[str]


def ptxas_for(chip: str, cuda: int | None = None) -> Ptxas | None:
    """The best that knows the chip, and whose cubins a driver of that major release loads. Of
    those with the fault, the oldest is the one that our kernels have run with most."""
    fitting = [
        each
        for each in map(_described, ptxas_files())
        if chip in each.chips and (cuda is None or each.release[0] <= cuda)
    ]
    sound = [each for each in fitting if each.release >= _FIRST_SOUND_RELEASE]
    return min(sound or fitting, default=None)


def ptxas_files() -> list[Path]:
    return sorted((_folder("ptxas") / "bin").glob("ptxas*"))


def cuobjdump() -> Path:
    return _triton_file("bin/cuobjdump")


def libdevice() -> Path:
    return _triton_file("lib/libdevice.10.bc")


@functools.cache
def _described(path: Path) -> Ptxas:
    try:
        version, usage = (
            subprocess.run([path, flag], capture_output=True, text=True).stdout
            for flag in ("--version", "--help")
        )
    except OSError as error:
        raise CompileError(f"cannot run {path}: {error.strerror}") from None
    if (release := re.search(r"release (\d+)\.(\d+)", version)) is None:
        raise CompileError(f"{path} does not tell its release")
    chips = frozenset(re.findall(r"'(sm_\w+)'", usage))
    return Ptxas((int(release[1]), int(release[2])), path, chips)


def _folder(wanted: str) -> Path:
    spec = importlib.util.find_spec("triton")
    if spec is None or not spec.submodule_search_locations:
        raise CompileError(f"{wanted} comes from the triton package, which is missing: {_ADVICE}")
    return Path(next(iter(spec.submodule_search_locations)), "backends/nvidia")


def _triton_file(relative_path: str) -> Path:
    name = Path(relative_path).name
    if not (path := _folder(name) / relative_path).is_file():
        raise CompileError(
            f"{name} comes from the triton package, but {path} is missing: {_ADVICE}"
        )
    return path
