"""Where an op came from: the torch op that it is part of, and the user's source line."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.errors import CompileError


class Origin(NamedTuple):
    """One node of the traced graph. Tuples sort in program order."""

    position: int
    torch_op: str
    source: str
    module: str


def origin_location(
    position: int, torch_op: str, file: str | None, line: int, module: str = ""
) -> ir.Location:
    source = ir.Location.file(file, line, 0) if file else None
    return ir.Location.name(f"{torch_op}#{position} {module}".rstrip(), source)


def origins(location: ir.Location) -> Iterator[Origin]:
    """The traced nodes behind a location. IR from elsewhere has none."""
    if isinstance(location, ir.FusedLoc):
        for part in location.locations:
            yield from origins(part)
    elif isinstance(location, ir.NameLoc):
        node, _, module = location.name_str.partition(" ")
        torch_op, _, position = node.rpartition("#")
        if torch_op and position.isdecimal():
            yield Origin(int(position), torch_op, source_position(location.child_loc), module)


def source_position(location: ir.Location) -> str:
    """`file:line:column` of the first place in a location, or an empty string."""
    location = ir.Location.from_attr(location.attr)  # A diagnostic's comes as the base class.
    if isinstance(location, ir.FileLineColLoc):
        column = f":{location.start_col}" if location.start_col else ""
        return f"{location.filename}:{location.start_line}{column}"
    if isinstance(location, ir.NameLoc):
        return source_position(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return source_position(location.callee)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(source_position, location.locations)), "")
    return ""


def error_at(op: ir.Operation, message: str) -> CompileError:
    origin = next(origins(op.location), None)
    suffix = f" (in {origin.torch_op})" if origin else ""
    return CompileError(message + suffix, source_position(op.location))


def error_from_mlir(error: ir.MLIRError) -> CompileError:
    """MLIR's first diagnostic, which is the cause of any that follow."""
    if not error.error_diagnostics:
        return CompileError(error.message)
    first = error.error_diagnostics[0]
    return CompileError(first.message, source_position(first.location))
