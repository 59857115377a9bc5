"""What a worker does for each kind of job."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch_mlir import ir

from torch_mlc import compiler, pipeline
from torch_mlc.compiler import Announce
from torch_mlc.driver import jobs
from torch_mlc.driver.alternatives import with_alternatives
from torch_mlc.driver.candidates import list_candidates, remove_checks, set_schedules
from torch_mlc.driver.inspection import inspect_graph, inspect_kernel
from torch_mlc.driver.splitting import split_module
from torch_mlc.errors import CompileError
from torch_mlc.ir.context import mlir_context, print_module
from torch_mlc.ir.passes import Instrument, run_passes
from torch_mlc.ir.symbols import listed_symbols
from torch_mlc.ir.target import describe
from torch_mlc.passes.library.choices import choices_in
from torch_mlc.passes.library.heuristics import UNPROVEN
from torch_mlc.passes.scheduling.choose_schedule import ChooseSchedule
from torch_mlc.plan import Plan
from torch_mlc.plan_reader import read_plan
from torch_mlc.targets.description import Target
from torch_mlc.targets.libdevice import read_libdevice


def carry_out(job: jobs.Job, announce: Announce) -> Any:
    announce("the parser")
    instrument = _announcing(announce)
    with mlir_context():
        module = compiler.parse(job.source)
        announce(jobs.NO_STAGE)
        match job:
            case jobs.SplitGraph():
                # Each kernel's own job chooses its schedule, and those run in parallel.
                later = (ChooseSchedule,)
                pipeline.lower(module, job.target, "fused", instrument=instrument, without=later)
                announce("the split into kernels")
                return split_module(module, job.target.has_line_info)
            case jobs.ListProblems():
                pipeline.lower(module, job.target, "linalg", instrument=instrument)
                describe(module, job.target)
                run_passes(module, pipeline.GRAPH, instrument=instrument)
                announce("the listing of problems")
                return _open_problems(module, job.target)
            case jobs.WarmUp():
                return read_libdevice()
            case jobs.BuildKernel():
                settings = job.target, instrument, announce
                return tuple(
                    with_alternatives(
                        module, job.target, lambda each: compiler.build_kernels(each, *settings)
                    )
                )
            case jobs.ListCandidates():
                run_passes(module, [ChooseSchedule()], instrument=instrument)
                announce("the listing of schedules")
                return list_candidates(module, job.target)
            case jobs.BuildTrial():
                pipeline.lower(module, job.target, "tiled", instrument=instrument)
                is_final = not remove_checks(module) and not listed_symbols(module)
                (kernel,) = compiler.build_kernels(module, job.target, instrument, announce)
                return jobs.Trial(kernel, is_final)
            case jobs.LinkPlan():
                return _link(module, job, announce)
            case jobs.PrintLevel():
                return _print_level(module, job, job.level, announce)
            case jobs.DumpLevels():
                return _dump_levels(module, job, announce)
            case jobs.InspectGraph():
                return inspect_graph(module, job)
            case jobs.InspectKernel():
                return inspect_kernel(module, job)
            case jobs.PrintSource():
                announce("the printer")
                return print_module(module, locations=True)
    raise TypeError(f"{type(job).__name__} is no job that a worker knows")


def _announcing(announce: Announce) -> Instrument:
    return lambda step, module: nullcontext(announce(f"pass '{step.label}'"))


def _open_problems(module: ir.Module, target: Target) -> tuple[jobs.OpenProblem, ...]:
    work: Counter[jobs.OpenProblem] = Counter()
    for _, problem, reason, is_open in choices_in(module, target):
        if is_open:
            is_approximate = problem.tf32 or problem.is_16_bit
            found = jobs.OpenProblem(str(problem), not reason, is_approximate, reason == UNPROVEN)
            work[found] += problem.macs
    return tuple(problem for problem, _ in work.most_common())


def _link(module: ir.Module, job: jobs.LinkPlan, announce: Announce) -> Plan:
    # `pipeline.lower` would take a module with no kernels for one that is still to be fused.
    stages = pipeline.stages(job.target)
    names = list(stages)
    for name in names[names.index("fused") + 1 : names.index(compiler.last_level(job.target)) + 1]:
        run_passes(module, stages[name], instrument=_announcing(announce))
    announce("the reading of the plan")
    return read_plan(module, job.target.name, {kernel.name: kernel for kernel in job.kernels})


def _print_level(
    module: ir.Module, job: jobs.PrintLevel | jobs.DumpLevels, level: str, announce: Announce
) -> str:
    target, order, instrument = job.target, pipeline.levels(job.target), _announcing(announce)
    is_due = level in order[order.index("fused") :]
    if job.schedules and is_due and pipeline.level_of(module) in ("torch", "linalg"):
        pipeline.lower(module, target, "fused", instrument=instrument)
        set_schedules(module, job.schedules)
    pipeline.lower(module, target, level, instrument=instrument)
    announce(f"the printing of the '{level}' level")
    return compiler.print_level(module, target, level)


def _dump_levels(module: ir.Module, job: jobs.DumpLevels, announce: Announce) -> None:
    folder = Path(job.folder)
    for number, level in enumerate(pipeline.levels(job.target)):
        text = _print_level(module, job, level, announce)
        suffix = {"llvm": "ll", "ptx": "ptx"}.get(level, "mlir")
        announce(jobs.NO_STAGE)
        try:
            (folder / f"{number}-{level}.{suffix}").write_text(text, encoding="utf-8")
        except OSError as error:
            raise CompileError(f"cannot write to {folder}: {error.strerror}") from None
