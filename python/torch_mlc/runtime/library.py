"""Turns a plan's library calls into Python callables."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_mlc.aten_facts import CONVOLUTION, OUT_VARIANTS, WIDE_MM
from torch_mlc.errors import CompileError
from torch_mlc.indexing import Expr
from torch_mlc.plan import PYTHON, LibraryCall
from torch_mlc.runtime.cuda.convolution import convolve_into
from torch_mlc.torch_private.ops import OpOverload, native_function

Function = Callable[..., Any]

_OPERATOR_NAMES = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "getitem"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_"),
)
# A plan may come from a file, so it can name only these and `torch.ops`. `operator.call` reaches
# any other callable, but only one that the caller passes in as an argument.
OPERATORS: dict[str, Function] = {
    f"operator.{name}": getattr(operator, name) for name in (*_OPERATOR_NAMES, "call")
}

_IS_TRANSPOSED = 6  # Among a convolution's arguments.

_CONSTANT_TYPES = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
}


def bind_library_call(
    call: LibraryCall, device: torch.device, *, out: bool = False
) -> Callable[..., Sequence[Any]]:
    """A function from the operands' values to one value for each output. With `out`, it takes the
    tensor to write after the operands, and gives nothing.

    Tuples and lists in the result are flattened, except that a lone opaque output is the whole.
    """
    if out:
        call = replace(call, keywords=call.keywords | {"out": {"operand": len(call.operands)}})
    function = _out_variant(call.function) if out else _resolve(call.function)
    if call.function == WIDE_MM and device.type == "cpu":
        function = _simulated_wide_mm
    invoke = _bind_arguments(function, call, device)
    if out or not call.outputs:

        def for_effect(*operands: Any) -> Sequence[Any]:
            invoke(*operands)
            return ()

        return for_effect
    if len(call.outputs) == 1 and call.outputs[0][1] is None:
        return lambda *operands: (invoke(*operands),)

    def flattened(*operands: Any) -> Sequence[Any]:
        result = invoke(*operands)
        return (result,) if type(result) is torch.Tensor else flatten(result)

    return flattened


def with_sizes_given(call: LibraryCall, sizes: Sequence[int]) -> LibraryCall:
    def given(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: given(part) for key, part in item.items()}
        if isinstance(item, list):
            return [*map(given, item)]
        return item.evaluate(sizes) if isinstance(item, Expr) else item

    return replace(call, arguments=given(call.arguments), keywords=given(call.keywords))


def flatten(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flatten(part)]
    return [result]


def has_out_variant(call: LibraryCall) -> bool:
    is_plain = call.function == CONVOLUTION and not call.arguments[_IS_TRANSPOSED]
    is_known = call.function in OUT_VARIANTS or is_plain
    return is_known and call.outputs[0][1] is not None


def _out_variant(name: str) -> Function:
    if name == CONVOLUTION:
        return convolve_into
    if name not in OUT_VARIANTS:
        raise CompileError(f"{name} cannot write its result into the arena")
    return _resolve(OUT_VARIANTS[name])


def _simulated_wide_mm(
    lhs: torch.Tensor, rhs: torch.Tensor, dtype: torch.dtype, out: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.mm(lhs.to(dtype), rhs.to(dtype), out=out)


def _resolve(name: str) -> Function:
    if name in OPERATORS:
        return OPERATORS[name]
    if name.startswith(PYTHON):
        return operator.call
    found: Any = torch.ops
    for part in name.split(".", 2):
        found = getattr(found, part, None)
    if not isinstance(found, OpOverload):
        raise CompileError(f"the library function {name!r} is not an overload in torch.ops")
    # `_op` skips a Python frame. Subclasses that take script objects need that frame.
    return native_function(found) if type(found) is OpOverload else found


def _bind_arguments(function: Function, call: LibraryCall, device: torch.device) -> Function:
    count = len(call.operands)
    leading, rest = call.arguments[:count], call.arguments[count:]
    in_order = leading == [{"operand": position} for position in range(count)]
    if in_order and not _has_operand([rest, *call.keywords.values()]):
        # The usual case, where nothing need be decoded at the call.
        constants = _decode(rest, (), device)
        keywords = {name: _decode(item, (), device) for name, item in call.keywords.items()}
        if not constants and not keywords:
            return function
        return lambda *operands: function(*operands, *constants, **keywords)

    def getter(item: Any) -> Callable[[Sequence[Any]], Any]:
        if isinstance(item, dict) and "operand" in item:
            return operator.itemgetter(item["operand"])
        if _has_operand(item):
            return lambda operands: _decode(item, operands, device)
        constant = _decode(item, (), device)
        return lambda operands: constant

    positional = [getter(item) for item in call.arguments]
    named = [(name, getter(item)) for name, item in call.keywords.items()]
    return lambda *operands: function(
        *[get(operands) for get in positional], **{name: get(operands) for name, get in named}
    )


def _has_operand(item: Any) -> bool:
    if isinstance(item, dict):
        return "operand" in item or _has_operand(item.get("tuple"))
    return isinstance(item, list) and any(map(_has_operand, item))


def _decode(item: Any, operands: Sequence[Any], device: torch.device) -> Any:
    if isinstance(item, list):
        return [_decode(part, operands, device) for part in item]
    if not isinstance(item, dict):
        return item
    ((tag, content),) = item.items()
    if tag == "operand":
        return operands[content]
    if tag == "tuple":
        return tuple(_decode(content, operands, device))
    if tag == "device":
        try:
            return device if content == "plan" else torch.device(content)
        except RuntimeError:
            raise CompileError(f"{content!r} is not a torch device") from None
    constant = vars(torch).get(content)
    if not isinstance(constant, _CONSTANT_TYPES[tag]):
        raise CompileError(f"{content!r} is not a torch {tag}")
    return constant
