"""Warp specialization and software pipelining of a matmul's main loop."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import DOT_SCHEDULE, tile_programs
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, erase, operations
from torch_mlc.passes.pipelining.checks import check_program
from torch_mlc.passes.pipelining.loop_pipeline import LoopPipeline
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class PipelineDots(TargetPass):
    """Specializes warps: a producer loads `mlc.dot`'s operands, several steps ahead.

        for k {                        role { for k { wait %empty; fill %a; fill %b } }
          %a = load; %b = load    ->   role { for k { wait %full; staged_dot; signal %empty }
          dot %a, %b                          epilogue }
        }
        epilogue

    The operands wait in multi-stage buffers. A block that fills an SM is persistent: it takes
    tile after tile, so that the loads for one overlap the epilogue of the one before. It reads
    the number of blocks at run time, so that a launch can have one for each SM that is there.

    The loop may hold any number of dots, and arithmetic on their sums. A dot that has
    `role = "consumer"`, or that uses another's sum as in attention, takes its left operand from
    registers. With `stage = 1` it is put off by a step, and so overlaps the next step's arithmetic.
    """

    name = "mlc-pipeline-dots"

    def run_for(self, module: ir.Module, target: Target) -> None:
        for program in tile_programs(module, DOT_SCHEDULE):
            _split_into_roles(program, target)


def _split_into_roles(program: ir.Operation, target: Target) -> None:
    dots = find_operations(program, ["mlc.dot"])
    if not dots and not find_operations(program, ["mlc.role"]):
        raise error_at(program, "a program with a #mlc.dot_schedule needs an 'mlc.dot'")
    if dots:
        check_program(program, dots)
        *old, final = operations(body(program))
        with ir.InsertionPoint(final), dots[0].location:
            LoopPipeline(program, dots, old, target).build()
        for op in reversed(old):
            erase(op)
