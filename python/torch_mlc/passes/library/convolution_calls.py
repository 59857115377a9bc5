"""The library calls for a convolution, and for the gradient of its filters.

Tensor cores and oneDNN take images channels-last. Given another order, a library converts the
operands and the result at each call. So the kernels between convolutions read and write that order,
and eager's is made only where something needs it.
"""

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution, convolution_of
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.aten_facts import CONVOLUTION, CONVOLUTION_BACKWARD
from torch_mlc.indexing import (
    ONE,
    ZERO,
    Index,
    Shape,
    delinearize,
    dense_strides,
    linearize,
    product,
)
from torch_mlc.ir.buffers import read_buffer
from torch_mlc.ir.library import FILLS
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import integers
from torch_mlc.passes.library.calls import Calls
from torch_mlc.passes.library.onednn import call_linear, is_worth_onednn
from torch_mlc.plan import TensorSpec
from torch_mlc.targets.description import Target

# Channels-last, oneDNN may add up the terms in one chain. With more than this, its error can be
# beyond what matches eager.
_MAX_CHAIN = 512
_LAST = (0, 2, 3, 1)


def call_convolution(calls: Calls, op: ir.Operation, reason: str) -> ir.Value:
    found, given, buffers = convolution_of(op, calls.shapes), named(op), calls.buffers
    last = (0, *range(2, len(found.shape)), 1)
    eager = read_buffer(op.attributes["buffer"], op.result.type)
    is_last = len(last) > 3 and eager.strides == dense_strides(found.shape, last)
    gains = _gains_by_channels_last(found, is_last, calls.target)
    is_bias_later = gains or (calls.target.is_gpu and found.dtype.startswith(("float", "bfloat")))
    if gains and not calls.target.is_gpu and _is_a_matmul(found):
        result = _as_linear(calls, op, found, reason)
    elif gains and len(found.taps) == 1:
        result = _as_two_dimensional(calls, op, found, reason)
    else:
        order = last if gains or is_last else None
        bias = None if is_bias_later or not given.bias else buffers.dense(given.bias)
        operands = [buffers.dense(given.image, order), buffers.dense(given.filters, order), bias]
        spec = dense_spec(found.shape, op.result.type.element_type, order)
        result = _call(calls, op, found, operands, spec, reason, is_last=gains)
    # cuDNN would add the bias in a kernel of its own.
    return (
        calls.add_bias(result, given.bias, 1, op.result) if is_bias_later and given.bias else result
    )


def call_filters_gradient(calls: Calls, op: ir.Operation, reason: str) -> ir.Value:
    found, given, buffers = convolution_of(op, calls.shapes), named(op), calls.buffers
    rank, shape = len(found.taps), calls.shapes.of(op.result)
    gains = calls.target.is_gpu and rank > 1 and _gains_by_channels_last(found, False, calls.target)
    order = (0, *range(2, 2 + rank), 1) if gains or "channels_last" in op.attributes else None
    gradient, image = (buffers.dense(each, order) for each in (given.gradient, given.image))
    # If either of the image and the filters is channels-last, ATen computes in that layout.
    filters = buffers.provide(
        given.filters, lambda view: bool(order) or view.has_strides(dense_strides(shape)), order
    )
    lists = [[*each] for each in (found.stride, found.padding, found.dilation)]
    settings = [None, *lists, False, [0] * rank, found.groups, [False, True, False]]
    spec = dense_spec(shape, op.result.type.element_type, order)
    arguments = [gradient, image, filters, *settings]
    return calls.call(CONVOLUTION_BACKWARD, arguments, spec, reason, place=(1, 3))


def _call(
    calls: Calls,
    op: ir.Operation,
    found: Convolution,
    operands: list[ir.Value | None],
    spec: TensorSpec,
    reason: str,
    is_last: bool,
) -> ir.Value:
    """The operands may have an axis of one pixel in front of the convolution's own."""
    added = len(spec.shape) - len(found.shape)
    extra = integers(op.attributes.get("output_padding", ())) or [0] * len(found.taps)
    settings = (1, found.stride), (0, found.padding), (1, found.dilation), (0, extra)
    *lists, extras = ([neutral] * added + [*own] for neutral, own in settings)
    fills = is_last and calls.target.is_gpu and len(spec.shape) == 4 and not found.is_transposed
    arguments = [*operands, *lists, found.is_transposed, extras, found.groups]
    return calls.call(CONVOLUTION, arguments, spec, reason, flags=[FILLS] * fills)


def _as_two_dimensional(
    calls: Calls, op: ir.Operation, found: Convolution, reason: str
) -> ir.Value:
    """PyTorch knows no channels-last order of three axes."""

    def with_height(shape: Shape) -> Shape:
        return shape[0], shape[1], ONE, shape[2]

    def image_of(value: ir.Value) -> ir.Value:
        view = calls.view(value, with_height(calls.shapes.of(value)), lambda i: (*i[:2], i[3]))
        return calls.buffers.dense(view, _LAST)

    operands = [image_of(named(op).image), image_of(named(op).filters), None]
    spec = dense_spec(with_height(found.shape), op.result.type.element_type, _LAST)
    result = _call(calls, op, found, operands, spec, reason, is_last=True)
    return calls.view(result, found.shape, lambda i: (*i[:2], ZERO, i[2]))


def _gains_by_channels_last(found: Convolution, is_last_in_eager: bool, target: Target) -> bool:
    if target.is_gpu:  # Exact f32 runs on no tensor core, and gains only where its neighbours do.
        has_tensor_cores = found.dtype in ("float16", "bfloat16") or found.allows_tf32
        is_usual = len(found.taps) == 2 and found.groups == 1
        return has_tensor_cores or (is_usual and found.dtype == "float32")
    if len(found.taps) != 2 or found.is_transposed:
        return False
    terms = found.inputs * product(found.taps)
    is_accurate = is_last_in_eager or terms.hint <= _MAX_CHAIN
    is_fixed = not (terms * found.outputs).leaves
    return target.has_onednn and found.dtype == "float32" and is_fixed and is_accurate


def _is_a_matmul(found: Convolution) -> bool:
    """oneDNN's convolution copies its filters at each call, and its linear layer does not."""
    pixels = found.shape[0] * product(found.shape[2:])
    is_plain = found.groups == 1 and not any(found.padding) and product(found.taps) == 1
    return is_plain and is_worth_onednn(pixels, found.outputs, found.inputs)


def _as_linear(calls: Calls, op: ir.Operation, found: Convolution, reason: str) -> ir.Value:
    pixels = (found.shape[0], *found.shape[2:])

    def cell(point: Index) -> Index:
        image, y, x = delinearize(point[0], pixels)
        return image, point[1], y * found.stride[0], x * found.stride[1]

    image = named(op).image
    if set(found.stride) == {1}:  # Another convolution may read the same copy.
        image = calls.buffers.dense(image, _LAST)
    rows = calls.view(image, (product(pixels), found.inputs), cell)
    filters = calls.view(
        named(op).filters, (found.outputs, found.inputs), lambda i: (*i, ZERO, ZERO)
    )
    result = call_linear(calls, rows, calls.buffers.dense(filters), None, reason)
    strides = dense_strides(pixels)
    return calls.view(result, found.shape, lambda i: (linearize((i[0], *i[2:]), strides), i[1]))
