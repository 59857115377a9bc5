"""The mark on casts that the compiler added, which lets a rounding cancel with a widening.

It is upstream's own: `canonicalize` folds `extf(truncf(x))` if both have `fastmath<contract>`.
"""

from torch_mlir import ir

from torch_mlc.ir.rewriting import body, operations, produced_by


def cancellable() -> ir.Attribute:
    return ir.Attribute.parse("#arith.fastmath<contract>")


def implicit_cast(op: ir.Operation | None, name: str) -> ir.Operation | None:
    """The scalar cast inside `op`, if `op` is a generic that holds only a marked `name`."""
    if op is None or op.name != "linalg.generic":
        return None
    cast, *rest = operations(body(op))
    marked = "fastmath" in cast.attributes and cast.attributes["fastmath"] == cancellable()
    return cast if cast.name == name and len(rest) == 1 and marked else None


def keep_rounding(value: ir.Value) -> None:
    """Makes all users see the rounded value, since one of them will. Otherwise `y == y.max()`
    could compare a rounded value with one that is not."""
    while True:
        op = produced_by(value, "mlc.view") or produced_by(value, "mlc.materialize")
        if op is None:
            break
        value = op.operands[0]
    cast = implicit_cast(produced_by(value, "linalg.generic"), "arith.truncf")
    if cast is not None:
        del cast.attributes["fastmath"]
