"""The tensor maps that a kernel takes after its other arguments, as listed on its module:

mlc.tensor_maps = [{argument = 0, item_bytes = 2, tensor = #mlc.tensor_map<...>}]
"""

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.maps import read_size
from torch_mlc.ir.rewriting import integers
from torch_mlc.plan import TensorMap

TENSOR_MAPS = "mlc.tensor_maps"


def list_tensor_map(
    code: ir.Operation, source: ir.BlockArgument, tensor: ir.Attribute, rounds: bool
) -> None:
    entry = {
        "argument": builder.integer_attr(source.arg_number),
        "item_bytes": builder.integer_attr(element_bytes(source.type.element_type)),
        "tensor": tensor,
    }
    entry |= {"tf32": ir.UnitAttr.get()} if rounds else {}
    earlier = code.attributes.get(TENSOR_MAPS, ())
    code.attributes[TENSOR_MAPS] = ir.ArrayAttr.get([*earlier, ir.DictAttr.get(entry)])


def read_tensor_maps(code: ir.Operation) -> tuple[TensorMap, ...]:
    return tuple(map(_read, code.attributes.get(TENSOR_MAPS, ())))


def _read(entry: ir.DictAttr) -> TensorMap:
    tensor = entry["tensor"]
    sizes, strides = (tuple(map(read_size, axes)) for axes in (tensor.sizes, tensor.strides))
    argument, item, offset = entry["argument"].value, entry["item_bytes"].value, tensor.offset.value
    return TensorMap(argument, item, offset, sizes, strides, integers(tensor.box), "tf32" in entry)
