"""Marks the matmuls, convolutions and attention that are to be library calls."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir.library import REASON
from torch_mlc.ir.module import LIBRARY_CALLS
from torch_mlc.ir.passes import TargetPass
from torch_mlc.passes.library.choices import choices_in
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class ChooseLibraryCalls(TargetPass):
    """Gives an `mlc.reason` to each op that a library should compute.

        contraction of %x, %w   ->   contraction of %x, %w {mlc.reason = "the library is ..."}

    It does so only in a module with the dictionary `mlc.library_calls`, which it then removes. An
    entry such as `"matmul of 1 x 64 x 256 x 256 in float32" = true` overrules the heuristic, and is
    how the autotuner chooses. The two matmuls of attention stay, if they can be fused.
    """

    name = "mlc-choose-library-calls"

    def run_for(self, module: ir.Module, target: Target) -> None:
        for choice in choices_in(module, target):
            if choice.reason:
                choice.op.attributes[REASON] = ir.StringAttr.get(choice.reason)
        attributes = module.operation.attributes
        if LIBRARY_CALLS in attributes:  # Or each kernel's key in the cache would depend on it.
            del attributes[LIBRARY_CALLS]
