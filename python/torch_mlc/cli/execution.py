"""Runs a plan on NumPy arrays: the part of `mlc-run` that needs torch."""

import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from torch_mlc.errors import CompileError
from torch_mlc.plan import Plan
from torch_mlc.runtime.executable import Executable
from torch_mlc.targets.description import Target, find_target


def choose_target(name: str | None) -> Target:
    """The target called `name`, by default this machine's best, once it is known to be usable."""
    if name is None:
        has_gpu = torch.cuda.is_available()
        name = "sm_{}{}".format(*torch.cuda.get_device_capability()) if has_gpu else "cpu"
    target = find_target(name)
    if _device(target).type == "cuda" and not torch.cuda.is_available():
        raise CompileError(
            f"cannot run on '{name}': PyTorch finds no CUDA driver and GPU. "
            "Use --target cpu, or 'mlc-opt --emit ptx' to compile without running"
        )
    return target


def execute(
    plan: Plan, target: Target, arrays: Sequence[NDArray[Any]], paths: Sequence[str]
) -> list[NDArray[Any]]:
    """`paths` names the file that each array came from."""
    device = _device(target)
    arguments = [_to_tensor(array).to(device) for array in arrays]
    executable = Executable(plan, device)
    try:
        executable.check(arguments)
    except (TypeError, ValueError) as error:
        blamed = re.search(r"argument (\d+)", str(error))
        raise CompileError(str(error), paths[int(blamed.group(1))] if blamed else "") from None
    try:
        return [_to_array(result) for result in executable(arguments)]
    except (IndexError, ZeroDivisionError, torch.OutOfMemoryError) as error:
        raise CompileError(str(error)) from None


def _device(target: Target) -> torch.device:
    return (
        torch.device("cuda", 0) if target.is_gpu and not target.simulated else torch.device("cpu")
    )


def _to_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_array(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
