"""`mlc-run`: compiles an MLIR file and runs it on `.npy` inputs."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray
from torch_mlir import ir

from torch_mlc.cli.arrays import array_bytes, read_array
from torch_mlc.cli.benchmark import example_shapes, made_up_arrays, time_table
from torch_mlc.cli.diagnostics import ArgumentParser, counted
from torch_mlc.cli.isolation import Progress, run_isolated
from torch_mlc.cli.output import write_outputs
from torch_mlc.cli.parsing import check_signatures, parse_module
from torch_mlc.cli.source import Source, read_source
from torch_mlc.errors import CompileError
from torch_mlc.ir.builder import integers_attr
from torch_mlc.ir.context import mlir_context
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.requirements import ASSERTIONS, EXAMPLE_SHAPES, REQUIRES, read_requirements
from torch_mlc.ir.target import target_name

_PROGRAM = "mlc-run"


def main() -> int:
    return run_isolated(_PROGRAM, run)


def run(arguments: Sequence[str], progress: Progress) -> int:
    options = _parse_arguments(arguments)
    source = read_source(options.file)
    if source.is_llvm:
        raise CompileError("the input is LLVM IR, and only MLIR can be run", source.name)
    arrays = [read_array(path) for path in options.input]
    makes_up = options.benchmark and not arrays

    with mlir_context():
        module = parse_module(source, progress)
        check_signatures(module)
        with _blaming(source):
            entry = entry_function(module)
        shapes = example_shapes(entry) if makes_up else [array.shape for array in arrays]
        entry.attributes[EXAMPLE_SHAPES] = ir.ArrayAttr.get([*map(integers_attr, shapes)])
        # These load torch and LLVM, which takes seconds: mistakes above are answered sooner.
        from torch_mlc.cli.execution import execute, measure, usable_target
        from torch_mlc.compiler import build_plan

        target = usable_target(options.target or target_name(module))
        if options.benchmark and target.simulated:
            raise CompileError("the simulator's time says nothing: use --benchmark on a GPU or cpu")
        with _blaming(source), progress.stage("the compiler"):
            plan = build_plan(
                module, target, lambda step, _: progress.stage(f"pass '{step.label}'")
            )
            requirements = read_requirements(entry_function(module), REQUIRES)
            assertions = read_requirements(entry_function(module), ASSERTIONS)

    count = len(plan.results) - len(assertions)
    if makes_up:
        with _blaming(source):
            arrays = made_up_arrays(plan, shapes)
        options.input = [source.name] * len(arrays)
    _check_counts(options, len(plan.arguments), count)
    hint = " (the inputs were made up: give your own with --input)" * makes_up
    with _blaming(source, hint), progress.stage("the compiled program"):
        results = execute(plan, target, arrays, options.input, requirements)
        for assertion, held in zip(assertions, results[count:], strict=True):
            if not held.all():
                raise CompileError(assertion.message, assertion.location)
    if options.output:
        write_outputs(dict(zip(options.output, map(array_bytes, results[:count]), strict=True)))
    elif not options.benchmark:
        write_outputs({"-": "".join(map(_describe, range(count), results)).encode()})
    if options.benchmark:
        with progress.stage("the compiled program"):
            table = time_table(plan, measure(plan, target, arrays))
        write_outputs({"-": "".join(table).encode()})
    return 0


@contextmanager
def _blaming(source: Source, hint: str = "") -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        raise CompileError(error.message + hint, error.location or source.name) from None


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = ArgumentParser(
        prog=_PROGRAM,
        description="Compiles an MLIR file and runs @main, or its only public function.",
    )
    parser.add_argument("file", metavar="FILE", help="text or bytecode; - is standard input")
    parser.add_argument(
        *("-i", "--input"),
        action="append",
        default=[],
        metavar="X.npy",
        help="one for each argument, in order",
    )
    parser.add_argument(
        *("-o", "--output"),
        action="append",
        default=[],
        metavar="Y.npy",
        help="one for each result, in order (default: print the results)",
    )
    parser.add_argument(
        "--target",
        metavar="NAME",
        help="cpu, sim, sm_80, sm_90, ... (default: the file's, else the GPU, else cpu)",
    )
    parser.add_argument(
        "--benchmark",
        action="store_true",
        help="print the time of each kernel; without --input, on made-up inputs",
    )
    options = parser.parse_args(arguments)
    files = [os.path.realpath(path) for path in options.output if path != os.devnull]
    if len(set(files)) < len(files):
        raise CompileError("two --output options name the same file")
    return options


def _check_counts(options: argparse.Namespace, arguments: int, results: int) -> None:
    if len(options.input) != arguments:
        takes = counted(arguments, "argument")
        raise CompileError(f"the function takes {takes}, but got {len(options.input)} --input")
    if options.output and len(options.output) != results:
        gives = counted(results, "result")
        raise CompileError(f"the function has {gives}, but got {len(options.output)} --output")


def _describe(index: int, array: NDArray[Any]) -> str:
    return f"result {index}: {array.dtype}{list(array.shape)}\n{array}\n"


if __name__ == "__main__":
    sys.exit(main())
