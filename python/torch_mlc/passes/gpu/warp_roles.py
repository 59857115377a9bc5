"""Distributes a pipelined matmul, whose warps have different roles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch_mlir import ir

from torch_mlc.indexing import ZERO, Expr, variable
from torch_mlc.ir import builder
from torch_mlc.ir.dot_schedule import WARPGROUP, DotSchedule
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.instructions import FMA, MMA, WGMMA
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import attributes_of, body, nested_operations, operations
from torch_mlc.ir.role_constants import sink_constants
from torch_mlc.ir.schedule import WARP, WARP_ROWS, ThreadLayout
from torch_mlc.ir.shared_memory import shared_buffer
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.thread import Thread
from torch_mlc.passes.gpu.band_sums import store_sums
from torch_mlc.passes.gpu.bit_fields import field_of
from torch_mlc.passes.gpu.block import Block
from torch_mlc.passes.gpu.distributor import GpuDistributor
from torch_mlc.passes.gpu.mma import Dot, read_units
from torch_mlc.passes.gpu.rare_selects import select_if_needed
from torch_mlc.passes.gpu.role_checks import check_roles, field, threads_of
from torch_mlc.passes.gpu.stage_buffers import Boxes, Ring, copy_tile, store_tile
from torch_mlc.passes.gpu.warps import WarpScratch, synchronize_warp

_ALONE = ThreadLayout((1, 1), (1, 1), (1, 1))
_SHARED_OPS = (
    "affine.apply",
    "arith.constant",
    "mlc.barriers",
    "mlc.block_count",
    "mlc.block_id",
    "mlc.ring",
    "mlc.role",
)


def roles_of(program: ir.Operation) -> list[ir.Operation]:
    roles = [op for op in operations(body(program)) if op.name == "mlc.role"]
    if len(roles) != 2:
        raise error_at(program, "expected two roles: run mlc-pipeline-dots first")
    for role, first in zip(roles, (0, threads_of(roles[0])), strict=True):
        if field(role, "first") != first:
            raise error_at(role, f"roles must adjoin, so this one must start at thread {first}")
    return roles


def _is_beside_dots(op: ir.Operation) -> bool:
    """Whether it is in a loop over the keys."""
    is_in_loop = op.parent.name == "scf.for"
    return is_in_loop and any(each.name == "mlc.held_dot" for each in operations(op.block))


class RoleDistributor(GpuDistributor):
    """`thread` follows the layout of the op at hand. The other positions are within a role."""

    def __init__(
        self, kernel: ir.Operation, schedule: DotSchedule, thread_id: ir.Value, block_id: ir.Value
    ) -> None:
        thread = Thread(_ALONE, None)
        super().__init__(thread, block_id, Block(kernel, thread, 1))
        self._kernel, self._schedule, self._thread_id = kernel, schedule, thread_id
        self._rings: dict[ir.Value, Ring] = {}
        self._holders: dict[ThreadLayout, Thread] = {}
        self._release_to_tma: set[ir.Value] = set()
        """The barriers at which stages that ordinary loads have read go back to TMA."""
        self._member = self._warp = self._team = ZERO
        self._rank = self._define(
            "rank", 2, builder.value("arith.remui", [block_id, self._number(2)])
        )
        self._setup = builder.only_if(builder.compare("eq", thread_id, self._number(0)))

    def lower_program(self, program: ir.Operation, arguments: Sequence[ir.Value]) -> None:
        self._bind_arguments(program, arguments)
        roles, is_cluster = roles_of(program), self._schedule.cluster > 1
        sink_constants(program)
        check_roles(program, *roles)
        for op in operations(body(program))[:-1]:
            if op.name not in _SHARED_OPS:
                raise error_at(op, f"'{op.name}' must be inside a role")
            if op not in roles:
                self.lower(op)
        self._scratch = WarpScratch(self._kernel, roles[0])
        has_boxes = bool(find_operations(roles[1], ["mlc.fill_box"]))
        reads_stages = find_operations(program, ["mlc.staged_units"])
        if has_boxes and (reads_stages or not self._schedule.unit.is_asynchronous):
            self._release_to_tma = {
                named(w).barriers for w in find_operations(roles[1], ["mlc.wait"])
            }
        if is_cluster or has_boxes:
            with self._setup:
                builder.create("nvvm.fence.mbarrier.init")
        # The fence has published the barriers. A releasing arrival would also wait for memory.
        meeting = ("nvvm.cluster.arrive.relaxed", "nvvm.cluster.wait")
        for name in meeting if is_cluster else ("gpu.barrier",):
            builder.create(name)
        # ptxas keeps a value in uniform registers, as wgmma needs, only if it came from one lane.
        warp = self._from_first_lane(
            builder.value("arith.divui", [self._thread_id, self._number(WARP)])
        )
        is_first = builder.compare("ult", warp, self._number(threads_of(roles[0]) // WARP))
        branch = builder.create("scf.if", [is_first], regions=2)
        for region, role in enumerate(roles):
            with ir.InsertionPoint(builder.entry_block(branch, region=region)):
                with self.thread.indices.scope(), role.location:
                    self._role(role, warp, "decrease" if region else "increase")
                builder.create("scf.yield")

    def lower(self, op: ir.Operation) -> None:
        tiles = (
            v.type for v in (*op.results, *op.operands) if isinstance(v.type, ir.RankedTensorType)
        )
        if (layout := next(map(ThreadLayout.of, tiles), None)) in self._holders:
            self.thread = self._holders[layout]
            self.block = Block(self._kernel, self.thread, 1)
        if op.name not in _RULES:
            super().lower(op)
            return
        with op.location:
            if (result := _RULES[op.name](self, op)) is not None:
                self.values[op.result] = result

    def _elementwise(self, op: ir.Operation) -> list[ir.Value]:
        is_for_scores = op.name == "arith.select" and _is_beside_dots(op)
        found = select_if_needed(op, self.thread) if is_for_scores else None
        return super()._elementwise(op) if found is None else [found]

    def _block_count(self, op: ir.Operation) -> None:
        step, along_x = field(op, "step"), ir.Attribute.parse("#gpu<dim x>")
        count = builder.value("gpu.grid_dim", [], op.result.type, dimension=along_x)
        steps = builder.value("arith.divui", [count, self._number(step)])
        more = builder.value("arith.subi", [steps, self._number(1)])
        more_steps = self._define("grid", field(op, "limit") // step, more)
        self.thread.exprs[op.result] = (more_steps + 1) * step

    def _role(self, role: ir.Operation, warp: ir.Value, trade: str) -> None:
        first, threads, teams = (field(role, name) for name in ("first", "threads", "teams"))
        if registers := field(role, "registers"):
            attributes = {
                "action": ir.Attribute.parse(f"#nvvm<action {trade}>"),
                "regCount": ir.IntegerAttr.get(builder.integer_type(32), registers),
            }
            builder.create("nvvm.setmaxregister", attributes=attributes)
        own = builder.value("arith.subi", [self._thread_id, self._number(first)])
        warps = max(threads // WARP, 1)
        self._warp_id = builder.value("arith.subi", [warp, self._number(first // WARP)])
        number = self._define("warp", warps * teams, self._warp_id)
        self._warp, self._team = number % warps, number // warps
        self._member = self._define("member", threads * teams, own) % threads
        self.thread.exprs[body(role).arguments[0]] = self._team
        self.thread = self.thread.renumbered(own)
        types = (result.type for op in nested_operations(role) for result in op.results)
        layouts = dict.fromkeys(
            ThreadLayout.of(t) for t in types if isinstance(t, ir.RankedTensorType)
        )
        self._holders = {layout: self.thread.in_layout(layout) for layout in layouts if layout}
        with self._elected() if threads == 1 else nullcontext():
            self._lower_block(body(role))

    @contextmanager
    def _elected(self) -> Iterator[None]:
        """One thread of the role. Chosen in any other way, ptxas cannot tell that it is alone."""
        with builder.only_if(builder.compare("eq", self._warp_id, self._number(0))):
            is_leader = builder.value("nvvm.elect.sync", [], builder.integer_type(1))
            with builder.only_if(is_leader), self.thread.indices.scope():
                yield

    def _number(self, number: int) -> ir.Value:
        return builder.constant(ir.IndexType.get(), number)

    def _define(self, name: str, extent: int, value: ir.Value) -> Expr:
        defined = variable(name, extent)
        self.thread.indices.define(defined, value)
        return defined

    def _from_first_lane(self, index: ir.Value) -> ir.Value:
        i32 = builder.integer_type(32)
        operands = [builder.cast("arith.index_cast", index, i32)]
        operands += [builder.constant(i32, 0), builder.constant(i32, WARP)]
        mode = {"mode": ir.Attribute.parse("#gpu<shuffle_mode idx>")}
        shuffle = builder.create("gpu.shuffle", operands, [i32, builder.integer_type(1)], mode)
        return builder.cast("arith.index_cast", shuffle.results[0], index.type)

    def _index(self, value: ir.Value) -> ir.Value:
        return self.thread.indices.index(self.thread.expr(value))

    def _warpgroup_id(self, op: ir.Operation) -> None:
        self.thread.exprs[op.result] = self._warp // (WARPGROUP // WARP)

    def _load_index(self, op: ir.Operation) -> None:
        limit, i32 = op.attributes["limit"].value, builder.integer_type(32)
        place = [self.values[named(op).buffer], self._index(named(op).offset)]
        loaded = builder.value("vector.load", place, vectors.vector_type(1, i32))
        number = vectors.element_at(loaded, 0)
        for name, bound in (("arith.maxsi", 0), ("arith.minsi", limit)):
            number = builder.value(name, [number, builder.constant(i32, bound)])
        index = builder.cast("arith.index_cast", number, op.result.type)
        index = index if self._member == 0 else self._from_first_lane(index)
        name = f"loaded{len(self.thread.exprs)}"
        self.thread.exprs[op.result] = self._define(name, limit + 1, index)

    def _ring(self, op: ir.Operation) -> None:
        self._rings[op.result] = Ring(op, self._kernel)

    def _barriers(self, op: ir.Operation) -> ir.Value:
        (count,), arrivals = op.result.type.shape, {"arrivals": op.attributes["arrivals"]}
        with ir.InsertionPoint(self._setup.block.owner):
            barriers = shared_buffer(self._kernel, count, op.result.type.element_type)
        with self._setup:
            for index in range(count):
                builder.create("mlc.barrier_init", [barriers, self._number(index)], [], arrivals)
        return barriers

    def _fill(self, op: ir.Operation) -> None:
        store_tile(op, self._rings[named(op).ring], self.thread)

    def _fill_async(self, op: ir.Operation) -> None:
        copy_tile(op, self._rings[named(op).ring], self.thread, self._member.high + 1)

    def _fill_box(self, op: ir.Operation) -> None:
        ring, unit = self._rings[named(op).ring], self._schedule.unit
        # `wgmma` would cut off the bits that TF32 lacks, and so shrink every product.
        rounds = unit.is_asynchronous and isinstance(ring.element, ir.F32Type)
        boxes = Boxes(op, ring, self.thread, rounds)
        with self._setup:
            builder.segmented("mlc.prefetch_box", [[boxes.source], []], [], boxes.tensor_map)
        with nullcontext() if self._member == 0 else self._elected():
            boxes.copy(self._rank)

    def _signal(self, op: ir.Operation) -> None:
        barriers, after = self.values[named(op).barriers], op.attributes["after"].value
        indices, index = self.thread.indices, self.thread.expr(named(op).index)
        blocks, lane = (
            self._schedule.cluster if "cluster" in op.attributes else 1,
            self._member % WARP,
        )
        guards = [index]
        # TMA's writes can overtake loads that are in flight. Every lane fences, since a fence in
        # the arriving lane alone makes the warp diverge, and costs three times as much.
        if named(op).barriers in self._release_to_tma:
            _fence_proxy()
        if after == "stores":
            self._fence_for_wgmma()
        elif after == "reads":  # Lane `n` tells block `n`.
            guards.insert(0, blocks - 1 - lane)
            synchronize_warp()
        guards, place = [g for g in guards if not g.is_nonnegative()], indices.index(index)
        with builder.only_if(indices.holds(guards)) if guards else nullcontext(), indices.scope():
            if after == "copies":
                builder.create("mlc.barrier_arrive_after_copies", [barriers, place])
            else:
                rank = [indices.index(lane)] if blocks > 1 and after == "reads" else []
                no_bytes = {"bytes": builder.integer_attr(0)}
                builder.segmented("mlc.barrier_arrive", [[barriers], [place], rank], [], no_bytes)

    def _wait(self, op: ir.Operation) -> None:
        barriers, *rest = op.operands
        builder.create("mlc.barrier_wait", [self.values[barriers], *map(self._index, rest)])

    def _fence_for_wgmma(self) -> None:
        """It reads shared memory by another path than that of ordinary stores."""
        if self._schedule.unit.is_asynchronous:
            _fence_proxy()

    def _staged_dot(self, op: ir.Operation) -> ir.Value:
        lhs, rhs, stage, sums = op.operands
        if self.thread.layout != ThreadLayout.of_warps(self._schedule.warps):
            raise error_at(op, "the accumulator lacks the layout of the schedule's warps")
        if "copied" in op.attributes:
            self._fence_for_wgmma()
        left = self._rings[lhs] if op.name == "mlc.staged_dot" else self.values[lhs]
        right = self._rings[rhs].turned() if "transposed" in op.attributes else self._rings[rhs]
        dot = Dot(left, right, self.thread.expr(stage), self.thread, self._warp)
        ways = {WGMMA: dot.by_warpgroups, MMA: dot.by_warps, FMA: dot.by_threads}
        return ways[self._schedule.unit](self.values[sums])

    def _staged_units(self, op: ir.Operation) -> ir.Value:
        ring, stage = op.operands
        return read_units(self._rings[ring], self.thread.expr(stage), self.thread, self._warp)

    def _field(self, op: ir.Operation) -> ir.Value:
        return field_of(op, self.values[named(op).units])

    def _finish_dots(self, op: ir.Operation) -> ir.Value:
        return builder.value(
            "mlc.warpgroup_wait", [self.values[named(op).accumulator]], **attributes_of(op)
        )

    def _slice(self, op: ir.Operation) -> ir.Value:
        (whole,), layout = op.operands, self.thread.layout
        start = [op.attributes[name].value for name in ("row", "column")]
        if start[0] % (2 * layout.threads[0]) or start[1] % (2 * layout.threads[1]):
            raise error_at(op, "a slice must start where the layout repeats")
        (_, top), (_, left) = map(layout.holder, (0, 1), start)
        width = self.thread.held(whole.type)[1]
        held = self.thread.elements(op.result.type)
        return vectors.pick(self.values[whole], [(top + r) * width + left + c for r, c in held])

    def _convert(self, op: ir.Operation) -> ir.Value:
        (source,), tile = op.operands, op.result.type
        layout = ThreadLayout.of(source.type)
        if layout is None or not layout.by_warps or not self.thread.layout.by_warps:
            raise error_at(op, "in a role, a tile can only be converted between warp layouts")
        self._scratch.write(self.values[source], self._holders[layout], source.type, self._team)
        return self._scratch.read(self.thread, tile, self._team)

    def _store_sums(self, op: ir.Operation) -> None:
        warps, rows = self._schedule.warps, named(op).tile.type.shape[0]
        if self.thread.layout != ThreadLayout.of_warps(warps) or rows != WARP_ROWS * warps:
            raise error_at(op, "only a slice in the accumulators' layout can be summed")
        store_sums(op, self.thread, self.block, self._scratch, self._team)


def _fence_proxy() -> None:
    """Orders ordinary accesses to shared memory before those of TMA and wgmma: the async proxy."""
    attributes = {
        "kind": ir.Attribute.parse("#nvvm.proxy_kind<async.shared>"),
        "space": ir.Attribute.parse("#nvvm.shared_space<cta>"),
    }
    builder.create("nvvm.fence.proxy", attributes=attributes)


_RULES: dict[str, Callable[[RoleDistributor, ir.Operation], ir.Value | None]] = {
    "mlc.barriers": RoleDistributor._barriers,
    "mlc.block_count": RoleDistributor._block_count,
    "mlc.convert_layout": RoleDistributor._convert,
    "mlc.field": RoleDistributor._field,
    "mlc.fill": RoleDistributor._fill,
    "mlc.fill_async": RoleDistributor._fill_async,
    "mlc.fill_box": RoleDistributor._fill_box,
    "mlc.fill_gather": RoleDistributor._fill_async,
    "mlc.finish_dots": RoleDistributor._finish_dots,
    "mlc.held_dot": RoleDistributor._staged_dot,
    "mlc.load_index": RoleDistributor._load_index,
    "mlc.ring": RoleDistributor._ring,
    "mlc.signal": RoleDistributor._signal,
    "mlc.slice": RoleDistributor._slice,
    "mlc.staged_dot": RoleDistributor._staged_dot,
    "mlc.staged_units": RoleDistributor._staged_units,
    "mlc.store_sums": RoleDistributor._store_sums,
    "mlc.wait": RoleDistributor._wait,
    "mlc.warpgroup_id": RoleDistributor._warpgroup_id,
}
