"""The target for the tensors of a device."""

import torch

from torch_mlc.errors import CompileError
from torch_mlc.targets.description import DEFAULT_GPU, Target, find_target


def choose_target(name: str | None, device: torch.device) -> Target:
    """On a GPU, a `name` limits the instructions, and the card still gives the amounts."""
    if device.type != "cuda":
        return find_target(name or "cpu")
    if name in ("cpu", "sim"):
        raise CompileError(f"the target {name!r} runs on CPU tensors, but these are on {device}")
    from torch_mlc.runtime.cuda.cards import card_of  # A CPU user need not load the CUDA bindings.

    card = card_of(torch.cuda.current_device() if device.index is None else device.index)
    return find_target(name or f"sm_{card.capability}", card)


def can_run(target: Target, device: torch.device) -> bool:
    """Whether a GPU's code is for the GPU of that device."""
    return target.runs_on.removesuffix("a") == _name_of(device)


def likely_gpu() -> str:
    """The name of this machine's, if it has one."""
    return _name_of(None) if torch.cuda.is_available() else DEFAULT_GPU


def _name_of(device: torch.device | None) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
