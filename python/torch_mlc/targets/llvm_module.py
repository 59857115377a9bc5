"""Reads the LLVM 24 text that MLIR prints into llvmlite's LLVM 22, and optimises it."""

import contextlib
import functools
import re
from collections.abc import Iterator

import llvmlite.binding as llvm

from torch_mlc.errors import CompileError
from torch_mlc.targets.description import Target
from torch_mlc.targets.float_literals import rewrite_float_literals

_INTRINSIC = re.compile(r"^(declare [^@\n]*@llvm\..*\)) #\d+$", re.MULTILINE)
_ATTRIBUTE_GROUP = re.compile(r"^attributes (#\d+) = .*$", re.MULTILINE)
_ATTRIBUTE_USE = re.compile(r"#(?<!^attributes #)\d+", re.MULTILINE)


def create_machine(triple: str, target: Target) -> llvm.TargetMachine:
    """A code generator for `target`. It caches state, so each compilation takes its own."""
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.chip, features=target.features, opt=3, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def parse(llvm_ir: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    """Parse and verify LLVM 24 text, in a context of its own that is freed on leaving."""
    text = _drop_intrinsic_attributes(rewrite_float_literals(llvm_ir))
    # The parser derives default alignments from the layout, so that must be in the text.
    text = re.sub(r"^target (datalayout|triple) = .*$", "", text, flags=re.MULTILINE)
    header = f'target datalayout = "{machine.target_data}" target triple = "{machine.triple}" '
    with llvm.create_context() as context, contextlib.ExitStack() as stack:
        try:
            module = stack.enter_context(llvm.parse_assembly(header + text, context))
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"LLVM rejects the generated code: {str(error).strip()}") from None
        _check_intrinsics(module)
        yield module


def optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, *, vectorize: bool) -> None:
    """Run O3. Loops stay rolled, because the schedule has already chosen how far to unroll."""
    with llvm.create_pipeline_tuning_options(speed_level=3) as tuning:
        tuning.loop_unrolling = False
        tuning.loop_interleaving = tuning.loop_vectorization = tuning.slp_vectorization = vectorize
        with (
            llvm.create_pass_builder(machine, tuning) as builder,
            builder.getModulePassManager() as passes,
        ):
            passes.run(module, builder)


@functools.cache
def _initialize() -> None:
    # In LLVM 22 this pass aborts on some vectors of one element. Our kernels gain nothing by it.
    llvm.set_option("torch-mlc", "-disable-vector-combine")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _drop_intrinsic_attributes(llvm_ir: str) -> str:
    """Each release adds attributes to intrinsics. The parser puts back the ones that it knows."""
    text = _INTRINSIC.sub(r"\1", llvm_ir)
    used = set(_ATTRIBUTE_USE.findall(text))
    return _ATTRIBUTE_GROUP.sub(lambda group: group[0] if group[1] in used else "", text)


def _check_intrinsics(module: llvm.ModuleRef) -> None:
    """An intrinsic that got no attributes back is unknown, and would abort code generation."""
    for function in module.functions:
        if function.name.startswith("llvm.") and "Function Attrs" not in str(function):
            version = llvm.llvm_version_info[0]
            raise CompileError(f"LLVM {version} does not have the intrinsic {function.name}")
