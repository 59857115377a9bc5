"""Creates the warp roles, loops and mbarriers of a warp-specialized program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from torch_mlc.analysis.index_ranges import range_of
from torch_mlc.indexing import ONE, ZERO, Expr, as_expr, variable
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.dot_schedule import WARPGROUP, dot_schedule_of
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.maps import map_attr
from torch_mlc.ir.module import BLOCKS, PERSISTENT, size_arguments
from torch_mlc.ir.rewriting import body, operations, producer
from torch_mlc.ir.shared_memory import shared_type
from torch_mlc.ir.symbols import size_symbols
from torch_mlc.passes.pipelining.epilogue import copy_with_sources
from torch_mlc.passes.pipelining.operand_loads import BOX, OperandLoad
from torch_mlc.passes.scheduling.dot_checks import block_count
from torch_mlc.plan import MAX_PERSISTENT_BLOCKS, persistent_blocks
from torch_mlc.targets.description import Target

# The registers of a producer and of a consumer, where they are traded. Three warpgroups start
# with 168 each.
_REGISTERS_WITH_TMA, _REGISTERS_OTHERWISE = (40, 232), (104, 200)


class PipelineBuilder:
    """Each block takes some of the old program's `tiles`, a `run` of neighbours at a time."""

    def __init__(
        self, program: ir.Operation, loads: Sequence[OperandLoad], target: Target, run: int = 1
    ) -> None:
        self.schedule, self.tiles = dot_schedule_of(program), block_count(program)
        self._old_blocks = [o.result for o in operations(body(program)) if o.name == "mlc.block_id"]
        self._counts = [op.operands[0] for op in find_operations(program, ["mlc.use_blocks"])]
        self.only_tma = all(load.way == BOX for load in loads)
        cluster, sizes = self.schedule.cluster, size_arguments(program)
        most = persistent_blocks(target.processors, cluster)
        self.is_persistent = self.tiles.hint > most and self._fills_sm(loads, target)
        self._run = run if self.is_persistent else 1
        self.teams = self.schedule.teams if self.is_persistent else 1
        self._symbols = dict(zip(size_symbols(len(sizes)), sizes, strict=True))
        self._blocks = usual = limit = self.tiles
        if self.is_persistent:
            usual, limit = as_expr(most), as_expr(MAX_PERSISTENT_BLOCKS)
            step = program.parent.attributes[PERSISTENT] = builder.integer_attr(cluster)
            bounds = {"step": step, "limit": builder.integer_attr(MAX_PERSISTENT_BLOCKS)}
            launched = builder.value("mlc.block_count", [], ir.IndexType.get(), **bounds)
        program.parent.attributes[BLOCKS] = map_attr([usual], (), [*self._symbols])
        count = {"count": map_attr([limit], (), [*self._symbols])}
        op = builder.segmented("mlc.block_id", [sizes], [ir.IndexType.get()], count)
        self._block = self.named("block", limit, op.result)
        if self.is_persistent:
            self._blocks = self.named("blocks", limit + 1, launched)

    def _fills_sm(self, loads: Sequence[OperandLoad], target: Target) -> bool:
        """Smaller blocks overlap by sharing an SM, and the hardware deals them out better."""
        rings = [ring.type for ring in dict.fromkeys(load.ring for load in loads)]
        size = sum(
            element_bytes(t.element_type) * s * r * d for t in rings for s, r, d in [t.shape]
        )
        return size > target.row_bytes_per_block or self.schedule.warps * self.schedule.teams > 4

    @contextmanager
    def role(
        self, *, consumes: bool, period: int, at_end: Callable[[Expr], None] | None = None
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """Runs the body for each of a team's tiles. It gives the tile's number among the block's,
        and a list of one count, which the body may raise. That is kept modulo `period`.
        `at_end` is given the number of the block's tiles."""
        schedule = self.schedule
        consumers = schedule.threads * self.teams
        registers = _REGISTERS_WITH_TMA if self.only_tma else _REGISTERS_OTHERWISE
        if not schedule.unit.is_asynchronous or consumers < 2 * WARPGROUP:
            registers = (0, 0)
        producers, teams = 1 if self.only_tma else WARPGROUP, self.teams if consumes else 1
        first, threads = (0, schedule.threads) if consumes else (consumers, producers)
        fields = {"first": first, "threads": threads, "teams": teams}
        fields["registers"] = registers[consumes]
        attributes = {name: builder.integer_attr(number) for name, number in fields.items()}
        role = builder.create("mlc.role", attributes=attributes, regions=1)
        block = builder.entry_block(role, [ir.IndexType.get()])
        team = self.named("team", teams, block.arguments[0])
        with ir.InsertionPoint(block):
            waves = self._waves()
            carried = [self.index(ZERO)] if period > 1 and self.is_persistent else []
            with self.loop("round", (waves - team).ceil_div(teams), carried) as turn:
                counts = [self.named("count", period, value) for value in carried] or [ZERO]
                yield turn * teams + team, counts
                carried[:] = [self.index(counts[0] % period) for _ in carried]
            if at_end is not None:
                at_end(waves)
            builder.create("mlc.end_role")

    def _waves(self) -> Expr:
        """How many tiles this block has."""
        tiles = self.tiles
        for count in self._counts:
            mapping: dict[ir.Value, ir.Value] = {}
            if (op := producer(count)) is not None:
                copy_with_sources(op, mapping)
            tiles = self.named("used", range_of(count)[1] + 1, mapping.get(count, count))
        if not self.is_persistent and not self._counts:
            return ONE
        runs = ((tiles - n).ceil_div(self._run) - self._block for n in range(self._run))
        return sum((n.ceil_div(self._blocks) for n in runs), ZERO)

    def tile(self, number: Expr) -> dict[ir.Value, ir.Value]:
        """What stands for the old block's number."""
        run = self._block + number // self._run * self._blocks
        tile = run * self._run + number % self._run
        # No tile passes the last, but ranges cannot show that of a product with the blocks.
        found = self.index(tile, self.tiles - 1) if self.is_persistent else self.index(tile)
        return dict.fromkeys(self._old_blocks, found)

    @contextmanager
    def loop(self, name: str, trips: Expr, carried: list[ir.Value]) -> Iterator[Expr]:
        if trips == 1:
            yield ZERO
            return
        start, stop, stride = map(self.index, (ZERO, trips, ONE))
        loop, block = builder.loop(start, stop, stride, carried)
        position, *carried[:] = block.arguments
        with ir.InsertionPoint(block):
            yield self.named(name, trips.high, position)
            builder.create("scf.yield", carried)
        carried[:] = loop.results

    def named(self, name: str, extent: Expr | int, value: ir.Value) -> Expr:
        symbol = variable(name, extent)
        self._symbols[symbol] = value
        return symbol

    def index(self, *exprs: Expr) -> ir.Value:
        """The least of them."""
        used = [symbol for symbol in self._symbols if any(e.depends_on(symbol) for e in exprs)]
        operands = [self._symbols[symbol] for symbol in used]
        name = "affine.apply" if len(exprs) == 1 else "affine.min"
        return builder.value(name, operands, ir.IndexType.get(), map=map_attr(exprs, (), used))

    def wait(self, barriers: ir.Value, index: Expr, phase: Expr) -> None:
        builder.create("mlc.wait", [barriers, self.index(index), self.index(phase % 2)])

    def signal(self, barriers: ir.Value, index: Expr, after: str, *flags: str) -> None:
        attributes = {"after": ir.StringAttr.get(after), **dict.fromkeys(flags, ir.UnitAttr.get())}
        builder.create("mlc.signal", [barriers, self.index(index)], [], attributes)


def new_barriers(count: int, arrivals: int) -> ir.Value:
    type_ = shared_type([count], builder.integer_type(64))
    return builder.value("mlc.barriers", [], type_, arrivals=builder.integer_attr(arrivals))
