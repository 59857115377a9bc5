"""The dialect itself, and what its verifiers share."""

from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import ext


class MlcDialect(ext.Dialect, name="mlc"):
    """Graph ops say what linalg cannot: views, gathers, and where a value lies in memory.
    Tile ops are the program of one block of a kernel.

    Index arithmetic is held in affine maps. A map's symbols are the op's `symbols` operands, so
    any size may be known only at run time. The ops print in MLIR's generic form.
    """


class TypedAttr(MlcDialect.Attribute):
    """An attribute whose fields come as their own classes, and not as plain `Attribute`s."""

    @property
    def params(self) -> list[ir.Attribute]:
        return [param.maybe_downcast() for param in super().params]


class CheckedOp(MlcDialect.Operation):
    """An op whose verifier reports the first of its `faults`, so each may rely on those before."""

    def faults(self) -> Iterator[str]:
        yield from ()

    # Unlike `verify_invariants`, this runs after the declared types and attributes are checked.
    def verify_region_invariants(self) -> bool:
        for fault in self.faults():
            self.location.emit_error(f"'{self.OPERATION_NAME}' op {fault}")
            return False
        return True


def map_faults(op: CheckedOp, name: str, dims: int, results: int | None = None) -> Iterator[str]:
    """Checks that the map `name` fits the op's ranks and symbol operands."""
    value = op.attributes[name].value
    if value.n_dims != dims:
        yield f"expects '{name}' to have {dims} dimensions, not {value.n_dims}"
    if value.n_symbols != len(op.symbols):
        yield f"has {len(op.symbols)} symbol operands, but '{name}' takes {value.n_symbols}"
    if results is not None and len(value.results) != results:
        yield f"expects '{name}' to have {results} results, not {len(value.results)}"


def element_faults(first: ir.Value, second: ir.Value) -> Iterator[str]:
    if first.type.element_type != second.type.element_type:
        types = f"{first.type.element_type} and {second.type.element_type}"
        yield f"expects one element type, not {types}"


def alignment_faults(alignment: ir.IntegerAttr) -> Iterator[str]:
    if alignment.value not in (1, 2, 4, 8, 16):
        yield f"expects an alignment of 1, 2, 4, 8 or 16, not {alignment.value}"
