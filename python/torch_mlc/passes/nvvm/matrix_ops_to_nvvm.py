"""A thread's matrix, copy and barrier ops to NVVM's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from torch_mlir import ir

from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.patterns import apply_patterns
from torch_mlc.ir.rewriting import body, operations
from torch_mlc.ir.tensor_maps import list_tensor_map
from torch_mlc.passes.nvvm import barriers, copies, mma
from torch_mlc.targets.description import Target

_Rule = Callable[[ir.Operation], ir.Value | None]


@dataclass(frozen=True)
class MatrixOpsToNvvm(TargetPass):
    """Gives each op its instruction, and the kernel an argument for each tensor map.

    mlc.barrier_wait(%barriers, %i, %parity)   ->   scf.while { nvvm.mbarrier.try_wait }
    mlc.copy_box(%source, ...) {tensor}        ->   nvvm.cp.async.bulk.tensor... %tensor_map
    mlc.warpgroup_mma(%a, %i, %b, %j, %sums)   ->   nvvm.wgmma.mma_async %descriptors
    """

    name = "mlc-matrix-ops-to-nvvm"

    def run_for(self, module: ir.Module, target: Target) -> None:
        for code in code_modules(module):
            for kernel in operations(body(code)):
                if kernel.name == "gpu.func":
                    _lower(kernel, target)


def _lower(kernel: ir.Operation, target: Target) -> None:
    parameter = cache(partial(_add_tensor_map, kernel))

    def tensor_map(op: ir.Operation) -> ir.Value:
        if named(op).source not in list(body(kernel).arguments):
            raise error_at(op, f"the source of '{op.name}' must be an argument of the kernel")
        return parameter(named(op).source, op.attributes["tensor"], "tf32" in op.attributes)

    rules: dict[str, _Rule] = {
        "mlc.barrier_init": barriers.initialize,
        "mlc.barrier_arrive": barriers.arrive,
        "mlc.barrier_arrive_after_copies": barriers.arrive_after_copies,
        # Barriers learnt to suspend a thread when they learnt to count the bytes of boxes.
        "mlc.barrier_wait": partial(barriers.wait, suspends=target.has_tma),
        "mlc.copy_async": copies.copy_async,
        "mlc.copy_box": lambda op: copies.copy_box(op, tensor_map(op)),
        "mlc.prefetch_box": lambda op: copies.prefetch_box(op, tensor_map(op)),
        "mlc.load_matrices": mma.load_matrices,
        "mlc.synchronize_warpgroup": barriers.synchronize_warpgroup,
        "mlc.warp_mma": mma.warp_mma,
        "mlc.warpgroup_mma": mma.warpgroup_mma,
        "mlc.warpgroup_mma_held": mma.warpgroup_mma_held,
        "mlc.warpgroup_wait": mma.warpgroup_wait,
    }

    def lower(op: ir.Operation) -> list[ir.Value]:
        if not _has_instruction(target, op):
            raise error_at(op, f"{target.name} has no instruction for this '{op.name}'")
        result = rules[op.name](op)
        return [] if result is None else [result]

    apply_patterns(kernel, dict.fromkeys(rules, lower))


def _has_instruction(target: Target, op: ir.Operation) -> bool:
    if op.name.startswith("mlc.warpgroup_"):
        return target.has_wgmma
    if op.name == "mlc.barrier_arrive":
        return target.has_tma or (not named(op).rank and not op.attributes["bytes"].value)
    return target.has_tma or op.name not in ("mlc.copy_box", "mlc.prefetch_box")


def _add_tensor_map(
    kernel: ir.Operation, source: ir.Value, tensor: ir.Attribute, rounds: bool
) -> ir.Value:
    list_tensor_map(kernel.parent, ir.BlockArgument(source), tensor, rounds)
    types, pointer = kernel.attributes["function_type"].value.inputs, ir.Type.parse("!llvm.ptr")
    if (earlier := kernel.attributes.get("arg_attrs")) is not None:
        kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([*earlier, ir.DictAttr.get({})])
    signature = ir.FunctionType.get([*types, pointer], [])
    kernel.attributes["function_type"] = ir.TypeAttr.get(signature)
    return body(kernel).add_argument(pointer, kernel.location)
