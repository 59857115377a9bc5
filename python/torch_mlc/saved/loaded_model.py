"""What `torch_mlc.load` returns."""

import copy
import inspect
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_mlc.errors import CompileError, LoadError
from torch_mlc.indexing import Expr, as_expr
from torch_mlc.plan import LibraryCall, Plan
from torch_mlc.runtime import launchers
from torch_mlc.runtime.cpu.elf import ObjectCode
from torch_mlc.runtime.executable import Executable
from torch_mlc.runtime.library import bind_library_call
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.saved import container
from torch_mlc.saved.machines import choose_build
from torch_mlc.saved.plan_format import read_plan, read_size
from torch_mlc.saved.trees import builder_of, tensors_in
from torch_mlc.torch_private.modes import without_autocast

_Inputs = Sequence[tuple[str, Tensor]]


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> "LoadedModel":
    """Reads what `save` wrote, onto `device`: by default the CPU or the current GPU, whichever the
    model was compiled for. Raises `LoadError` for a file that cannot run here.

    The file holds machine code, which is run as it is. Load only files that you trust.
    """
    description, tensors = container.read(path := Path(path))
    wanted = None if device is None else torch.device(device)
    build, chosen = choose_build(description["builds"], wanted, path)
    try:
        return LoadedModel(description, build, tensors, chosen)
    except CompileError as error:
        raise LoadError(f"{path} cannot run here: {error.message}") from None


class LoadedModel:
    """Called like the model that was saved, for inference."""

    def __init__(
        self, description: Any, build: Any, tensors: Mapping[str, Tensor], device: torch.device
    ) -> None:
        @cache
        def binary(name: str) -> bytes:
            return tensors[name].numpy().tobytes()

        self._plans = [read_plan(each["plan"], binary) for each in build["classes"]]
        self._amounts = [each["amount"] for each in build["classes"]]
        self._work, self._device = read_size(build["work"]), device
        self._guards = [(read_size(e), getattr(operator, test)) for e, test in build["guards"]]
        self._signature = inspect.Signature([*map(_parameter, description["parameters"])])
        self._tree, self._mutated = description["arguments"], description["mutated"]
        self._exact_strides = description.get("exact_strides", ())
        self._rebuild = builder_of(description["results"])
        _check_functions(self._plans[0], device)
        specs, sources = self._plans[0].arguments, [*enumerate(build["arguments"])]
        self._input_slots = [slot for slot, source in sources if "input" in source]
        self._values = [_value(source, specs[slot], tensors, device) for slot, source in sources]
        self._sharing = [n for n, slot in enumerate(self._input_slots) if _may_share(specs[slot])]
        load: launchers.Loader = launchers.load_on_gpu
        if device.type == "cpu":
            builtins = ObjectCode(binary(build["builtins"]))
            load = partial(launchers.load_on_cpu, builtins=lambda: builtins)
        executables = [Executable(plan, device, load) for plan in self._plans]
        choose = partial(_choose, executables, self._amounts, self._work, self._guards)
        self._for_shapes = lru_cache(maxsize=1024)(partial(choose, self._input_slots, device))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [*tensors_in(self._tree, self._signature.bind(*args, **kwargs).arguments, "")]
        executable = self._for_shapes(*[(n, t.shape, t.dtype, t.device) for n, t in inputs])
        self._check(inputs)
        for numbers, check in (
            (self._sharing, _check_sharing),
            (self._exact_strides, _check_strides),
        ):
            for number in numbers:
                check(_layout_of(executable, self._input_slots[number]), *inputs[number])
        if self._mutated:  # Or else autograd would not notice that a saved tensor has changed.
            torch.autograd.graph.increment_version([inputs[n][1] for n in self._mutated])
        values = self._values.copy()
        for slot, (_, tensor) in zip(self._input_slots, inputs, strict=True):
            values[slot] = tensor
        with torch.no_grad(), without_autocast():
            shortcut = executable.shortcut()
            results = shortcut(values) if shortcut else None
            return self._rebuild(executable(values) if results is None else results)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoadedModel":
        """It has weights and state of its own, and shares the code."""
        memo[id(self)] = other = copy.copy(self)
        other._values = copy.deepcopy(self._values, memo)
        return other

    def _check(self, inputs: _Inputs) -> None:
        for name, tensor in inputs:
            if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
                raise TypeError(f"argument {name}: expected a plain, strided tensor")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(f"argument {name} requires gradients: a saved model has none")
        for name, written in (inputs[number] for number in self._mutated):
            for other, tensor in inputs:
                if other != name and _may_overlap(written, tensor):
                    raise ValueError(f"argument {name} is written to, and overlaps {other}")


def _choose(
    executables: Sequence[Executable],
    amounts: Sequence[int],
    work: Any,
    guards: Sequence[tuple[Any, Callable[[int, int], bool]]],
    slots: Sequence[int],
    device: torch.device,
    *inputs: tuple[str, torch.Size, torch.dtype, torch.device],
) -> Executable:
    """The plan for inputs of these kinds, if the model can take them."""
    plan, given = executables[0].plan, dict(zip(slots, inputs, strict=True))
    sizes = []
    for symbol, slot, axis, scale in map(plan.size_source, range(plan.size_count)):
        name, shape, *_ = given[slot]
        size = shape[axis] if axis < len(shape) else 0
        if size % scale or not symbol.low <= size // scale <= symbol.high:
            wanted = f"from {symbol.low * scale} to {symbol.high * scale}"
            wanted += f", and a multiple of {scale}" * (scale > 1)
            raise ValueError(f"argument {name}: size {axis} of {tuple(shape)} must be {wanted}")
        sizes.append(size // scale)
    for slot, (name, shape, dtype, place) in given.items():
        spec = plan.arguments[slot]
        assert spec is not None
        layout = TensorLayout.of(spec, sizes)
        if (shape, dtype, place) != (layout.shape, layout.dtype, device):
            raise ValueError(
                f"argument {name}: expected a {layout.dtype} tensor of shape {layout.shape} on "
                f"{device}, but got a {dtype} tensor of shape {tuple(shape)} on {place}"
            )
    if not all(test(expr.evaluate(sizes), 0) for expr, test in guards):
        shapes = ", ".join(f"{name} of {tuple(shape)}" for name, shape, *_ in inputs)
        raise ValueError(f"the model does something else for {shapes} than for what was saved")
    amount = max(work.evaluate(sizes), 1)
    gaps = [abs(math.log(amount / each)) for each in amounts]
    return executables[gaps.index(min(gaps))].at(tuple(sizes))


def _may_share(spec: Any) -> bool:
    """Whether two elements may lie at one address, as in a file saved with an expanded example."""
    extent = as_expr(1)
    for size, stride in sorted(zip(spec.shape, spec.strides, strict=True), key=_stride_hint):
        if size.high > 1 and not (stride - extent).is_nonnegative():
            return True
        extent += (size - 1) * stride
    return False


def _stride_hint(axis: tuple[Expr, Expr]) -> int:
    return axis[1].hint


def _layout_of(executable: Executable, slot: int) -> TensorLayout:
    spec = executable.plan.arguments[slot]
    assert spec is not None
    return TensorLayout.of(spec, executable.sizes(()))


def _check_strides(layout: TensorLayout, name: str, tensor: Tensor) -> None:
    if not replace(layout, alignment=1).describes(tensor):
        raise ValueError(
            f"argument {name}: what the model does depends on its strides, and it was saved for "
            f"{layout.strides}, not {tensor.stride()}"
        )


def _check_sharing(layout: TensorLayout, name: str, tensor: Tensor) -> None:
    kept = layout.conform(tensor.detach(), name)
    if not torch.isclose(kept, tensor, rtol=0, atol=0, equal_nan=True).all():
        raise ValueError(
            f"argument {name}: the model was saved for an example whose elements shared memory, "
            f"with strides {kept.stride()}, and these values do not repeat so: save it again"
        )


def _parameter(entry: Sequence[Any]) -> inspect.Parameter:
    """Any may be left out here, since the arguments are then compared with the examples."""
    name, kind = entry
    default = inspect.Parameter.empty if kind.startswith("VAR_") else None
    return inspect.Parameter(name, getattr(inspect.Parameter, kind), default=default)


def _value(source: Any, spec: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    if "weight" not in source:
        return None if "input" in source else builder_of(source)(())
    weight = tensors[source["weight"]]
    if spec is not None:
        weight = TensorLayout.of(spec, ()).conform(weight.to(device), source["weight"])
    elif not source["on_host"]:
        weight = weight.to(device)
    # CUDA graphs take a parameter to stay where it is.
    return torch.nn.Parameter(weight, requires_grad=False)


def _check_functions(plan: Plan, device: torch.device) -> None:
    for call in (step for step in plan.steps if isinstance(step, LibraryCall)):
        bind_library_call(call, device)


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    spans = [
        (t.data_ptr(), t.data_ptr() + TensorLayout(t.dtype, t.shape, t.stride(), 1).bytes)
        for t in (first, second)
    ]
    return max(spans[0][0], spans[1][0]) < min(spans[0][1], spans[1][1])
