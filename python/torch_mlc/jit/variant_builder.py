"""Compiles a graph for one call, and for as many others as it can."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_mlc.aten_facts import serves_random_kernels
from torch_mlc.driver.build import leaves_workers_idle, plans_for, plans_for_two
from torch_mlc.errors import CompileError
from torch_mlc.frontend.fx.metadata import Metadata
from torch_mlc.frontend.fx.sizes import NotFixed
from torch_mlc.frontend.importer.graph_importer import Imported, import_graph
from torch_mlc.indexing import as_expr
from torch_mlc.jit.autotuning import autotune, with_matmuls_timed
from torch_mlc.jit.shapes.assumptions import Assumptions
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.jit.shapes.traced_sizes import TracedSize, traced_volumes
from torch_mlc.jit.specialization import Following, Request, Specialization, Variant
from torch_mlc.options import Options
from torch_mlc.plan import LibraryCall, Plan
from torch_mlc.runtime.devices import can_run, choose_target
from torch_mlc.targets.description import Target
from torch_mlc.torch_private.modes import without_autocast

# The room that sizes get to grow. Those that have outgrown it are likely to go on.
_GROWTHS = (4, 32, 256)


class _Draft(NamedTuple):
    assumptions: Assumptions
    classes: SizeClasses
    imported: Imported


class VariantBuilder:
    def __init__(
        self,
        module: fx.GraphModule,
        device: torch.device,
        sizes: Sequence[TracedSize],
        options: Options,
        adjust: Callable[[Plan], Plan],
    ) -> None:
        self._module, self._device, self._sizes = module, device, sizes
        self._options, self._adjust = options, adjust
        self._volumes = traced_volumes(module.graph) if sizes else []
        self._fixed: set[TracedSize] = set()
        self._compiled_early: dict[tuple[Request, Target], tuple[_Draft, list[Plan]]] = {}

    def build(
        self,
        arguments: Sequence[Any],
        request: Request,
        other: Target | None = None,
        following: Following | None = None,
    ) -> Variant:
        """Nothing is tuned for an `other` target than that of the options."""
        target = other or choose_target(self._options.target, self._device)
        if os.environ.get("MLC_LINE_INFO") == "1" and target.is_gpu and not target.simulated:
            target = replace(target, has_line_info=True)
        if target.has_onednn and not _has_onednn():
            target = replace(target, has_onednn=False)
        early, self._compiled_early = self._compiled_early.get((request, target)), {}
        draft, plans = early or (self._draft(request, target), [])
        imported = draft.imported
        try:
            if self._options.autotune and not other and _can_time(target, self._device):
                imported, built = autotune(imported, target, self._device, arguments, draft.classes)
            else:
                if not other and _times_matmuls(target, self._device, draft):
                    imported = with_matmuls_timed(imported, target, self._device, arguments)
                    following = None  # Its choices are still to be timed.
                plans = plans or _plans_beside(following, imported.sources, target)
                built = [(plan, {}) for plan in plans]
        except CompileError as error:
            if not draft.assumptions.symbols:
                raise
            self._fixed.update(self._sizes)
            variant = self.build(arguments, request, other)
            message = f"torch-mlc compiles for each value of the sizes, since for any: {error}"
            warnings.warn(message, stacklevel=1)
            return variant
        symbols = draft.assumptions.symbols
        if wanted := [symbols[n] for plan, _ in built for n in plan.wants_fixed]:
            self._fixed.update(*map(draft.assumptions.traced_in, map(as_expr, wanted)))
            return self.build(arguments, request, other)
        if not self._options.library_calls:
            _forbid_library_calls(built[0][0])
        reference = self._module if self._options.verify else None
        specializations = [
            Specialization(
                source, imported.extras, self._adjust(plan), target, self._device, own, reference
            )
            for source, (plan, own) in zip(imported.sources, built, strict=True)
        ]
        return Variant(request.key, draft.assumptions, draft.classes, specializations)

    def compile_early(
        self, request: Request, others: Sequence[bytes], target: Target
    ) -> list[Plan]:
        """Keeps its own plans for `build`, and gives those of the `others`."""
        with without_autocast():
            draft = self._draft(request, target)
        theirs, own = plans_for_two(others, draft.imported.sources, target)
        self._compiled_early = {(request, target): (draft, own)}
        return theirs

    def _draft(self, request: Request, target: Target) -> _Draft:
        """Importing shows what else must be assumed of the sizes, and then starts again."""
        values, now, growths = request
        growth = _GROWTHS[min(growths, len(_GROWTHS) - 1)]
        equal_sizes: dict[TracedSize, TracedSize] = {}
        while True:
            assumed = Assumptions(
                self._sizes, values, self._volumes, self._fixed, equal_sizes, growth
            )
            metadata, symbols = Metadata(self._device, assumed.sizes), assumed.symbols
            volumes = [as_expr(metadata.evaluate(volume) or 0) for volume in self._volumes]
            classes = SizeClasses(symbols, volumes, assumed.widths(), target.is_gpu)
            given = self._module, metadata, now.misaligned, self._options.library_calls
            try:
                imported = import_graph(*given, symbols, classes.symbols())
            except NotFixed as need:
                self._fixed |= assumed.traced_in(need.size) or set(self._sizes)
                assert symbols, "only a symbolic size can be in need of fixing"
                continue
            if not (found := assumed.equal_sizes()):
                return _Draft(assumed, classes, imported)
            equal_sizes |= found


def _plans_beside(
    following: Following | None, sources: Sequence[bytes], target: Target
) -> list[Plan]:
    if following and leaves_workers_idle(sources, target):
        # An error of the other graph belongs to its own first call, which may never come.
        with suppress(CompileError):
            builder, request = following()
            assert isinstance(builder, VariantBuilder)
            return builder.compile_early(request, sources, target)
    return plans_for(sources, target)


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _can_time(target: Target, device: torch.device) -> bool:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        reason = "a CUDA graph is being captured"
    elif device.type != "cuda" and target.is_gpu:
        reason = f"kernels for {target.name} cannot be timed on CPU tensors"
    else:
        return True
    warnings.warn(f"torch-mlc does not autotune this graph, as {reason}", stacklevel=1)
    return False


def _times_matmuls(target: Target, device: torch.device, draft: _Draft) -> bool:
    """Against the library, where no cost model can tell which is faster."""
    if device.type != "cuda" or target.has_tuned_matmuls or draft.assumptions.symbols:
        return False
    return can_run(target, device) and not torch.cuda.is_current_stream_capturing()


def _forbid_library_calls(plan: Plan) -> None:
    for step in plan.steps:
        if isinstance(step, LibraryCall) and not serves_random_kernels(step):
            message = f"library_calls=False, but {step.function} needs one: {step.reason}"
            raise CompileError(message, step.sources[0] if step.sources else "")
