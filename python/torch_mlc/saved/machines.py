"""Which of a file's builds this machine can run."""

import platform
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torch_mlc.errors import LoadError

# The flags of the instructions that a compiler may choose by itself.
_INSTRUCTIONS = re.compile(r"pni|s?sse\w+|avx\w*|fma4?|f16c|bmi\d|gfni|popcnt|abm|movbe|adx|apx\w*")
# What the chips that stand for no one processor need beyond any x86-64.
_LEVELS = {
    "x86-64": "",
    "x86-64-v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe pni popcnt sse4_1 sse4_2 ssse3",
}


def flags_needed(chip: str) -> list[str]:
    return _LEVELS[chip].split() if chip in _LEVELS else cpu_flags()


def cpu_flags() -> list[str]:
    found = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return sorted(filter(_INSTRUCTIONS.fullmatch, found[1].split() if found else ()))


def choose_build(
    builds: Sequence[Any], device: torch.device | None, path: Path
) -> tuple[Any, torch.device]:
    """The first build is the one that was asked for."""
    first = builds[0]
    wanted = "cpu" if first["code"] == "elf" else "cuda"
    device = device or torch.device(wanted)
    if device.type != wanted:
        raise LoadError(f"{path} was compiled for {first['target']}, and cannot run on {device}")
    if wanted == "cpu":
        _check_cpu(first, path)
        return first, torch.device("cpu")
    if not torch.cuda.is_available():
        raise LoadError(f"{path} was compiled for {first['target']}, and torch finds no CUDA GPU")
    index = torch.cuda.current_device() if device.index is None else device.index
    return _gpu_build(builds, index, path), torch.device("cuda", index)


def _gpu_build(builds: Sequence[Any], index: int, path: Path) -> Any:
    from torch_mlc.runtime.cuda.cards import card_of  # A CPU user need not load the CUDA bindings.

    (own, portable), card = builds, card_of(index)
    need = int(own["target"].removeprefix("sm_"))
    if card.capability < need:
        raise LoadError(f"{path} needs sm_{need} or a newer GPU, and this is sm_{card.capability}")
    if card.capability > need:
        return portable
    if card.cuda and card.cuda < own.get("cuda", 0):
        message = f"the fast code of {path} needs a driver for CUDA {own['cuda']}"
        warnings.warn(f"{message}, so its portable code runs instead", stacklevel=4)
        return portable
    return own


def _check_cpu(build: Any, path: Path) -> None:
    here = f"{platform.system()} on {platform.machine()}"
    if build["machine"] != here:
        raise LoadError(f"{path} was compiled for {build['machine']}, and this is {here}")
    if missing := sorted({*build["flags"]} - {*cpu_flags()}):
        raise LoadError(f"{path} was compiled for a CPU with {', '.join(missing)}, unlike this one")
