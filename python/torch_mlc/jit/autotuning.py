"""Compiles a graph by measurement: first which matmuls are generated, and then the schedules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_mlc.driver.jobs import Schedules
from torch_mlc.driver.plan_tuning import Variants, measured_choice, quick_choice
from torch_mlc.driver.tuning import Tuner, tuned_plan_for
from torch_mlc.frontend.importer.graph_importer import Imported
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.measure.kernel_trials import Trials
from torch_mlc.measure.plan_trials import PlanTrials
from torch_mlc.plan import Plan
from torch_mlc.targets.description import Target

# After so long, a search that the user did not ask for starts no further round.
_QUICK_SECONDS = 4.0


def with_matmuls_timed(
    imported: Imported, target: Target, device: torch.device, arguments: Sequence[Any]
) -> Imported:
    """For a graph of fixed sizes. Its large matmuls are generated where that proves faster."""
    if not (variants := Variants.of(imported.source, target)).unproven:
        return imported
    tuner = Tuner(Trials(device, []), _QUICK_SECONDS)
    choice = quick_choice(variants, target, tuner, _trials(imported, variants, device, arguments))
    return replace(imported, sources=[variants.source(choice)])


def autotune(
    imported: Imported,
    target: Target,
    device: torch.device,
    arguments: Sequence[Any],
    classes: SizeClasses,
) -> tuple[Imported, list[tuple[Plan, Schedules]]]:
    """The `arguments` are only read. Any that are missing are made up. With symbolic sizes, only
    schedules are measured, at the size hints of each class."""
    tuners = [Tuner(Trials(device, [s.hint for s in each])) for each in classes.symbols()]
    if (
        target.is_gpu
        and not classes.example
        and (variants := Variants.of(imported.source, target)).problems
    ):
        benchmarker = _trials(imported, variants, device, arguments)
        choice = measured_choice(variants, target, tuners[0], benchmarker)
        imported = replace(imported, sources=[variants.source(choice)])
    pairs = zip(imported.sources, tuners, strict=True)
    return imported, [tuned_plan_for(source, target, tuner) for source, tuner in pairs]


def _trials(
    imported: Imported, variants: Variants, device: torch.device, arguments: Sequence[Any]
) -> PlanTrials:
    given = [*arguments, *imported.extras] if arguments else []
    return PlanTrials(device, given, any(p.is_approximate for p in variants.problems))
