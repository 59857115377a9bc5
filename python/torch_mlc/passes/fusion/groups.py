"""Which anchors share a kernel, and in what order kernels and library calls run.

Anchors are taken in program order. Each joins the kernels that it reads from, and then kernels
that read the same memory, largest saving first, unless the cost model finds the two faster apart.
Every node has a position in the schedule, and
two merge only if one position lies after all their inputs and before all their users. So a cycle
cannot form, and no search of the graph is needed. Last, a matmul of few rows takes in the
kernel that normalises them, a GEMV is bundled with the kernels around it, and
small kernels are merged.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction

from torch_mlir import ir

from torch_mlc.analysis.accesses import can_fail, scales_of
from torch_mlc.analysis.kernel.anchors import Anchor, find_anchors, reads_aliases
from torch_mlc.analysis.kernel.epilogues import draws_numbers, must_not_check
from torch_mlc.analysis.kernel.gemv import summed_gemvs
from torch_mlc.analysis.kernel.placement import (
    Link,
    Placement,
    Refusal,
    links_among,
    place,
    preferred_orders,
)
from torch_mlc.analysis.kernel.unrolling import epilogue_refusal
from torch_mlc.analysis.memory import memory_root, memory_specs
from torch_mlc.analysis.reductions import combiner_of
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Shape, identity_index, linearize, product
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import callee_name
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, operations
from torch_mlc.passes.fusion.gemv_search import BundleSearch
from torch_mlc.passes.fusion.horizontal import horizontal_groups
from torch_mlc.passes.fusion.merge_costs import MergeCosts
from torch_mlc.passes.fusion.nodes import Node, common_position
from torch_mlc.passes.fusion.prologues import can_precede
from torch_mlc.passes.scheduling.drafts import Drafts
from torch_mlc.targets.description import Target

# Limits on registers, on kernel parameters and on the time that one kernel takes to compile.
_MAX_ANCHORS = 48
_MAX_REDUCTIONS = 12
_MAX_BUFFERS = 96
_MAX_INSTRUCTIONS = 1024
_MAX_SMALL_OPS, _FEW_ANCHORS = 192, 3
_SIBLINGS_TRIED, _DWARFING = 4, 64
_ALIKE = 1 << 22
_SMALL_ELEMENTS, _SMALL_TERMS, _EARLY_ELEMENTS = 1 << 17, 1 << 18, 1 << 22


class FusionGroups:
    def __init__(
        self, function: ir.Operation, callees: Mapping[str, ir.Operation], target: Target
    ) -> None:
        self.shapes = Shapes(function)
        self.specs = memory_specs(function, callees)
        self.strides: dict[ir.Value, Shape] = {v: s.strides for v, s in self.specs.items()}
        self.anchors = {anchor.value: anchor for anchor in find_anchors(function, self.shapes)}
        self._program_order = {anchor: i for i, anchor in enumerate(self.anchors.values())}
        self._preferred = preferred_orders(list(self.anchors.values()), self.strides)
        self._summed = {
            anchor: gemvs
            for anchor in self.anchors.values()
            if target.is_gpu and (gemvs := summed_gemvs(anchor, self.anchors, self.shapes))
        }
        self._nodes: dict[Node, None] = {}
        self._node_of: dict[ir.Value, Node] = {}
        self._readers: dict[ir.Value, list[Anchor | Node]] = defaultdict(list)
        self._siblings: dict[ir.Value, list[Anchor]] = defaultdict(list)
        self._fence: list[Node] = []
        self._since_fence: list[Node] = []
        self._writes_to: dict[ir.Value, list[ir.Operation]] = defaultdict(list)
        self._node_of_write: dict[ir.Operation, Node] = {}
        self._clock = 0
        ops = operations(body(function))
        self._written = {named(op).source for op in ops if op.name == "mlc.write"}
        self.drafts = Drafts(self.specs, self.strides, self.shapes, target)
        self.costs = MergeCosts(self.drafts, self.anchors.values(), ops) if target.is_gpu else None
        for op in ops:
            if op.name == "func.call":
                self._add_call(op, "mlc.mutates" in callees[callee_name(op)].attributes)
            for result in op.results:
                if result in self.anchors:
                    self._add_anchor(self.anchors[result])
        for op in ops:
            if op.name == "mlc.write":
                self._add_write(op)
        returned = set(map(memory_root, ops[-1].operands))
        for node in self.schedule():
            if any(anchor.is_matmul for anchor in node.anchors):
                self._absorb_rows(node, returned)
        self._bundle_gemvs(returned)
        for first, *others in horizontal_groups(self.schedule(), self.drafts, self.shapes):
            for other in others:
                self._try_merge(first, other, is_horizontal=True)
        self._merge_small_kernels()

    def schedule(self) -> list[Node]:
        return sorted(self._nodes, key=lambda node: node.position)

    def _new_node(self, needs: Iterable[ir.Value]) -> Node:
        self._clock += 1
        node = Node(Fraction(self._clock))
        roots = [memory_root(value) for value in needs]
        node.follow([*self._fence, *(self._node_of[v] for v in roots if v in self._node_of)])
        self._nodes[node] = None
        self._since_fence.append(node)
        return node

    def _add_call(self, call: ir.Operation, mutates: bool) -> None:
        node = self._new_node(call.operands)
        node.call = call
        self._node_of.update(dict.fromkeys(call.results, node))
        for operand in call.operands:
            self._readers[memory_root(operand)].append(node)
        if mutates:
            node.follow(other for other in self._since_fence if other in self._nodes)
            self._fence, self._since_fence = [node], []

    def _add_anchor(self, anchor: Anchor) -> None:
        values = list(dict.fromkeys(value for value, _ in anchor.reads))
        node = self._node_of[anchor.value] = self._new_node(values)
        node.anchors, node.placement = [anchor], place([anchor], [], self._preferred)
        values.sort(key=lambda value: -product(self.shapes.of(value)).hint)
        # A matmul that is left on its own would have to be stored in f32.
        for value in sorted(
            values, key=lambda v: not (v in self.anchors and self.anchors[v].is_matmul)
        ):
            if value in self.anchors:
                self._try_merge(self._node_of[value], self._node_of[anchor.value], note=True)
        walked = {value for value, index in anchor.reads if any(i.leaves for i in index)}
        for value in values:
            # The parts of an argument, such as a pack of saved tensors, have nothing in common.
            root = memory_root(value)
            siblings = self._siblings[value if isinstance(root, ir.BlockArgument) else root]
            # Sharing a small operand, such as a bias or a scalar, saves nothing.
            size = product(self.shapes.of(value)).hint if value in walked else 1
            if 2 * size > max(product(anchor.space).hint, 2) or anchor.is_matmul:
                for other in siblings[: -_SIBLINGS_TRIED - 1 : -1]:
                    if not _dwarfs(self._node_of[other.value], anchor):
                        self._try_merge(self._node_of[other.value], self._node_of[anchor.value])
            self._readers[root].append(anchor)
            siblings.append(anchor)

    def _add_write(self, write: ir.Operation) -> None:
        source, destination = write.operands
        root = memory_root(destination)
        if source not in self.anchors or source not in self.specs:
            raise error_at(write, "the source of 'mlc.write' must be an 'mlc.materialize'")
        if not isinstance(root, ir.BlockArgument):
            raise error_at(write, "the destination of 'mlc.write' must be part of an argument")
        node = self._new_node([source])
        readers = self._readers[root]
        node.follow(r if isinstance(r, Node) else self._node_of[r.value] for r in readers)
        node.follow(self._node_of_write[earlier] for earlier in self._writes_to[root])
        self._writes_to[root].append(write)
        self._node_of_write[write] = node
        anchor = self.anchors[source]
        node.writes = [write]
        node.placement = Placement(product(anchor.shape), product([]), {})
        self._try_merge(self._node_of[source], node, note=True)

    def _absorb_rows(self, node: Node, returned: set[ir.Value]) -> None:
        """Every block of a matmul of few rows can afford to normalise them itself."""
        for source in sorted(node.inputs, key=lambda other: other.position):
            anchors, rows = source.anchors + node.anchors, source.placement
            if (
                rows is not None
                and source.users == {node}
                and not (source.writes or node.writes)
                and returned.isdisjoint(anchor.value for anchor in source.anchors)
                and can_precede(rows, node.anchors)
                and not reads_aliases(anchors)
            ):
                assert node.placement is not None
                orders = {**rows.orders, **node.placement.orders}
                node.anchors, node.placement = anchors, replace(node.placement, orders=orders)
                node.refusals = source.refusals
                self._take_over(node, source)
                return

    def _bundle_gemvs(self, returned: set[ir.Value]) -> None:
        kept = returned | {named(write).source for write in self._node_of_write}
        summed = {gemv for gemvs in self._summed.values() for gemv in gemvs}
        search = BundleSearch(
            self.shapes, self._preferred, self.strides, self._readers, kept, summed
        )
        for node in self.schedule():
            if node in self._nodes and (found := search.around(node, self._node_of)):
                nodes, node.placement = found
                node.refusals = min(nodes, key=lambda other: other.position).refusals
                node.position = common_position(nodes)
                node.anchors = sorted(node.placement.orders, key=self._program_order.__getitem__)
                for other in nodes[1:]:
                    self._take_over(node, other)

    def _merge_small_kernels(self) -> None:
        """A small kernel costs its launch and little else, so independent ones share a launch.
        Those that read only arguments can all run at the start, and are kept apart."""
        recent: dict[tuple[bool, bool], list[Node]] = defaultdict(list)
        for node in self.schedule():
            is_early, reduces = not node.inputs, any(anchor.reduces for anchor in node.anchors)
            most = _SMALL_TERMS if reduces else _EARLY_ELEMENTS if is_early else _SMALL_ELEMENTS
            if not _is_small([node], most):
                continue
            for other in recent[is_early, reduces][: -_SIBLINGS_TRIED - 1 : -1]:
                if node in self._nodes and _is_small([other, node], most):
                    self._try_merge(other, node)
            if node in self._nodes:
                recent[is_early, reduces].append(node)

    def _try_merge(
        self, first: Node, second: Node, *, note: bool = False, is_horizontal: bool = False
    ) -> None:
        if first is second:
            return
        try:
            position = common_position((first, second))
            anchors = sorted(first.anchors + second.anchors, key=self._program_order.__getitem__)
            if not is_horizontal:  # A batch has limits of its own.
                _check_limits(anchors)
            if len({self._is_k_major(a) for a in anchors if a.is_matmul}) > 1:
                raise Refusal("the right operands of their matmuls lie different ways in memory")
            if any(a in self._summed for a in anchors) and any(a.reduces for a in anchors):
                raise Refusal("a sum of GEMVs is left to their own kernel")
            has_matmul = any(anchor.is_matmul for anchor in anchors)
            if not has_matmul and any(anchor.sums_bands for anchor in anchors):
                raise Refusal("only a matmul's kernel sums bands")
            if reads_aliases(anchors):
                raise Refusal("one reads the other's memory through an alias")
            writes = first.writes + second.writes
            links = links_among(anchors) + self._write_hazards(anchors, writes)
            placement = place(anchors, links, self._preferred)
            _check_single_writer(placement, [a for a in anchors if a.value in self._written])
            if has_matmul and (reason := epilogue_refusal(anchors, self.shapes)):
                raise Refusal(reason)
            if self.costs and not is_horizontal:
                self.costs.check(anchors, placement, (first, second))
        except Refusal as refusal:
            if note and first.anchors:
                second.refusals.append((first.anchors[-1].value, str(refusal)))
            return
        first.position, first.anchors, first.writes = position, anchors, writes
        first.placement, first.refusals = placement, first.refusals + second.refusals
        self._take_over(first, second)

    def _is_k_major(self, matmul: Anchor) -> bool:
        *_, column, k = identity_index(matmul.space)
        scales = {each.type.element_type for each in scales_of(matmul.op)}
        factors = [read for read in matmul.reads if read[0].type.element_type not in scales]
        offsets = [linearize(index, self.strides[value]) for value, index in factors]
        return all(not (o - k).depends_on(k) for o in offsets if o.depends_on(column))

    def _take_over(self, first: Node, second: Node) -> None:
        self._node_of.update((anchor.value, first) for anchor in second.anchors)
        self._node_of_write.update(dict.fromkeys(second.writes, first))
        del self._nodes[second]
        for node in second.inputs:
            node.users.discard(second)
        first.follow(second.inputs)
        for node in second.users:
            node.inputs.discard(second)
            node.follow([first])

    def _write_hazards(self, anchors: list[Anchor], writes: list[ir.Operation]) -> list[Link]:
        """A kernel may overwrite memory that it reads only if each element is read at the point
        that writes it: the same rule as for reading the written value itself."""
        links, reads = [], defaultdict(list)
        for anchor in anchors if writes else ():
            for value, index in anchor.reads:
                reads[memory_root(value)].append((anchor, value, index))
        for source, destination in (write.operands for write in writes):
            for anchor, value, index in reads[memory_root(destination)]:
                if value != destination:
                    raise Refusal("it overwrites memory that the other reads")
                links.append(Link(anchor, self.anchors[source], index))
        if len({memory_root(named(write).destination) for write in writes}) < len(writes):
            raise Refusal("both write to one argument")
        return links


def _is_small(nodes: list[Node], most: int) -> bool:
    """Every thread of a shared kernel computes every anchor, so the largest sets the cost."""
    sizes = []
    for node in nodes:
        if node.placement is None or node.placement.run is not None:
            return False
        if not node.anchors or any(_runs_in_order(a) or a.is_matmul for a in node.anchors):
            return False
        # What follows a reduction, once for each row, costs next to nothing.
        rows = node.placement.rows if node.placement.columns != 1 else None
        sizes += [size for a in node.anchors if (size := product(a.space)) != rows]
    ops = sum(len(anchor.folded) for node in nodes for anchor in node.anchors)
    if ops > _MAX_SMALL_OPS or not all(size.low > 0 for size in sizes):
        return False
    # So few are bound by latency, as the rotation of queries is beside the writes to a cache.
    if len(sizes) <= _FEW_ANCHORS and any(a.scatters for node in nodes for a in node.anchors):
        return max(size.hint for size in sizes) <= most
    # Nothing is wasted among those of one size, so more of them gain by sharing a launch.
    return len(sizes) * max(size.hint for size in sizes) <= max(most, _ALIKE * (len({*sizes}) == 1))


def _dwarfs(node: Node, anchor: Anchor) -> bool:
    """Whether all the threads of a large pointwise kernel would carry the code of a small one."""
    if node.placement is None or node.placement.columns != 1:
        return False
    return node.placement.rows.hint > _SMALL_ELEMENTS + _DWARFING * product(anchor.space).hint


def _runs_in_order(anchor: Anchor) -> bool:
    return anchor.scans or (anchor.reduces and combiner_of(anchor.value) is None)


def _check_limits(anchors: list[Anchor]) -> None:
    buffers = {value for anchor in anchors for value, _ in anchor.reads}
    if (
        len(anchors) > _MAX_ANCHORS
        or len(buffers) > _MAX_BUFFERS
        or sum(anchor.reduces for anchor in anchors) > _MAX_REDUCTIONS
        or sum(anchor.instructions for anchor in anchors) > _MAX_INSTRUCTIONS
    ):
        raise Refusal("the kernel would be too large")
    if any(anchor.is_matmul and must_not_check(anchor.space) for anchor in anchors):
        folded = [op for anchor in anchors for op in anchor.folded]
        if any(map(can_fail, folded)):
            raise Refusal("checking an index would slow a large matmul down")
        if any(map(draws_numbers, folded)):
            raise Refusal("drawing random numbers would slow a large matmul down")


def _check_single_writer(placement: Placement, written: list[Anchor]) -> None:
    # Every thread of a row reads a row's value, so one could overwrite it before another has.
    if placement.columns != 1 and any(placement.is_per_row(anchor) for anchor in written):
        raise Refusal("a value that a whole row of threads reads would be overwritten")
