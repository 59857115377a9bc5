"""From a module at any level to a plan, in this process. Nothing here or below imports torch.

The command-line tools call this directly. A user's process goes through `driver`, whose workers do.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch_mlir import ir
from torch_mlir.dialects.llvm import translate_module_to_llvmir

from torch_mlc import pipeline
from torch_mlc.ir.context import mlir_context, print_module
from torch_mlc.ir.locations import error_at, error_from_mlir
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import Instrument
from torch_mlc.ir.rewriting import nested_operations
from torch_mlc.passes.fusion.naming import names_need_locations
from torch_mlc.plan import Kernel, Plan
from torch_mlc.plan_reader import read_kernel, read_plan
from torch_mlc.targets import host, nvptx
from torch_mlc.targets.description import Target

_MODULE_HEADER = "; ModuleID = "
_TEXT_LEVELS = ("llvm", "ptx")

_Result = TypeVar("_Result")

Announce = Callable[[str], object]
"""Is told the name of each step that is no pass, as it starts."""


def compile_plan(source: bytes | str, target: Target) -> Plan:
    with mlir_context():
        return build_plan(parse(source), target)


def ir_at(source: bytes | str, target: Target, level: str) -> str:
    with mlir_context():
        module = parse(source)
        pipeline.lower(module, target, level)
        return print_level(module, target, level)


def parse(source: bytes | str) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        raise error_from_mlir(error) from None


def last_level(target: Target) -> str:
    """The level of MLIR that the target's binaries are made from."""
    return "gpu" if target.simulated else list(pipeline.stages(target))[-1]


def build_plan(module: ir.Module, target: Target, instrument: Instrument | None = None) -> Plan:
    kernels = build_kernels(module, target, instrument)
    return read_plan(module, target.name, {kernel.name: kernel for kernel in kernels})


def build_kernels(
    module: ir.Module,
    target: Target,
    instrument: Instrument | None = None,
    announce: Announce = lambda name: None,
) -> list[Kernel]:
    pipeline.lower(module, target, last_level(target), instrument=instrument)
    codes = code_modules(module)
    if target.simulated:
        binaries = [code.get_asm(use_local_scope=True).encode() for code in codes]
    else:
        announce("the translation to LLVM IR")
        binaries = _machine_code([_llvm_ir(code) for code in codes], target, announce)
    return [read_kernel(code, binary) for code, binary in zip(codes, binaries, strict=True)]


def print_level(module: ir.Module, target: Target, level: str) -> str:
    """The text of a module that has been lowered as far as `level` needs."""
    if level in _TEXT_LEVELS:
        return emit_text(module, target, level)
    return print_module(module, locations=names_need_locations(module))


def emit_text(module: ir.Module, target: Target, level: str) -> str:
    """The `llvm` or `ptx` level of a module that is at the last level of MLIR."""
    text = "".join(map(_llvm_ir, code_modules(module)))
    return text if level == "llvm" else llvm_to_ptx(text, target)


def llvm_to_ptx(text: str, target: Target) -> str:
    modules = [_MODULE_HEADER + part for part in text.split(_MODULE_HEADER)[1:]]
    return "".join(_in_parallel(lambda one: nvptx.to_ptx(one, target), modules))


def _llvm_ir(code: ir.Operation) -> str:
    _check_lowered(code)
    try:
        return str(translate_module_to_llvmir(code))
    except (ir.MLIRError, ValueError, RuntimeError) as error:
        raise error_at(code, f"the kernel holds an op that has no lowering: {error}") from None


def _check_lowered(code: ir.Operation) -> None:
    """The translation to LLVM IR segfaults on an op of any other dialect."""
    left = [op for op in nested_operations(code) if not op.name.startswith(("llvm.", "nvvm."))]
    if left:
        # Casts only surround the op that is to blame.
        op = min(left, key=lambda op: op.name == "builtin.unrealized_conversion_cast")
        types = ", ".join(dict.fromkeys(str(value.type) for value in (*op.operands, *op.results)))
        raise error_at(op, f"the op '{op.name}' on ({types}) has no lowering to LLVM")


def _machine_code(texts: Sequence[str], target: Target, announce: Announce) -> list[bytes]:
    announce("LLVM")
    if not target.is_gpu:
        return _in_parallel(lambda text: host.to_object(text, target), texts)
    programs = _in_parallel(lambda text: nvptx.to_ptx(text, target), texts)
    announce("ptxas")
    return _in_parallel(lambda ptx: nvptx.assemble(ptx, target), programs)


def _in_parallel(work: Callable[[str], _Result], texts: Sequence[str]) -> list[_Result]:
    if len(texts) == 1:
        return [work(texts[0])]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(work, texts))
