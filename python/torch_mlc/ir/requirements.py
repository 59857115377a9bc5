"""What a function from elsewhere needs of its inputs, for `mlc-run` to check.

    mlc.requires = [{any_of = affine_map<()[s0] -> (s0 - 4)>, message = "...", at = "f.mlir:3:8"}]

holds if some result of the map is not negative. `mlc.assertions` has the same entries without the
map: one for each of the function's last results, a `tensor<i1>` that must come out true.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.indexing import Expr
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import apply_map, map_attr
from torch_mlc.ir.module import size_arguments
from torch_mlc.ir.symbols import size_symbols

REQUIRES = "mlc.requires"
ASSERTIONS = "mlc.assertions"
EXAMPLE_SHAPES = "mlc.example_shapes"


class Requirement(NamedTuple):
    message: str
    location: str
    any_of: tuple[Expr, ...] = ()


def add_requirements(function: ir.Operation, name: str, added: Sequence[Requirement]) -> None:
    entries, symbols = [], size_symbols(len(size_arguments(function)))
    for message, location, any_of in (*read_requirements(function, name), *added):
        entry = {"message": ir.StringAttr.get(message), "at": ir.StringAttr.get(location)}
        if any_of:
            entry["any_of"] = map_attr(any_of, (), symbols)
        entries.append(ir.DictAttr.get(entry))
    if entries:
        function.attributes[name] = ir.ArrayAttr.get(entries)


def read_requirements(function: ir.Operation, name: str) -> list[Requirement]:
    symbols = size_symbols(len(size_arguments(function)))
    try:
        return [
            Requirement(
                ir.StringAttr(entry["message"]).value,
                ir.StringAttr(entry["at"]).value,
                apply_map(ir.AffineMapAttr(entry["any_of"]).value, (), symbols)
                if "any_of" in entry
                else (),
            )
            for entry in map(ir.DictAttr, function.attributes.get(name, ()))
        ]
    except (IndexError, KeyError, TypeError, ValueError):
        raise error_at(function, f"'{name}' is malformed") from None
