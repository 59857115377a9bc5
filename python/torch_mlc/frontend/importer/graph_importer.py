"""Builds the `torch` level from a functional ATen graph.

Each node becomes the IR of its decomposition, or else a library call, so any graph can be built.
Nothing here knows the target.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch_mlir import ir

from torch_mlc.frontend.decompositions import (
    Declined,
    Scatter,
    decompose,
    has_decomposition,
    is_only_for_gpus,
)
from torch_mlc.frontend.decompositions.embedding_bags import BAGS, bag_settings
from torch_mlc.frontend.decompositions.fp8 import decline_fp8_arithmetic
from torch_mlc.frontend.decompositions.gathers import within
from torch_mlc.frontend.decompositions.normalization import batch_norm_settings
from torch_mlc.frontend.fx import library_ops
from torch_mlc.frontend.fx.dtypes import FLOATS_16
from torch_mlc.frontend.fx.matmul_ops import allows_tf32, is_matmul
from torch_mlc.frontend.fx.metadata import SYMBOLIC, Layout, Metadata, may_be_aligned, traced_value
from torch_mlc.frontend.fx.origins import node_locations, op_name
from torch_mlc.frontend.fx.sdpa_op import KEPT_ATTENTION
from torch_mlc.frontend.fx.sizes import NotFixed, Size
from torch_mlc.frontend.fx.traced_ops import ALWAYS_ROUNDED, STAYS_INSIDE
from torch_mlc.frontend.importer.entry_function import EntryFunction
from torch_mlc.frontend.importer.host_scalars import SizeFormula
from torch_mlc.frontend.importer.mutations import Mutations
from torch_mlc.frontend.importer.scalar_operands import ScalarOperands, known_scalar
from torch_mlc.frontend.tensors.strided import overwritten
from torch_mlc.frontend.tensors.tensor import Tensor, by_device
from torch_mlc.frontend.tensors.values import Value
from torch_mlc.indexing import Symbol
from torch_mlc.ir.context import bytecode_of, mlir_context
from torch_mlc.ir.library import BORROWS, MUTATES
from torch_mlc.ir.module import LIBRARY_CALLS
from torch_mlc.ir.symbols import entered, list_symbols
from torch_mlc.runtime.library import flatten

aten = torch.ops.aten

# These are defined by where elements lie in memory, which a decomposition cannot see.
_BY_MEMORY = (aten.as_strided.default, aten.as_strided_scatter.default)
_ONLY_ON_GPU = "on a CPU, this op is left to PyTorch's libraries"


@dataclass(frozen=True)
class Imported:
    sources: list[bytes]
    """The module, as bytecode, for each class of sizes."""
    extras: list[Any]
    """The arguments of `@main` that follow the graph's own."""

    @property
    def source(self) -> bytes:
        return self.sources[0]


def import_graph(
    graph: fx.GraphModule,
    metadata: Metadata,
    misaligned: Collection[int],
    library_calls: bool,
    symbols: Sequence[Symbol] = (),
    classes: Sequence[Sequence[Symbol]] = ((),),
) -> Imported:
    """`misaligned` has the positions of the arguments that are not aligned to 16 bytes.
    With `library_calls`, passes may leave matmuls, convolutions and attention to a library.
    The metadata's sizes are made of `symbols`, and `classes` has other size hints for them.
    Raises `NotFixed`."""
    with mlir_context(), entered(symbols):
        main = _Importer(graph, metadata, library_calls).run(misaligned)
        return Imported([_bytecode(main.module, each) for each in classes], main.extras)


def _bytecode(module: ir.Module, symbols: Sequence[Symbol]) -> bytes:
    list_symbols(module, symbols)
    return bytecode_of(module)


class _Importer:
    def __init__(self, module: fx.GraphModule, metadata: Metadata, library_calls: bool) -> None:
        self.module, self.metadata, self.library_calls = module, metadata, library_calls
        self.main = EntryFunction(metadata)
        if library_calls:
            self.main.module.operation.attributes[LIBRARY_CALLS] = ir.DictAttr.get({})
        self.locations = node_locations(module.graph)
        self.mutations = Mutations(module.graph)
        # A node is a `Value`, a number that is known by now, or a list of those.
        self.values: dict[fx.Node, Any] = {}
        self.reads_memory = any(
            "as_strided" in op_name(node) and STAYS_INSIDE not in node.meta
            for node in module.graph.nodes
        )
        self.scalars = ScalarOperands(self.main, metadata, self.values)

    def run(self, misaligned: Collection[int]) -> EntryFunction:
        graph = self.module.graph
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            is_aligned = may_be_aligned(traced_value(node)) and position not in misaligned
            self.values[node] = self.main.add_argument(traced_value(node), is_aligned)
        with ir.InsertionPoint(self.main.block):
            for node, location in self.locations.items():
                with location:
                    self._visit(node)
        return self.main

    def _visit(self, node: fx.Node) -> None:
        traced = traced_value(node)
        if isinstance(traced, SYMBOLIC) and (number := self.metadata.number(traced)) is not None:
            self.values[node] = number
        elif node.op != "placeholder" and (formula := SizeFormula.of(traced, self.metadata)):
            self.values[node] = self.main.add_formula(formula)
        elif node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.module)
            self.values[node] = self.main.add_extra(constant)
        elif node in self.mutations.copies:
            self.values[node] = self._look_up(node.args[1])
        elif node.op == "call_function":
            self.values[node] = self._call(node)
        elif node.op == "output":
            results = [*map(self._result, flatten(node.args[0]))]
            self.mutations.write_back(self.main, self.values, self.locations)
            self.main.finish(results)

    def _look_up(self, arguments: Any) -> Any:
        return fx.node.map_arg(arguments, self.values.__getitem__)

    def _result(self, given: Any) -> ir.Value:
        item = self._look_up(given)
        if isinstance(item, Size) and (
            formula := SizeFormula.of(traced_value(given), self.metadata)
        ):
            item = self.main.add_formula(formula)
        return (item if isinstance(item, Value) else self.main.add_extra(item)).in_memory()

    def _call(self, node: fx.Node) -> Any:
        arguments, keywords = self._look_up(node.args), self._look_up(node.kwargs)
        if node.target is operator.getitem and isinstance(arguments[0], list):
            return arguments[0][arguments[1]]
        if node.target is aten._assert_scalar.default and arguments[0] is True:
            return None
        try:
            generated = self._generate(node, arguments)
            if not (self.library_calls and is_only_for_gpus(node.target)):
                return generated
            called = self._call_library(node, arguments, keywords, _ONLY_ON_GPU)
            return _by_device(called, generated)
        except Declined as refusal:
            result = self._call_library(node, arguments, keywords, str(refusal))
        except NotFixed as need:
            if need.is_worth_it or not self.library_calls:
                raise
            result = self._call_library(node, arguments, keywords, str(need))
        if (known := self.scalars.constant_on_host(node, arguments)) is not None:
            result.tensor = known
        return result

    def _generate(self, node: fx.Node, arguments: Any) -> Any:
        if not has_decomposition(node.target) and node.target not in _BY_MEMORY:
            raise Declined(library_ops.reason_not_generated(node))
        decline_fp8_arithmetic(node)
        traced = flatten(traced_value(node))
        # A backward op gives None for each gradient that is not wanted. A rule needs the first.
        wanted = [traced[0], *list(_used_results(node, traced_value(node)))[1:]] if traced else []
        layouts = {i: self._layout(item) for i, item in enumerate(wanted) if item is not None}
        places = {i: self._place(node, traced[i], layout) for i, layout in layouts.items()}
        if (known := known_scalar(node, arguments)) is not None:
            tensors = {0: known}
        elif node.target is aten.as_strided.default:
            tensors = {0: self._strided(node, layouts[0], *places[0])}
        elif node.target is aten.as_strided_scatter.default:
            tensors = {0: self._strided_scatter(node, layouts[0], arguments)}
        else:
            operands = fx.node.map_aggregate(self.scalars.arguments_of(node), self._operand)
            tensors = decompose(node.target, layouts, *operands, **_settings(node, arguments))
        if ALWAYS_ROUNDED in node.meta:
            tensors[0] = tensors[0].widened().to(layouts[0].dtype)
        if isinstance(scatter := tensors.get(0), Scatter):
            return self._scatter(node, scatter, arguments[0], layouts[0])
        values: list[Value | None] = [None] * len(traced)
        here = ir.Location.current
        for i, (base, offset) in places.items():
            values[i] = Value(
                traced[i], layouts[i], tensors[i], base=base, offset=offset, location=here
            )
        return values if isinstance(traced_value(node), list | tuple) else values[0]

    def _scatter(self, node: fx.Node, scatter: Scatter, old: Value, layout: Layout) -> Value:
        traced = traced_value(node)
        assert old.tensor is not None
        scatter = replace(scatter, picks=within(scatter.picks, scatter.updates.shape, layout.shape))
        if scatter.adds and layout.dtype in FLOATS_16 and self.metadata.device.type == "cpu":
            # Eager rounds once here, but after each update on a GPU.
            wide = Value(None, replace(layout, dtype=torch.float32), old.tensor.to(torch.float32))
            scatter = replace(scatter, updates=scatter.updates.to(torch.float32))
            total = Tensor(layout.shape, torch.float32, scatter.into(wide.in_memory()))
            return Value(traced, layout, total.to(layout.dtype), location=ir.Location.current)
        if not self.mutations.claim_in_place(node):
            if not layout.is_dense:
                raise Declined("its result is part of a larger buffer")
            copy = Value(traced, layout, old.tensor)
            return Value.of_stored(traced, layout, scatter.into(copy.in_memory()))
        new = Value.of_stored(traced, old.layout, scatter.into(old.in_memory()), old.alignment)
        # Tracing gave the result a dense layout, and later views are relative to that.
        return new if old.layout == layout else Value(traced, layout, new.tensor)

    def _layout(self, traced: Any) -> Layout:
        layout = self.metadata.layout(traced)
        if layout is None:
            raise Declined(f"its result is {self._describe(traced)}")
        return layout

    def _operand(self, item: Any) -> Any:
        if isinstance(item, complex):
            raise Declined("an operand is complex")
        if not isinstance(item, Value):
            return item
        if item.tensor is None:
            raise Declined(f"an operand is {self._describe(item.traced)}")
        return item.tensor

    def _describe(self, traced: Any) -> str:
        if not isinstance(traced, torch.Tensor):
            return "a Python value that is known only at run time"
        if traced.device != self.metadata.device:
            return f"on {traced.device}, and the kernels run on {self.metadata.device}"
        if any(self.metadata.number(size) is None for size in traced.shape):
            return "of a size that depends on the data"
        return f"a tensor that kernels cannot read ({traced.dtype}, {traced.layout})"

    def _place(self, node: fx.Node, traced: Any, layout: Layout) -> tuple[Value | None, int]:
        """The value whose memory a result shares, and where in it the result starts."""
        if not library_ops.is_view(node):
            is_whole = layout.is_dense and self.metadata.number(traced.storage_offset()) == 0
            # What lies around the elements is not kept, so nothing may be able to look there.
            if not is_whole and (self.reads_memory or not layout.is_nested):
                raise Declined("its result is part of a larger buffer")
            return None, 0
        base = self._look_up(node.args[0]).root
        if base.layout is None or base.layout.dtype != layout.dtype:
            raise Declined("it views memory of another dtype")
        offset = self.metadata.offset(traced, base.traced)
        if offset is None or offset < 0:
            raise Declined("where the view starts is known only at run time")
        return base, offset

    def _strided(self, node: fx.Node, layout: Layout, base: Value | None, offset: int) -> Tensor:
        """`as_strided` is defined by memory, so its operand has to be there."""
        assert base is not None and base.layout is not None
        is_relative = len(node.args) < 4 or node.args[3] is None
        if not is_relative and not library_ops.has_known_offset(node):
            raise Declined("it may reach any part of an argument's storage")
        if offset + layout.extent > base.layout.extent:
            raise Declined("it reaches beyond its operand")
        return Tensor(layout.shape, layout.dtype, base.alias(layout, offset))

    def _strided_scatter(self, node: fx.Node, whole: Layout, arguments: Any) -> Tensor:
        old, new, shape, strides = arguments[:4]
        offset = (arguments[4] or 0) if len(arguments) > 4 else 0
        is_static = all(isinstance(number, int) for number in (*shape, *strides, offset))
        is_placed = old.layout == whole and library_ops.has_known_offset(node.all_input_nodes[0])
        if not is_static or not is_placed:
            raise Declined("it may reach any part of an argument's storage")
        part = Layout(whole.dtype, tuple(shape), tuple(strides))
        if not part.numel or not part.is_nested or offset + part.extent > whole.extent:
            raise Declined("its elements overlap, or lie beyond its operand")
        return overwritten(
            self._operand(old), whole, self._operand(new).to(whole.dtype), part, offset
        )

    def _call_library(self, node: fx.Node, arguments: Any, keywords: Any, reason: str) -> Any:
        in_place = self.mutations.claim_in_place(node)
        target = in_place or node.target
        name = library_ops.function_name(target)
        if name is None:
            name, arguments = "operator.call", (target, *arguments)
        traced = traced_value(node)
        # Tracing mispredicts the strides or dtypes of some rarer ops. So a result that nothing
        # reads is returned as it comes.
        is_trusted = in_place or library_ops.is_common(node) or is_only_for_gpus(node.target)
        results = list(_used_results(node, traced, counts_returning=bool(is_trusted)))
        # The runtime hands over a lone opaque result whole, even if it is a list.
        is_whole = len(results) == 1 and self.metadata.layout(results[0]) is None
        flags = [MUTATES, BORROWS] if in_place else library_ops.effect_flags(node)
        values = self.main.call_library(
            name,
            arguments,
            keywords,
            results,
            reason=reason,
            flags=flags,
            aligned=not library_ops.is_view(node) and MUTATES not in flags,
        )
        return values[0] if is_whole else _nest(traced, iter(values))


def _by_device(called: Any, generated: Any) -> Any:
    """The side that a target does not take is dead code there."""
    if isinstance(generated, list):
        return [*map(_by_device, called, generated)]
    if generated is None or called.stored is None or called.layout != generated.layout:
        return generated
    shape, dtype = generated.tensor.shape, generated.tensor.dtype
    in_memory = (Tensor(shape, dtype, each.in_memory()) for each in (called, generated))
    stored = by_device(*in_memory, is_for_speed=True).builtin
    tensor = by_device(called.tensor, generated.tensor, is_for_speed=True)
    return replace(generated, tensor=tensor, stored=stored)


def _settings(node: fx.Node, arguments: Any) -> dict[str, Any]:
    """The keywords that an op's decomposition takes beside the op's own."""
    if node.target is KEPT_ATTENTION:
        return {"query_order": arguments[0].layout.order}
    if node.target in BAGS:
        return bag_settings(node)
    return {"tf32": allows_tf32(node)} if is_matmul(node) else batch_norm_settings(node)


def _used_results(node: fx.Node, traced: Any, counts_returning: bool = True) -> Iterator[Any]:
    """The traced results, flattened. Unused ones are None: what real kernels give for those often
    differs from what was traced."""

    def is_read(value: fx.Node) -> bool:
        return counts_returning or any(user.op != "output" for user in value.users)

    if not isinstance(traced, list | tuple):
        yield traced if is_read(node) else None
        return
    users = [user for user in node.users if user.target is not operator.getitem or is_read(user)]
    picked = {user.args[1] if user.target is operator.getitem else None for user in users}
    for position, part in enumerate(traced):
        is_used = not picked.isdisjoint((None, position, position - len(traced)))
        yield from (leaf if is_used else None for leaf in flatten(part))


def _nest(traced: Any, leaves: Iterator[Value]) -> Any:
    if isinstance(traced, list | tuple):
        return [_nest(part, leaves) for part in traced]
    return next(leaves)
