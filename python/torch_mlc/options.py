"""The options that `torch.compile`, `torch_mlc.compile` and `torch_mlc.explain` share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch_mlc.errors import CompileError
from torch_mlc.targets.description import TARGET_NAMES, capability_of

TORCH_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    target: str | None = None
    """What to compile for. By default, the device of the arguments."""
    library_calls: bool = True
    """If false, all matmuls are generated, and an op that would be left to PyTorch is an error."""
    autotune: bool = False
    """Time several schedules for each kernel, and matmuls against the library."""
    verify: bool = False
    """Run eager beside every call, and raise an error if a kernel's result differs."""


def parse_options(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """Every mode of `torch.compile` is accepted. The "max-autotune" ones set `autotune`."""
    if mode is not None and mode not in TORCH_MODES:
        raise CompileError(f"unknown mode {mode!r}; the modes are {', '.join(TORCH_MODES)}")
    known = [field.name for field in fields(Options)]
    for name in given or {}:
        if name not in known:
            raise CompileError(f"unknown option {name!r}; the options are {', '.join(known)}")
    options = Options(**{"autotune": "autotune" in (mode or ""), **(given or {})})
    if options.target is not None and options.target not in TARGET_NAMES:
        capability_of(options.target)
    for field in fields(Options):
        if field.type is bool and not isinstance(value := getattr(options, field.name), bool):
            raise CompileError(f"{field.name} must be True or False, not {value!r}")
    return options
