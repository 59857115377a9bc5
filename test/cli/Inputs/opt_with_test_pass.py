"""`mlc-opt` with one more pass, which prints its options and misbehaves on request."""

import ctypes
import os
import sys
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc import pipeline
from torch_mlc.ir.passes import Pass


@dataclass(frozen=True)
class Probe(Pass):
    """Prints its options.

    This line is not for the help text.
    """

    name = "mlc-probe"

    fault: str = "none"
    tile_size: int = 4
    is_fast: bool = False

    def run(self, module: ir.Module) -> None:
        if self.fault == "segfault":
            ctypes.string_at(0)
        elif self.fault == "abort":
            os.write(2, b"LLVM ERROR: last words\n")
            os.abort()
        elif self.fault == "exception":
            raise KeyError("lost")
        elif self.fault == "invalid":
            module.body.operations[0].regions[0].blocks[0].operations[-1].erase()
        else:
            print(self, "torch" in sys.modules, "arith.addi" in str(module), file=sys.stderr)


passes = {**pipeline.registered_passes(), Probe.name: Probe}
pipeline.registered_passes = lambda: passes

from torch_mlc.cli.opt import main  # noqa: E402

sys.exit(main())
