"""LLVM IR to an object file for this machine's processor, with no C compiler."""

import llvmlite.binding as llvm

from torch_mlc.errors import CompileError
from torch_mlc.targets import llvm_module
from torch_mlc.targets.description import Target


def to_object(llvm_ir: str, target: Target) -> bytes:
    """Optimise the LLVM IR that MLIR printed, and return position-independent object code."""
    if target.is_gpu:
        raise CompileError(f"host code needs the target 'cpu', but got {target.name!r}")
    with (
        llvm_module.create_machine(llvm.get_process_triple(), target) as machine,
        llvm_module.parse(llvm_ir, machine) as module,
    ):
        llvm_module.optimize(module, machine, vectorize=True)
        return bytes(machine.emit_object(module))
