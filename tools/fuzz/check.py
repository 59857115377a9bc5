"""Compiles a program for a target, runs it and judges the outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import torch_mlc

from .program import Program
from .reference import Reference
from .schedules import random_schedules

DEVICES = {"cpu": "cpu", "sim": "cpu", "cuda": "cuda", "ptx": "cpu"}
"""The target `ptx` only compiles, through ptxas: the simulator stops short of that."""

TRACER = "aot_eager"
"""As a target: PyTorch's tracing alone, with none of our code."""

MISMATCH = "mismatch"


@dataclass(frozen=True)
class Failure:
    kind: str
    """`MISMATCH`, or the class of an exception."""
    message: str


def check(program: Program, reference: Reference, target: str) -> Failure | None:
    arguments = reference.fresh_arguments()
    try:
        with random_schedules(program.schedule_seed), torch.no_grad():
            if target == "ptx":
                torch_mlc.compile(program.function(), [*arguments.values()], target="sm_90")
                return None
            compiled = _compile(program, [*arguments.values()], target)
            problem = reference.judge(arguments, compiled(*arguments.values()))
    except Exception as error:
        return Failure(type(error).__name__, str(error).strip())
    return Failure(MISMATCH, problem) if problem else None


def _compile(program: Program, arguments: list[torch.Tensor], target: str) -> Callable[..., Any]:
    options: dict[str, Any] = {"target": "sim"} if target == "sim" else {}
    if target != TRACER and not program.through_dynamo:
        return torch_mlc.compile(program.function(), arguments, **options)
    torch.compiler.reset()
    backend = TRACER if target == TRACER else "mlc"
    return torch.compile(program.function(), backend=backend, options=options, fullgraph=True)
