"""MLIR contexts in which the `mlc` dialect is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir

from mlc_dialects import MlcDialect

# Ops are created by name, which does not load their dialect.
_DIALECTS = (
    *("affine", "arith", "cf", "func", "gpu", "irdl", "linalg", "llvm"),
    *("math", "memref", "nvvm", "scf", "tensor", "vector"),
)


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enters a fresh context, so that a compile's types and attributes are freed after it."""
    context = ir.Context(load_on_create_dialects=_DIALECTS)  # type: ignore[call-arg]
    # A second thread would wait for the GIL in our Python verifiers, and hang.
    context.enable_multithreading(False)
    with context, ir.Location.unknown():
        MlcDialect.load()
        yield context


def print_module(module: ir.Module, *, locations: bool = False) -> str:
    return module.operation.get_asm(enable_debug_info=locations, assume_verified=True)
