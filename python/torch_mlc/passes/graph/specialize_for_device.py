"""Settles what the importer left open because a CPU and a GPU differ."""

from dataclasses import dataclass, replace

from torch_mlir import ir

from torch_mlc.ir import buffers
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.module import entry_function, functions
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.patterns import apply_patterns
from torch_mlc.plan import ITEMSIZES, TensorSpec
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class SpecializeForDevice(TargetPass):
    """Picks the target's side of each `mlc.by_device`.

        mlc.by_device(%in_f64, %in_f32)   ->   %in_f32

    The simulator takes the CPU's, since its tensors are there, unless `either` is right. For a GPU,
    which reads only whole elements, each buffer also becomes aligned at least to its element.
    """

    name = "mlc-specialize-for-device"

    def run_for(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)

        def choose(op: ir.Operation) -> list[ir.Value]:
            is_on_gpu = target.is_gpu and ("either" in op.attributes or not target.simulated)
            return [named(op).on_gpu if is_on_gpu else named(op).on_cpu]

        apply_patterns(entry, {"mlc.by_device": choose})
        if target.is_gpu:
            _align_to_elements(module, entry)


def _align_to_elements(module: ir.Module, entry: ir.Operation) -> None:
    signatures = [(entry, buffers.argument_specs, buffers.set_argument_specs)]
    callees = functions(module).values()
    signatures += [(callee, buffers.result_specs, buffers.set_result_specs) for callee in callees]
    has_changed = False
    for function, read, write in signatures:
        specs = read(function)
        if (aligned := [spec and _aligned(spec) for spec in specs]) != specs:
            write(function, aligned)
            has_changed = True
    for alias in find_operations(entry, ["mlc.alias"]) if has_changed else ():
        spec = buffers.read_buffer(alias.attributes["buffer"], alias.result.type)
        alias.attributes["buffer"] = buffers.buffer_attr(_aligned(spec))


def _aligned(spec: TensorSpec) -> TensorSpec:
    item_bytes = ITEMSIZES[spec.dtype]
    return spec if spec.alignment >= item_bytes else replace(spec, alignment=item_bytes)
