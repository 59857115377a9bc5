"""The target, as the module describes it. Passes read this, and never a table of chips.

    module attributes {mlc.target = "sm_90",
                       mlc.hardware = {processors = 132, shared_memory_bytes = 232448, ...}}

`mlc.hardware` has the fields of `Target`. Editing one changes what the passes decide.
"""

import dataclasses
from typing import Any

from torch_mlir import ir

from torch_mlc.errors import CompileError
from torch_mlc.ir.builder import integer_attr
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.memo import remembered
from torch_mlc.ir.module import HARDWARE, TARGET
from torch_mlc.targets.description import Costs, Target, find_target

# The name has an attribute of its own, and only LLVM and ptxas read the others.
_LEFT_OUT = ("name", "features", "has_line_info", "runs_on", "cuda")
_KINDS = {bool: ir.BoolAttr, int: ir.IntegerAttr, str: ir.StringAttr}


def target_name(module: ir.Module) -> str | None:
    name = module.operation.attributes.get(TARGET)
    return name.value if isinstance(name, ir.StringAttr) else None


def target_of(op: ir.Operation) -> Target | None:
    """That of the module which holds the op. A file may give only the name."""
    while op.parent is not None:
        op = op.parent
    name, hardware = op.attributes.get(TARGET), op.attributes.get(HARDWARE)
    if not isinstance(name, ir.StringAttr):
        return None
    try:
        return find_target(name.value) if hardware is None else _read(name.value, hardware)
    except CompileError as error:
        raise error_at(op, error.message) from None


def is_for_cpu(module: ir.Module) -> bool:
    target = target_of(module.operation)
    return target is not None and not target.is_gpu


def describe(module: ir.Module, target: Target) -> None:
    """Keeps a description that the module has of the same chip, since it may have been edited."""
    attributes = module.operation.attributes
    known = target_of(module.operation) if HARDWARE in attributes else None
    if known is None or _identity(known) != _identity(target):
        attributes[TARGET] = ir.StringAttr.get(target.name)
        attributes[HARDWARE] = _attribute(target)


def _identity(target: Target) -> tuple[str, str, bool]:
    return target.name, target.chip, target.simulated


def _attribute(value: Any) -> ir.Attribute:
    if not dataclasses.is_dataclass(value):
        return integer_attr(value) if type(value) is int else _KINDS[type(value)].get(value)
    fields = [
        field
        for field in dataclasses.fields(value)
        if field.name not in _LEFT_OUT
        and not (field.default is False and not getattr(value, field.name))
        and (field.name != "costs" or getattr(value, "is_gpu", False))
    ]
    return ir.DictAttr.get({f.name: _attribute(getattr(value, f.name)) for f in fields})


@remembered
def _read(name: str, hardware: ir.Attribute) -> Target:
    target = Target(name=name, **_fields(Target, hardware))
    if target.is_gpu and (target.warp_size, target.vector_bytes) != (32, 16):
        raise CompileError(f"a GPU in '{HARDWARE}' has a warp_size of 32 and vector_bytes of 16")
    return target


def _fields(kind: Any, attribute: ir.Attribute) -> dict[str, Any]:
    if not isinstance(attribute, ir.DictAttr):
        raise CompileError(f"'{HARDWARE}' and its costs must be dictionaries")
    wanted = {f.name: f for f in dataclasses.fields(kind) if f.name not in _LEFT_OUT}
    found: dict[str, Any] = {}
    for name, value in ((attribute[n].name, attribute[n].attr) for n in range(len(attribute))):
        if name not in wanted:
            raise CompileError(f"'{HARDWARE}' has no field '{name}'; it has: {', '.join(wanted)}")
        type_: Any = wanted[name].type
        least = 0 if name in ("shared_memory_bytes", "mma_macs") else 1
        if type_ is Costs:
            found[name] = Costs(**_fields(Costs, value))
        elif isinstance(value, _KINDS[type_]) and (type_ is not int or value.value >= least):
            found[name] = value.value
        else:
            expected = f"an integer from {least} up" if type_ is int else f"a {type_.__name__}"
            raise CompileError(f"'{name}' in '{HARDWARE}' must be {expected}")
    for name, field in wanted.items():
        if field.default is dataclasses.MISSING and name not in found:
            raise CompileError(f"'{HARDWARE}' needs the field '{name}'")
    return found
