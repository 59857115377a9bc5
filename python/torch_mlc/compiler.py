"""The driver: from a module at any level to a plan. Nothing here or below imports torch."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from torch_mlir import ir
from torch_mlir.dialects.llvm import translate_module_to_llvmir

from torch_mlc import pipeline
from torch_mlc.ir.context import mlir_context, print_module
from torch_mlc.ir.locations import error_at, error_from_mlir
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.module import BLOCKS, THREADS, code_modules, kernel_name
from torch_mlc.ir.passes import Instrument
from torch_mlc.ir.rewriting import nested_operations
from torch_mlc.plan import Kernel, Plan
from torch_mlc.planning import read_plan
from torch_mlc.targets import host, nvptx
from torch_mlc.targets.description import Target

_MODULE_HEADER = "; ModuleID = "
_TEXT_LEVELS = ("llvm", "ptx")

_Result = TypeVar("_Result")


def compile_plan(source: bytes | str, target: Target) -> Plan:
    if folder := os.environ.get("MLC_DUMP_DIR"):
        _dump_levels(source, target, Path(folder))
    with mlir_context():
        return build_plan(_parse(source), target)


def ir_at(source: bytes | str, target: Target, level: str) -> str:
    with mlir_context():
        return _lower_and_print(_parse(source), target, level)


def build_plan(module: ir.Module, target: Target, instrument: Instrument | None = None) -> Plan:
    pipeline.lower(module, target, "gpu" if target.simulated else "llvm", instrument=instrument)
    codes = code_modules(module)
    if target.simulated:
        binaries = [code.get_asm(use_local_scope=True).encode() for code in codes]
    else:
        binaries = _in_parallel(lambda text: _machine_code(text, target), map(_llvm_ir, codes))
    kernels = [_kernel(code, binary) for code, binary in zip(codes, binaries, strict=True)]
    return read_plan(module, target.name, {kernel.name: kernel for kernel in kernels})


def emit_text(module: ir.Module, target: Target, level: str) -> str:
    """The `llvm` or `ptx` level of a module that is at the last level of MLIR."""
    text = "".join(map(_llvm_ir, code_modules(module)))
    return text if level == "llvm" else llvm_to_ptx(text, target)


def llvm_to_ptx(text: str, target: Target) -> str:
    modules = [_MODULE_HEADER + part for part in text.split(_MODULE_HEADER)[1:]]
    return "".join(_in_parallel(lambda one: nvptx.to_ptx(one, target), modules))


def _parse(source: bytes | str) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        raise error_from_mlir(error) from None


def _lower_and_print(module: ir.Module, target: Target, level: str) -> str:
    pipeline.lower(module, target, level)
    return emit_text(module, target, level) if level in _TEXT_LEVELS else print_module(module)


def _dump_levels(source: bytes | str, target: Target, folder: Path) -> None:
    digest = hashlib.sha256(source.encode() if isinstance(source, str) else source).hexdigest()
    folder /= f"graph-{digest[:10]}-{target.name}"
    folder.mkdir(parents=True, exist_ok=True)
    with mlir_context():
        module = _parse(source)
        for number, level in enumerate(pipeline.levels(target)):
            suffix = {"llvm": "ll", "ptx": "ptx"}.get(level, "mlir")
            text = _lower_and_print(module, target, level)
            (folder / f"{number}-{level}.{suffix}").write_text(text, encoding="utf-8")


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


def _machine_code(llvm_ir: str, target: Target) -> bytes:
    if target.is_gpu:
        return nvptx.assemble(nvptx.to_ptx(llvm_ir, target), target)
    return host.to_object(llvm_ir, target)


def _in_parallel(work: Callable[[str], _Result], texts: Iterable[str]) -> list[_Result]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(work, texts))


def _kernel(code: ir.Operation, binary: bytes) -> Kernel:
    if BLOCKS not in code.attributes or THREADS not in code.attributes:
        raise error_at(code, f"a kernel's module needs '{BLOCKS}' and '{THREADS}'")
    (blocks,) = apply_map(code.attributes[BLOCKS].value)
    return Kernel(kernel_name(code), binary, blocks, code.attributes[THREADS].value)
