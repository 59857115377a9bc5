"""The command line of `mlc-opt`, where any flag that is no option names a pass."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlc.cli.diagnostics import ArgumentParser
from torch_mlc.cli.own_passes import describe_passes
from torch_mlc.cli.pipeline_parser import Element, parse_pass_flag, parse_pipeline
from torch_mlc.errors import CompileError
from torch_mlc.pipeline import levels
from torch_mlc.targets.description import find_target

_VALUES = {
    "output": ("FILE", "where to write (default: standard output)"),
    "pass-pipeline": ("TEXT", "passes, such as 'builtin.module(func.func(cse),canonicalize)'"),
    "emit": ("LEVEL", "after any passes, lower to this level"),
    "target": ("NAME", "what --emit lowers for: cpu, sm_80, sm_90, ..."),
}
_SWITCHES = {
    "split-input-file": "process each section between '// -----' lines on its own",
    "verify-diagnostics": "check diagnostics against the 'expected-error' comments",
    "allow-unregistered-dialect": "accept ops of unknown dialects",
    "emit-bytecode": "write bytecode, not text",
    "mlir-print-ir-after-all": "print the module to standard error after each pass",
    "mlir-timing": "print the time that each pass took to standard error",
    "mlir-print-debuginfo": "print locations",
    "mlir-print-op-generic": "print ops in generic form",
    "mlir-print-local-scope": "print attributes and types in place, with no aliases",
}
FLAGS = ("help", *_VALUES, *_SWITCHES)


@dataclass(frozen=True)
class Options:
    input: str
    output: str
    pipeline: tuple[Element, ...]
    emit: str | None
    target: str | None
    split_input_file: bool
    verify_diagnostics: bool
    allow_unregistered_dialect: bool
    emit_bytecode: bool
    mlir_print_ir_after_all: bool
    mlir_timing: bool
    mlir_print_debuginfo: bool
    mlir_print_op_generic: bool
    mlir_print_local_scope: bool


def parse_arguments(arguments: Sequence[str]) -> Options:
    pipeline, others = _separate_passes(arguments)
    values = vars(_parser(with_epilog="--help" in others).parse_args(others))
    del values["pass_pipeline"]
    options = Options(**values, pipeline=tuple(pipeline))
    if options.target is not None:
        known = levels(find_target(options.target))
        if options.emit not in known:
            raise CompileError(
                f"--target {options.target} needs --emit, with one of: {', '.join(known)}"
            )
    if options.emit_bytecode and options.emit in ("llvm", "ptx"):
        raise CompileError(f"--emit-bytecode needs an MLIR level, and '{options.emit}' is none")
    if options.emit_bytecode and options.split_input_file:
        raise CompileError("--emit-bytecode cannot write the several modules of a split file")
    return options


def _separate_passes(arguments: Sequence[str]) -> tuple[list[Element], list[str]]:
    """Takes out the passes, whose order argparse would lose. As in LLVM, one dash does for two."""
    pipeline: list[Element] = []
    others: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        flag = argument.removeprefix("-").removeprefix("-")
        name, has_value, value = flag.partition("=")
        name = {"o": "output", "h": "help"}.get(name, name)
        if argument == "--":
            others += [argument, *remaining]
        elif argument in ("-", flag):
            others.append(argument)
        elif name in _VALUES:
            if not (value := value if has_value else next(remaining, "")):
                raise CompileError(f"{argument.rstrip('=')} needs a value")
            if name == "pass-pipeline":
                pipeline += parse_pipeline(value)
            else:
                others.append(f"--{name}={value}")
        elif name in FLAGS:
            others.append(f"--{name}{has_value}{value}")
        else:
            pipeline.append(parse_pass_flag(flag))
    return pipeline, others


def _parser(*, with_epilog: bool) -> ArgumentParser:
    parser = ArgumentParser(
        prog="mlc-opt",
        usage="mlc-opt [FILE] [--PASS[=OPTIONS] ...] [options]",
        description="Runs passes over an MLIR file, in the order given, and prints the result.",
        epilog=_epilog() if with_epilog else None,  # Describing the CPU loads LLVM.
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "input", metavar="FILE", nargs="?", help="text or bytecode (default: standard input)"
    )
    for name, (metavar, text) in _VALUES.items():
        short = ["-o"] if name == "output" else []
        parser.add_argument(*short, f"--{name}", metavar=metavar, help=text)
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    parser.set_defaults(input="-", output="-")
    return parser


def _epilog() -> str:
    return (
        "levels:\n"
        f"  GPU: {', '.join(levels(find_target('sm_90')))}\n"
        f"  CPU: {', '.join(levels(find_target('cpu')))}\n\n"
        f"{describe_passes()}\n\n"
        "Every pass of MLIR and torch-mlir works too, such as --canonicalize='max-iterations=2'."
    )
