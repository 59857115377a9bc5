"""Gathers what a compiled model needs in order to run by itself, and writes it to a file."""

import hashlib
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_mlc.errors import CompileError
from torch_mlc.frontend.arguments import Arguments
from torch_mlc.frontend.export import Exported
from torch_mlc.frontend.size_formulas import computed
from torch_mlc.frontend.specialization import Variant
from torch_mlc.plan import LibraryCall
from torch_mlc.saved import container
from torch_mlc.saved.machines import flags_needed
from torch_mlc.saved.plan_format import write_plan, write_size
from torch_mlc.saved.trees import Numbered, write_tree
from torch_mlc.targets.description import PORTABLE_GPU, Target

_CPU = "Linux on x86_64"


@dataclass(frozen=True)
class Saveable:
    """`weights` follow the inputs among the trace's arguments, and `names` has some by their id.
    `values` are the examples' arguments that are no tensors."""

    exported: Exported
    arguments: Arguments
    values: Sequence[Any]
    weights: Sequence[Tensor]
    names: Mapping[int, str]


def save(model: Saveable, path: Path) -> None:
    program, count = model.exported.program, len(model.arguments.input_names)
    variant = program.forward.first_variant()
    first, constants = variant.specializations[0], len(model.exported.constants)
    if first.target.simulated:
        raise CompileError("a model for the simulator cannot be saved")
    if not program.keeps_arguments or len(first.plan.results) != model.exported.result_count:
        raise CompileError("a model whose tensors overlap, or are of a subclass, cannot be saved")
    variants = [variant, *([program.forward.first_variant(PORTABLE_GPU)] * first.target.is_gpu)]
    writer, results = _Writer(model), [*map(Numbered, range(len(first.plan.results)))]
    examples = model.arguments.by_name([*map(Numbered, range(count))], model.values)
    description = {
        "parameters": [[p.name, p.kind.name] for p in model.arguments.parameters],
        "arguments": write_tree(examples, "an argument", is_argument=True),
        "mutated": [n - constants for n in program.mutated if 0 <= n - constants < count],
        "results": write_tree(model.exported.rebuild(results), "the result", is_argument=False),
        "builds": [*map(writer.build, variants)],
    }
    container.write(path, description, writer.tensors)


def _check_call(call: LibraryCall, is_cross: bool) -> None:
    """If it `is_cross`, the model was traced on the CPU and will run on a GPU."""
    source = call.sources[0] if call.sources else ""
    if call.function.startswith(("python.", "operator.call", "mlc.")):
        raise CompileError(f"{call.function} needs Python code, so cannot be saved", source)
    # A build of torch without CUDA cannot say which ops a GPU has, so the name must tell.
    if is_cross and re.search(r"^aten\.\w*(mkldnn|nnpack|_for_cpu)", call.function):
        raise CompileError(
            f"tracing on CPU tensors chose {call.function}, which no GPU has: compile with the "
            "examples on a GPU, or with torch.backends.mkldnn.enabled = False",
            source,
        )


class _Writer:
    def __init__(self, model: Saveable) -> None:
        self._model, self._keys = model, dict[int, str]()
        self.tensors: dict[str, Tensor] = {}

    def build(self, variant: Variant) -> dict[str, Any]:
        model, first = self._model, variant.specializations[0]
        inputs = [*map(Numbered, range(len(model.arguments.input_names)))]
        given = [*model.exported.constants, *inputs, *model.weights, *first.extras]
        for call in (step for step in first.plan.steps if isinstance(step, LibraryCall)):
            _check_call(call, is_cross=first.target.is_gpu and first.device.type == "cpu")
        for number in range(first.plan.size_count):
            first.plan.size_source(number)
        specs = first.plan.arguments[len(model.exported.constants) :]
        for name, spec in zip(model.arguments.input_names, specs, strict=False):
            if spec is None:
                raise CompileError(f"kernels cannot read {name!r}, so the model cannot be saved")
        classes = zip(variant.classes.amounts, variant.specializations, strict=True)
        return {
            **self._machine(first.target),
            "arguments": [self._argument(item, first.device) for item in given],
            "guards": self._guards(variant),
            "work": write_size(variant.classes.work),
            "classes": [{"amount": n, "plan": write_plan(s.plan, self._keep)} for n, s in classes],
        }

    def _machine(self, target: Target) -> dict[str, Any]:
        if target.is_gpu:
            return {"target": target.name, "code": "ptx" if target.stops_at_ptx else "cubin"}
        # These load LLVM, which a GPU's user does without.
        from torch_mlc.runtime.host_code import builtin_source
        from torch_mlc.targets.host import to_object

        if (here := f"{platform.system()} on {platform.machine()}") != _CPU:
            raise CompileError(f"a model for the CPU can be saved for {_CPU}, and this is {here}")
        builtins = self._keep(to_object(builtin_source(), target))
        return {
            "target": "cpu",
            "code": "elf",
            "machine": here,
            "flags": flags_needed(target.chip),
            "builtins": builtins,
        }

    def _argument(self, item: Any, device: torch.device) -> Any:
        if isinstance(item, Numbered):
            return {"input": item.number}
        if not isinstance(item, Tensor):
            if not isinstance(item, bool | int | float | str | None):
                raise CompileError("a number that the host works out at each call cannot be saved")
            return write_tree(item, "a constant", is_argument=False)
        if item.layout != torch.strided or item.is_quantized:
            raise CompileError(f"a weight that is {item.layout} or quantized cannot be saved")
        if id(item) not in self._keys:
            name = self._model.names.get(id(item), "")
            self._keys[id(item)] = (
                name if name and name not in self.tensors else f"#{len(self._keys)}"
            )
            self.tensors[self._keys[id(item)]] = item.resolve_conj().resolve_neg()
        return {"weight": self._keys[id(item)], "on_host": item.device != device}

    def _guards(self, variant: Variant) -> list[Any]:
        """Tracing's own, in terms of the plan's sizes, and those of the decompositions."""
        assumed = variant.assumptions
        for guard in self._model.exported.guards.expressions():
            is_of_sizes = not guard.free_symbols.isdisjoint(assumed.sizes)
            if is_of_sizes and computed(guard, assumed.sizes) is None:
                raise CompileError(f"the model relies on {guard}, which a file cannot check")
        return [[write_size(expr), test.__name__] for expr, test in assumed.guards.found]

    def _keep(self, binary: bytes) -> str:
        name = f"#code.{hashlib.sha256(binary).hexdigest()[:16]}"
        data = torch.frombuffer(bytearray(binary or b"\0"), dtype=torch.uint8)
        self.tensors[name] = data[: len(binary)]
        return name
