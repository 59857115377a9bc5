"""Parses a source into a verified module whose locations name the source's file."""

from torch_mlir import ir
from torch_mlir._mlir_libs import _torchMlir

from torch_mlc.cli.isolation import Progress
from torch_mlc.cli.source import Source
from torch_mlc.errors import CompileError
from torch_mlc.ir.locations import error_from_mlir
from torch_mlc.ir.passes import Upstream

# The bindings give this file name to whatever they parse from memory.
_UNNAMED = "-"


def parse_module(source: Source, progress: Progress) -> ir.Module:
    source.check_limits()
    with progress.stage("the parser"):
        if b"torch" in source.data:
            _load_torch_dialects()
        try:
            module = ir.Module.parse(source.padded())
        except ir.MLIRError as error:
            raise _in_file(error, source) from None
        if not source.is_bytecode:
            _name_locations(module, source.name)
        return module


def _load_torch_dialects() -> None:
    _torchMlir.register_dialect(ir.Context.current)
    # `torch_c` has no handle in the bindings: it loads when a pass that depends on it runs.
    Upstream("func.func(convert-torch-to-linalg)").run(ir.Module.create())


def _in_file(error: ir.MLIRError, source: Source) -> CompileError:
    try:
        cause = error_from_mlir(error)
    except UnicodeDecodeError:  # The message quotes the input.
        return CompileError("the input is neither UTF-8 text nor valid bytecode", source.name)
    file, colon, position = cause.location.partition(":")
    if file not in (_UNNAMED, ""):
        return cause
    if source.is_bytecode:
        return CompileError(f"invalid bytecode: {cause.message}", source.name)
    return CompileError(cause.message, source.name + colon + position)


def _name_locations(module: ir.Module, name: str) -> None:
    def named(location: ir.Location) -> ir.Location:
        if isinstance(location, ir.FileLineColLoc) and location.filename == _UNNAMED:
            return ir.Location.file(name, location.start_line, location.start_col)
        return location

    def visit(op: ir.Operation) -> ir.WalkResult:
        op.location = named(op.location)
        for region in op.regions:
            for block in region.blocks:
                for argument in block.arguments:
                    argument.set_location(named(argument.location))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
