"""Tensor types, and the `#mlc.buffer` attributes that say how a tensor lies in memory."""

from collections.abc import Sequence
from functools import cache

from torch_mlir import ir

from mlc_dialects import BufferAttr
from torch_mlc.element_types import ELEMENT_TYPES
from torch_mlc.errors import CompileError
from torch_mlc.indexing import Shape
from torch_mlc.ir.builder import integer_attr, integer_type
from torch_mlc.ir.maps import apply_map, map_attr, symbols_of
from torch_mlc.plan import ITEMSIZES, TensorSpec

_ELEMENTS = {each.dtype: each.mlir for each in ELEMENT_TYPES}
_WIDER = {each.mlir: each.computed_as for each in ELEMENT_TYPES if each.mlir != each.computed_as}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}


def element_of(dtype: str) -> ir.Type:
    return ir.Type.parse(_ELEMENTS[dtype])


def dtype_of(element: ir.Type) -> str:
    if str(element) not in _DTYPES:
        known = ", ".join(_DTYPES)
        raise CompileError(f"the element type {element} is not supported; these are: {known}")
    return _DTYPES[str(element)]


def stored_element(element: ir.Type) -> ir.Type:
    """The type of an element in memory, where a bool takes a byte."""
    return integer_type(8) if element == integer_type(1) else element


def is_16_bit_float(element: ir.Type) -> bool:
    return isinstance(element, ir.F16Type | ir.BF16Type)


def compute_type(element: ir.Type) -> ir.Type:
    wider = _WIDER.get(str(element))
    return element if wider is None else ir.Type.parse(wider)


def element_bytes(element: ir.Type) -> int:
    return ITEMSIZES[dtype_of(element)]


def tensor_type(shape: Shape, element: ir.Type) -> ir.RankedTensorType:
    unknown = ir.ShapedType.get_dynamic_size()
    sizes = [unknown if size.constant is None else size.constant for size in shape]
    return ir.RankedTensorType.get(sizes, element)


def buffer_attr(spec: TensorSpec) -> BufferAttr:
    symbols = symbols_of(*spec.shape, *spec.strides)
    shape, strides = (map_attr(e, (), symbols) for e in (spec.shape, spec.strides))
    return BufferAttr.get(
        ir.StringAttr.get(spec.dtype), shape, strides, integer_attr(spec.alignment)
    )


def read_buffer(attribute: ir.Attribute, tensor: ir.Type) -> TensorSpec:
    """The attribute's contents, checked against the type that it describes."""
    if not isinstance(attribute, BufferAttr) or not isinstance(tensor, ir.RankedTensorType):
        raise CompileError(f"expected a #mlc.buffer on a tensor, not {attribute} on {tensor}")
    if attribute.shape.value.n_dims or attribute.strides.value.n_dims:
        raise CompileError(f"the maps of {attribute} must have no dimensions")
    shape, strides = apply_map(attribute.shape.value), apply_map(attribute.strides.value)
    spec = TensorSpec(attribute.dtype.value, shape, strides, attribute.alignment.value)
    if (
        spec.dtype not in _ELEMENTS
        or len(strides) != len(shape)
        or any(stride.high < 0 for stride in strides)
        or spec.alignment not in (1, 2, 4, 8, 16)
        or tensor_type(shape, element_of(spec.dtype)) != tensor
    ):
        raise CompileError(f"{attribute} does not describe a {tensor}")
    return spec


def _slot_types(function: ir.Operation, slots: str) -> Sequence[ir.Type]:
    signature = function.attributes["function_type"].value
    return list(signature.inputs if slots == "arg_attrs" else signature.results)


def _get_specs(function: ir.Operation, slots: str) -> list[TensorSpec | None]:
    types = _slot_types(function, slots)
    if slots not in function.attributes:
        return [None] * len(types)
    read = cache(read_buffer)  # A model has hundreds of weights, but few kinds.
    return [
        read(entry["mlc.buffer"], type_) if "mlc.buffer" in entry else None
        for entry, type_ in zip(function.attributes[slots], types, strict=True)
    ]


def _set_specs(function: ir.Operation, slots: str, specs: Sequence[TensorSpec | None]) -> None:
    entries = [ir.DictAttr.get({"mlc.buffer": buffer_attr(s)} if s else {}) for s in specs]
    if any(specs):
        function.attributes[slots] = ir.ArrayAttr.get(entries)


def argument_specs(function: ir.Operation) -> list[TensorSpec | None]:
    return _get_specs(function, "arg_attrs")


def result_specs(function: ir.Operation) -> list[TensorSpec | None]:
    return _get_specs(function, "res_attrs")


def set_argument_specs(function: ir.Operation, specs: Sequence[TensorSpec | None]) -> None:
    _set_specs(function, "arg_attrs", specs)


def set_result_specs(function: ir.Operation, specs: Sequence[TensorSpec | None]) -> None:
    _set_specs(function, "res_attrs", specs)
