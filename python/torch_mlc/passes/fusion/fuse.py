"""Outlines each fusion group as a kernel."""

import hashlib
from dataclasses import dataclass

from torch_mlir import ir

from mlc_dialects import DomainAttr
from torch_mlc.analysis.kernel.placement import Order
from torch_mlc.analysis.memory import is_in_memory, memory_root
from torch_mlc.analysis.operands import through_views
from torch_mlc.indexing import ZERO, Expr, dense_strides, identity_index, linearize, product
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import buffer_attr, dtype_of, set_argument_specs, set_result_specs
from torch_mlc.ir.casts import keep_rounding
from torch_mlc.ir.graph_builder import empty_tensor, materialize
from torch_mlc.ir.library import BORROWS, MUTATES, STARTS
from torch_mlc.ir.locations import origins
from torch_mlc.ir.maps import map_attr
from torch_mlc.ir.module import (
    DOMAIN,
    HOLDS_BACK,
    INDEPENDENT,
    NODES,
    ORDER,
    REFUSALS,
    RUN,
    SETTLED,
    TIED,
    WRITTEN,
    callee_name,
    entry_function,
    functions,
    size_arguments,
)
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import (
    body,
    clone,
    erase,
    is_unused,
    operations,
    produced_by,
    producer,
    used_values,
    users,
)
from torch_mlc.ir.symbols import size_symbols
from torch_mlc.passes.fusion.groups import FusionGroups
from torch_mlc.passes.fusion.layouts import change_layouts
from torch_mlc.passes.fusion.naming import describe, location_of
from torch_mlc.passes.fusion.nodes import Node
from torch_mlc.passes.fusion.pdl_safe_inputs import (
    holding_back,
    independent_matmuls,
    pdl_safe_inputs,
    with_matmuls_together,
)
from torch_mlc.passes.fusion.stray_sums import expand_stray_sums
from torch_mlc.plan import TensorSpec
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class Fuse(TargetPass):
    """Groups ops into kernels, so that the entry function only calls.

        %e = linalg.generic ins(%x) { math.exp }
        %s = linalg.generic ins(%e) { reduction }     ->   %m = call @reduce_exp_3f2a1c(%x)
        %m = mlc.materialize(%s)

    On a GPU, a value gets another layout, or a copy in one, if the cost model then finds the
    kernels that write and read it faster.

    A kernel records its domain, and the order in which each anchor is laid onto it. Identical
    kernels share one function. A call lists, in `mlc.refusals`, the producers that it did not join,
    and why.
    A GEMV lists, in `mlc.settled`, the inputs that no running kernel can change.
    A matmul is `mlc.independent` if that holds for all of its inputs. One that fills the SMs
    unevenly is marked `mlc.holds_back`.
    """

    name = "mlc-fuse"

    def run_for(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)
        _store_results_early(entry)
        groups = _groups_of(module, target)
        if target.is_gpu and change_layouts(groups, target):
            groups = _groups_of(module, target)
        _Outliner(module, entry, groups).run()


def _groups_of(module: ir.Module, target: Target) -> FusionGroups:
    while expand_stray_sums(
        groups := FusionGroups(entry_function(module), functions(module), target)
    ):
        pass
    return groups


def _store_results_early(entry: ir.Operation) -> None:
    """A kernel runs where its last op stood. Were all results stored at the end, what they are
    computed from would stay alive until then: in a backward pass, every saved activation."""
    ops = operations(body(entry))
    positions = {op: position for position, op in enumerate(ops)}
    for result in ops[-1].operands:
        if (op := produced_by(memory_root(result), "mlc.materialize")) is not None:
            sources = [source for value in op.operands if (source := producer(value)) is not None]
            if sources and all(source.name != "mlc.materialize" for source in sources):
                op.move_after(max(sources, key=positions.__getitem__))


class _Outliner:
    def __init__(self, module: ir.Module, entry: ir.Operation, groups: FusionGroups) -> None:
        self.module, self.groups = module, groups
        self.ops = operations(body(entry))
        self.sizes = size_arguments(entry)
        self.callees = functions(module)
        self.names = {name.rpartition("_")[2]: name for name in self.callees}
        # Values of the old function, and what stands for them in the new.
        self.current: dict[ir.Value, ir.Value] = {}
        self._kernel_of: dict[ir.Value, str] = {}
        self.copies: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        schedule = with_matmuls_together(self.groups.schedule())
        stored = self._stored_values(schedule)
        self.copies = self._stored_copies(schedule, stored)
        stored -= self.copies.keys()
        self.nodes = {value: _traced_node(value) for value in stored}
        self.pdl_safe = pdl_safe_inputs(schedule, self.groups.shapes)
        # Calls are moved around collectives later.
        is_final = not any(STARTS in callee.attributes for callee in self.callees.values())
        self.independent = independent_matmuls(schedule if is_final else ())
        self.holding_back = holding_back(schedule, self.independent)
        for value in stored:
            keep_rounding(value)
        *old, final = self.ops
        with ir.InsertionPoint(final):
            for node in schedule:
                if node.call is not None:
                    for operand in node.call.operands:
                        self._resolve(operand)
                    clone(node.call, self.current)
                else:
                    anchors = sorted(node.anchors, key=lambda anchor: not anchor.scatters)
                    self._call_kernel(node, [a.value for a in anchors if a.value in stored])
            for position, operand in enumerate(final.operands):
                final.operands[position] = self._resolve(operand)
        for op in reversed(old):
            if is_unused(op):
                erase(op)

    def _stored_values(self, schedule: list[Node]) -> set[ir.Value]:
        needed = list(self.ops[-1].operands)
        for node in schedule:
            own = {anchor.value for anchor in node.anchors}
            reads = [value for anchor in node.anchors for value, _ in anchor.reads]
            reads += [named(write).source for write in node.writes]
            needed += [value for value in reads if value not in own]
            needed += [anchor.value for anchor in node.anchors if anchor.scatters]
            needed += node.call.operands if node.call is not None else []
        return {memory_root(value) for value in needed} & self.groups.anchors.keys()

    def _stored_copies(
        self, schedule: list[Node], stored: set[ir.Value]
    ) -> dict[ir.Value, ir.Value]:
        """Values that a kernel also stores as an `mlc.materialize`, which can stand for them."""
        changing = {named(op).destination for op in self.ops if op.name == "mlc.scatter"}
        for call in (node.call for node in schedule if node.call is not None):
            flags = self.callees[callee_name(call)].attributes
            if BORROWS not in flags or MUTATES in flags:
                changing.update(map(memory_root, call.operands))
        returned = set(map(memory_root, self.ops[-1].operands))
        copies, strides = dict[ir.Value, ir.Value](), self.groups.strides
        for node in schedule:
            own = [anchor.value for anchor in node.anchors if anchor.value in stored]
            first: dict[tuple[ir.Value, Expr], ir.Value] = {}
            # Two results never share memory, so it is the others that give way.
            for copy in sorted(own, key=lambda value: value not in returned):
                if copy in changing or (contents := self._contents(copy)) is None:
                    continue
                if first.setdefault(contents, copy) != copy and copy not in returned:
                    copies[copy] = first[contents]
                elif (value := contents[0]) in own and not is_in_memory(value):
                    # Of several, that in whose layout the value's readers were planned.
                    is_planned = value in copies and strides[copies[value]] == strides[value]
                    copies[value] = copies[value] if is_planned else copy
        return copies

    def _contents(self, copy: ir.Value) -> tuple[ir.Value, Expr] | None:
        """For an `mlc.materialize` of a value or of a mere reshaping of one, that value, and where
        in the copy each of its elements lies."""
        op, shapes, strides = (
            produced_by(copy, "mlc.materialize"),
            self.groups.shapes,
            self.groups.strides,
        )
        if op is None:
            return None
        point = identity_index(shapes.of(copy))
        own_place = linearize(point, strides[copy])
        levels = list(through_views(named(op).source, point, shapes))
        source, place, guards = next((x for x in levels if x.value in strides), levels[-1])
        if source == named(op).source:
            return source, own_place
        shape = shapes.of(source)
        steps = strides.get(source) or dense_strides(shape)
        is_whole = not guards and product(shape) == product(shapes.of(copy))
        if not is_whole or linearize(place, steps) != own_place:
            return None
        return source, linearize(identity_index(shape), steps)

    def _resolve(self, value: ir.Value) -> ir.Value:
        """An operand for a call. Aliases and constants are copied when first needed."""
        if value in self.copies and value not in self.current:
            copy = self._resolve(self.copies[value])
            if self._is_reshaped(value):
                attributes = {"buffer": buffer_attr(self._spec(value)), "offset": map_attr([ZERO])}
                copy = builder.value("mlc.alias", [copy], value.type, **attributes)
            self.current[value] = copy
        op = producer(value)
        if op is not None and value not in self.current:
            for operand in op.operands:
                self._resolve(operand)
            clone(op, self.current)
        return self.current.get(value, value)

    def _is_reshaped(self, value: ir.Value) -> bool:
        copy = self.copies[value]
        return copy.type != value.type or (
            named(copy.owner.operation).source != value
            and self.groups.strides[copy] != self.groups.strides[value]
        )

    def _spec(self, value: ir.Value) -> TensorSpec:
        if value in self.copies and not self._is_reshaped(value):
            value = self.copies[value]
        if value in self.groups.specs:
            return self.groups.specs[value]
        shape, strides = self.groups.shapes.of(value), self.groups.strides[value]
        return TensorSpec(dtype_of(value.type.element_type), shape, strides)

    def _call_kernel(self, node: Node, results: list[ir.Value]) -> None:
        ops = _in_order_of_use(node) + node.writes
        own = {anchor.value for anchor in node.anchors}
        read = {value for anchor in node.anchors for value, _ in anchor.reads}
        read.update(value for write in node.writes for value in write.operands)
        inputs = list(dict.fromkeys(v for op in ops for v in used_values(op) if v in read - own))
        location = location_of(ops)
        nodes = [self.nodes[value] for value in results]
        with location:
            kernel = self._build_kernel(node, ops, inputs, results)
            operands = [*map(self._resolve, inputs), *self.sizes]
            name = self._keep_one_copy(kernel)
            call = builder.call(name, operands, [value.type for value in results])
        if refusals := [
            f"{self._kernel_of[v]}: {why}" for v, why in node.refusals if v in self._kernel_of
        ]:
            call.attributes[REFUSALS] = builder.strings_attr(dict.fromkeys(refusals))
        self._kernel_of.update(dict.fromkeys(own, name))
        if any(position >= 0 for position in nodes):
            call.attributes[NODES] = builder.integers_attr(nodes)
        self.current.update(zip(results, call.results, strict=True))

    def _build_kernel(
        self, node: Node, ops: list[ir.Operation], inputs: list[ir.Value], results: list[ir.Value]
    ) -> ir.Operation:
        assert node.placement is not None
        specs = [self._spec(value) for value in (*inputs, *results)]
        arguments = [*inputs, *self.sizes]
        types = [value.type for value in arguments]
        with ir.InsertionPoint(self.module.body):
            kernel = builder.function("kernel", types, [v.type for v in results], private=True)
        block = builder.entry_block(kernel, types)
        set_argument_specs(kernel, [*specs[: len(inputs)], *[None] * len(self.sizes)])
        set_result_specs(kernel, specs[len(inputs) :])
        domain = (node.placement.rows, node.placement.columns)
        symbols = size_symbols(len(self.sizes))
        kernel.attributes[DOMAIN] = DomainAttr.get(map_attr(domain, (), symbols))
        if node.placement.run is not None:
            kernel.attributes[RUN] = builder.integer_attr(node.placement.run)
        if node in self.pdl_safe:
            pdl_safe = [n for n, value in enumerate(inputs) if value in self.pdl_safe[node]]
            kernel.attributes[SETTLED] = builder.integers_attr(pdl_safe)
        for mark, nodes in ((INDEPENDENT, self.independent), (HOLDS_BACK, self.holding_back)):
            if node in nodes:
                kernel.attributes[mark] = ir.UnitAttr.get()
        if written := [inputs.index(named(write).destination) for write in node.writes]:
            kernel.attributes[WRITTEN] = builder.integers_attr(written)
        scatters = filter(None, (produced_by(value, "mlc.scatter") for value in results))
        if tied := [inputs.index(named(scatter).destination) for scatter in scatters]:
            kernel.attributes[TIED] = builder.integers_attr(tied)
        mapping = dict(zip(arguments, block.arguments, strict=True))
        orders = {anchor.value: order for anchor, order in node.placement.orders.items()}
        with ir.InsertionPoint(block):
            if not node.anchors:  # A write that could not join the kernel of its source.
                source = named(node.writes[0]).source
                mapping[source] = _copy_of_input(mapping[source], self._spec(source))
            for op in ops:
                self._copy(op, mapping, orders)
            builder.create("func.return", [mapping[value] for value in results])
        return kernel

    def _copy(
        self, op: ir.Operation, mapping: dict[ir.Value, ir.Value], orders: dict[ir.Value, Order]
    ) -> None:
        for value in used_values(op):
            if value not in mapping:
                self._copy_unread(value, mapping)
        inputs = {result: mapping[result] for result in op.results if result in mapping}
        copy = clone(op, mapping)
        mapping.update(inputs)  # Another kernel computes these results of the same op.
        if any(result in orders for result in op.results):
            entries = [orders.get(result) for result in op.results]
            copy.attributes[ORDER] = ir.ArrayAttr.get(
                [ir.UnitAttr.get() if o is None else builder.integers_attr(o) for o in entries]
            )

    def _copy_unread(self, value: ir.Value, mapping: dict[ir.Value, ir.Value]) -> None:
        """Copies a scalar, or stands in for a tensor of which only the shape is used."""
        if isinstance(value.type, ir.RankedTensorType):
            sizes = [mapping[size] for size in self.sizes]
            mapping[value] = empty_tensor(value.type, self.groups.shapes.of(value), sizes)
        else:
            self._copy(value.owner.operation, mapping, {})

    def _keep_one_copy(self, kernel: ir.Operation) -> str:
        text = kernel.get_asm(use_local_scope=True, assume_verified=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:10]
        if digest in self.names:
            erase(kernel)
        else:
            self.names[digest] = f"{describe(kernel)}_{digest}"
            kernel.attributes["sym_name"] = ir.StringAttr.get(self.names[digest])
        return self.names[digest]


def _in_order_of_use(node: Node) -> list[ir.Operation]:
    """A kernel's ops, in an order that does not depend on which of them other kernels share."""
    pending = {op for anchor in node.anchors for op in anchor.folded}
    ordered: list[ir.Operation] = []

    def visit(op: ir.Operation | None) -> None:
        if op is not None and op in pending:
            pending.remove(op)
            for value in used_values(op):
                visit(producer(value))
            ordered.append(op)

    for anchor in node.anchors:
        visit(anchor.op)
    return ordered


def _traced_node(value: ir.Value) -> int:
    """The position of the traced node whose result this is, or -1 for a step within a node."""
    op = value.owner.operation
    own = set(origins(op.location))
    within = [user for user in users(value) if not own.isdisjoint(origins(user.location))]
    is_result = not within
    if op.name == "mlc.materialize":  # Unless it is only a start, as a scatter's destination is.
        steps = [user for user in within if user.name not in ("mlc.write", "mlc.alias")]
        is_result = len(steps) < len(users(value))
    return own.pop().position if len(own) == 1 and is_result else -1


def _copy_of_input(argument: ir.Value, spec: TensorSpec) -> ir.Value:
    copy = materialize(argument, spec)
    order = sorted(range(len(spec.shape)), key=lambda axis: -spec.strides[axis].hint)
    copy.owner.attributes[ORDER] = ir.ArrayAttr.get([builder.integers_attr(order)])
    return copy
