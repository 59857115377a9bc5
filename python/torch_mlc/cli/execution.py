"""Runs a plan on NumPy arrays: the part of `mlc-run` that needs torch."""

import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from torch_mlc.errors import CompileError
from torch_mlc.ir.requirements import Requirement
from torch_mlc.measure.profiling import step_seconds
from torch_mlc.plan import Plan, TensorSpec
from torch_mlc.runtime.devices import choose_target
from torch_mlc.runtime.executable import Executable
from torch_mlc.targets.description import Target, find_target

# torch and NumPy exchange these only as bits.
_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def usable_target(name: str | None) -> Target:
    """The target called `name`, by default this machine's best, once it is known to be usable."""
    has_gpu = torch.cuda.is_available()
    if name in ("cpu", "sim") or not (name or has_gpu):
        return find_target(name or "cpu")
    target = choose_target(name, torch.device("cuda" if has_gpu else "cpu"))
    if not has_gpu:
        raise CompileError(
            f"cannot run on '{name}': PyTorch finds no CUDA driver and GPU. "
            "Use --target cpu, or 'mlc-opt --emit ptx' to compile without running"
        )
    return target


def execute(
    plan: Plan,
    target: Target,
    arrays: Sequence[NDArray[Any]],
    paths: Sequence[str],
    requirements: Sequence[Requirement],
) -> list[NDArray[Any]]:
    """`paths` names the file that each array came from."""
    device = _device(target)
    pairs = zip(arrays, plan.arguments, strict=True)
    arguments = [_to_tensor(array, spec).to(device) for array, spec in pairs]
    executable = Executable(plan, device)
    try:
        executable.check(arguments)
    except (TypeError, ValueError) as error:
        blamed = re.search(r"argument (\d+)", str(error))
        raise CompileError(str(error), paths[int(blamed.group(1))] if blamed else "") from None
    _check_sizes(executable.sizes(arguments), requirements)
    try:
        return [_to_array(result) for result in executable(arguments)]
    except (IndexError, RuntimeError) as error:
        # For a division, the runtime gives only eager's cryptic message.
        reason = str(error).replace("ZeroDivisionError", "integer division by zero")
        raise CompileError("the program failed: " + reason.strip().partition("\n")[0]) from None


def measure(plan: Plan, target: Target, arrays: Sequence[NDArray[Any]]) -> list[float]:
    """The seconds of each step, on inputs that `execute` has accepted."""
    device, pairs = _device(target), zip(arrays, plan.arguments, strict=True)
    arguments = [_to_tensor(array, spec).to(device) for array, spec in pairs]

    def copies() -> list[torch.Tensor]:
        return [x.clone() if n in plan.written else x for n, x in enumerate(arguments)]

    return step_seconds(Executable(plan, device), copies)


def _check_sizes(sizes: Sequence[int], requirements: Sequence[Requirement]) -> None:
    for message, location, any_of in requirements:
        if all(expr.evaluate(sizes) < 0 for expr in any_of):
            where = ", ".join(f"s{position} = {size}" for position, size in enumerate(sizes))
            raise CompileError(f"{message}, where {where}", location)


def _device(target: Target) -> torch.device:
    return (
        torch.device("cuda", 0) if target.is_gpu and not target.simulated else torch.device("cpu")
    )


def _to_tensor(array: NDArray[Any], spec: TensorSpec | None) -> torch.Tensor:
    is_codes = spec and spec.dtype.startswith("float8") and array.dtype == np.uint8
    if spec and (is_codes or array.dtype.name == f"u{spec.dtype}"):  # MLIR's integers have no sign.
        array = array.view(spec.dtype)
    if (name := array.dtype.name) in _EXTENDED:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def _to_array(result: Any) -> NDArray[Any]:
    if not isinstance(result, torch.Tensor | int | float):
        raise CompileError(f"a result is a {type(result).__name__}, which no .npy file can hold")
    tensor = torch.as_tensor(result).cpu().contiguous()
    if (name := str(tensor.dtype).removeprefix("torch.")) in _EXTENDED:
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
        return bits.numpy().view(getattr(ml_dtypes, name))
    return tensor.numpy()
