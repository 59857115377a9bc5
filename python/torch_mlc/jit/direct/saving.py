"""Gathers what a compiled model needs in order to run by itself, and writes it to a file."""

import hashlib
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_mlc.errors import CompileError
from torch_mlc.frontend.fx.size_formulas import computed
from torch_mlc.jit.direct.arguments import Arguments
from torch_mlc.jit.direct.capture import Call, Capture
from torch_mlc.jit.direct.reachable import reachable
from torch_mlc.jit.specialization import Variant
from torch_mlc.plan import LibraryCall
from torch_mlc.saved import container
from torch_mlc.saved.machines import flags_needed
from torch_mlc.saved.plan_format import write_plan, write_size
from torch_mlc.saved.trees import Numbered, write_tree
from torch_mlc.targets.description import PORTABLE_GPU, Target, find_target
from torch_mlc.targets.nvptx import ptxas_for

_CPU = "Linux on x86_64"
_HOST_NUMBER = "a number that the host works out at each call cannot be saved"


@dataclass(frozen=True)
class Saveable:
    """`given` are the graph's arguments. `result` is the model's, with a `Numbered` for each of the
    graph's results, and after those for each of the arguments that are `passed_through`."""

    capture: Capture
    call: Call
    arguments: Arguments
    given: Sequence[Any]
    result: Any
    passed_through: Sequence[int]
    returned_state: Sequence[Tensor]
    """The tensors that the model returns, and that the graph neither takes nor gives."""

    @staticmethod
    def of(capture: Capture, call: Call, arguments: Arguments) -> "Saveable":
        if arguments.repeats_a_tensor:
            raise CompileError("a model that was given one tensor twice cannot be saved")
        if arguments.has_changing_numbers:
            raise CompileError("a model with an int in dynamic_shapes cannot be saved")
        if capture.effects:
            raise CompileError(
                f"the model {capture.effects[0]}, which a file cannot do without Python: keep "
                "state in tensors that are updated in place"
            )
        given, count = capture.graph_arguments(call), capture.result_count
        slots, passed, missing = {id(x): n for n, x in enumerate(given)}, list[int](), []

        def numbered(tensor: Tensor) -> Numbered:
            if id(tensor) in slots:
                passed.append(slots[id(tensor)])
            else:
                missing.append(tensor)
            return Numbered(count + len(passed) - 1)

        try:
            result = capture.with_graph(lambda *_: [*map(Numbered, range(count))])(*call)
        except (AttributeError, TypeError) as error:
            message = "a result that Python derives from a tensor, such as an array,"
            raise CompileError(f"{message} cannot be saved") from error
        tree = write_tree(result, "the result", is_argument=False, number=numbered)
        return Saveable(capture, call, arguments, given, tree, passed, missing)


def save(model: Saveable, path: Path) -> None:
    program, names = model.capture.program, model.arguments.input_names
    first = program.forward.specialize(model.given if program.keeps_arguments else [])
    if first.target.simulated:
        raise CompileError("a model for the simulator cannot be saved")
    if not program.keeps_arguments or len(first.plan.results) != model.capture.result_count:
        raise CompileError("a model whose tensors overlap, or are of a subclass, cannot be saved")
    # A model that is held to an older GPU's instructions is saved for that GPU.
    is_held = first.target.is_gpu and first.target.runs_on.removesuffix("a") != first.target.name
    variants = [program.forward.first_variant(find_target(first.target.name) if is_held else None)]
    variants += [program.forward.first_variant(PORTABLE_GPU)] if first.target.is_gpu else []
    writer = _Writer(model)
    examples = model.arguments.by_name(*model.call[2:], map(Numbered, range(len(names))))
    description = {
        "parameters": [[p.name, p.kind.name] for p in model.arguments.parameters],
        "arguments": _with_key_order(write_tree(examples, "an argument", is_argument=True), model),
        "mutated": writer.input_numbers(program.mutated),
        "exact_strides": writer.input_numbers(model.capture.by_strides),
        "results": model.result,
        "builds": [*map(writer.build, variants)],
    }
    container.write(path, description, writer.tensors)


def _with_key_order(tree: Any, model: Saveable) -> Any:
    """Marks the dicts among the arguments as ordered, if the model may go through any in order.
    Dynamo cannot tell that of `**kwargs`, which it copies."""
    is_iterated = any(re.match(r"L\['(kw)?args'\].", name) for name in model.capture.ordered)
    keywords = [p.name for p in model.arguments.parameters if p.kind is p.VAR_KEYWORD]

    def mark(node: Any, is_ordered: bool) -> None:
        if is_ordered and "dict" in node:
            node["ordered"] = True
        parts = [part for _, part in node.get("dict", ())] + node.get("tuple", node.get("list", []))
        for part in parts:
            mark(part, is_iterated)

    for name, part in tree["dict"]:
        mark(part, is_iterated or name in keywords)
    return tree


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
        inputs = model.call.tensors[: len(model.arguments.input_names)]
        self.inputs = {id(tensor): number for number, tensor in enumerate(inputs)}
        root = next((x for x in reachable(model.call.model) if isinstance(x, nn.Module)), None)
        named = [*root.named_parameters(), *root.named_buffers()] if root is not None else []
        self._names = {id(tensor): name for name, tensor in named}

    def input_numbers(self, slots: Iterable[int]) -> list[int]:
        given = (id(self._model.given[slot]) for slot in sorted(slots))
        return [self.inputs[key] for key in given if key in self.inputs]

    def build(self, variant: Variant) -> dict[str, Any]:
        model, first = self._model, variant.specializations[0]
        for call in (step for step in first.plan.steps if isinstance(step, LibraryCall)):
            _check_call(call, is_cross=first.target.is_gpu and first.device.type == "cpu")
        for number in range(first.plan.size_count):
            first.plan.size_source(number)
        used = {*first.plan.results, *(slot for step in first.plan.steps for slot in step.operands)}
        for slot, item in enumerate(model.given):
            if id(item) in self.inputs and first.plan.arguments[slot] is None:
                name = model.arguments.input_names[self.inputs[id(item)]]
                raise CompileError(f"kernels cannot read {name!r}, so the model cannot be saved")
            if not isinstance(item, Tensor) and slot in used:
                raise CompileError(_HOST_NUMBER)
        given = [item if isinstance(item, Tensor) else None for item in model.given] + first.extras
        plans = [each.plan for each in variant.specializations]
        plans = [replace(plan, results=(*plan.results, *model.passed_through)) for plan in plans]
        classes = zip(variant.classes.amounts, plans, strict=True)
        return {
            **self._machine(first.target),
            "arguments": [self._argument(item, first.device) for item in given],
            "guards": self._guards(variant),
            "work": write_size(variant.classes.work),
            "classes": [{"amount": n, "plan": write_plan(p, self._keep)} for n, p in classes],
        }

    def _machine(self, target: Target) -> dict[str, Any]:
        if target.is_gpu:
            ptxas = ptxas_for(target)
            code = {"code": "cubin", "cuda": ptxas.release[0]} if ptxas else {"code": "ptx"}
            return {"target": target.name, **code}
        from torch_mlc.targets.host import builtins_object  # It loads LLVM.

        if (here := f"{platform.system()} on {platform.machine()}") != _CPU:
            raise CompileError(f"a model for the CPU can be saved for {_CPU}, and this is {here}")
        builtins = self._keep(builtins_object(target))
        return {
            "target": "cpu",
            "code": "elf",
            "machine": here,
            "flags": flags_needed(target.chip),
            "builtins": builtins,
        }

    def _argument(self, item: Any, device: torch.device) -> Any:
        if id(item) in self.inputs:
            return {"input": self.inputs[id(item)]}
        if not isinstance(item, Tensor):
            if not isinstance(item, bool | int | float | str | None):
                raise CompileError(_HOST_NUMBER)
            return write_tree(item, "a constant", is_argument=False)
        if item.layout != torch.strided or item.is_quantized:
            raise CompileError(f"a weight that is {item.layout} or quantized cannot be saved")
        if id(item) not in self._keys:
            name = self._names.get(id(item), "")
            self._keys[id(item)] = (
                name if name and name not in self.tensors else f"#{len(self._keys)}"
            )
            self.tensors[self._keys[id(item)]] = item.resolve_conj().resolve_neg()
        return {"weight": self._keys[id(item)], "on_host": item.device != device}

    def _guards(self, variant: Variant) -> list[Any]:
        """Tracing's own, in terms of the plan's sizes, and those of the decompositions."""
        assumed = variant.assumptions
        for guard in (guard.expr for guard in self._model.capture.shape_env.guards):
            is_of_sizes = not guard.free_symbols.isdisjoint(assumed.sizes)
            if is_of_sizes and computed(guard, assumed.sizes) is None:
                raise CompileError(f"the model relies on {guard}, which a file cannot check")
        return [[write_size(expr), test.__name__] for expr, test in assumed.guards.found]

    def _keep(self, binary: bytes) -> str:
        name = f"#code.{hashlib.sha256(binary).hexdigest()[:16]}"
        data = torch.frombuffer(bytearray(binary or b"\0"), dtype=torch.uint8)
        self.tensors[name] = data[: len(binary)]
        return name
