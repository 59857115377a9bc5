"""Rebuilds a loop of any number of dependent dots as a producer and its consumers.

With `wgmma`, a dot starts as soon as it can, and is waited for only where its sum is used. One of
stage 1 is put off until the next step's first dots have started, so that the tensor cores have work
during attention's softmax:

    tensor cores   scores 0 |           | scores 1 | values 0  |  | scores 2 | values 1  |
    other units             | softmax 0 |          | softmax 1    |          | softmax 2    |

Two warpgroups also take turns to start their matmuls (ping-pong), so that one's softmax runs beside
the other's matmuls. Both techniques are FlashAttention-3's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.index_ranges import range_of, size_of
from torch_mlc.indexing import ONE, ZERO, Expr, as_expr
from torch_mlc.ir import builder
from torch_mlc.ir.dot_schedule import WARPGROUP, dot_schedule_of
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import (
    body,
    clone,
    operations,
    produced_by,
    producer,
    terminator,
    used_values,
)
from torch_mlc.ir.schedule import WARP
from torch_mlc.passes.pipelining.checks import check_key_loop, held_dots, is_deferred, sources_of
from torch_mlc.passes.pipelining.epilogue import Epilogue, copy_with_sources, plain_loads
from torch_mlc.passes.pipelining.mbarrier_queue import MbarrierQueue, copy_flags
from torch_mlc.passes.pipelining.operand_loads import operand_loads
from torch_mlc.passes.pipelining.pipeline_builder import PipelineBuilder, new_barriers
from torch_mlc.targets.description import Target

_Mapping = dict[ir.Value, ir.Value]


class _Running(NamedTuple):
    """A dot that has started. `name` is what the old program calls its sum, in `mapping`."""

    dot: ir.Operation
    name: ir.Value
    mapping: _Mapping
    step: Expr
    steps_left: Expr


class ChainPipeline:
    """Each tile has a ring and a queue. Those of left operands are filled once for all steps."""

    def __init__(
        self,
        program: ir.Operation,
        dots: Sequence[ir.Operation],
        old: list[ir.Operation],
        target: Target,
    ) -> None:
        check_key_loop(program, dots)
        self.schedule, holder = dot_schedule_of(program), dots[0].parent
        self.loop = None if holder == program else holder  # Upstream removes a loop of one trip.
        self.epilogue = Epilogue(old, self.loop or dots[-1], self.schedule)
        self.is_asynchronous, held = self.schedule.instruction == "wgmma", held_dots(dots)
        self.first = [dot for dot in dots if dot not in held]
        can_defer = self.is_asynchronous and self.loop is not None
        self.deferred = [dot for dot in held if can_defer and is_deferred(dot)]
        self.later = [dot for dot in held if dot not in self.deferred]
        self.resident = [*dict.fromkeys(named(dot).lhs for dot in self.first)]
        # For each tile, the dot that is the last to read it.
        self.last_readers = {named(dot).lhs: dot for dot in self.first}
        self.last_readers |= {d.operands[1]: d for d in (*self.first, *self.later, *self.deferred)}
        loads = {
            tile: operand_loads([tile], 1 if tile in self.resident else self.schedule.stages)[0]
            for tile in self.last_readers
        }
        self.rings = {tile: load.ring for tile, load in loads.items()}
        bounds = [*map(range_of, list(self.loop.operands)[:2])] if self.loop else [(0, 0), (1, 1)]
        self.bounds, most = bounds, bounds[1][1] - bounds[0][0]
        varies = self.loop is not None and None in map(size_of, list(self.loop.operands)[:2])
        self.pipeline = PipelineBuilder(program, [*loads.values()], target, run=1 + varies)
        self.queues = {
            tile: MbarrierQueue(self.pipeline, [load], 1 if tile in self.resident else most)
            for tile, load in loads.items()
        }
        takes_turns = self.is_asynchronous and self.schedule.threads == 2 * WARPGROUP
        self.turns = new_barriers(2, WARPGROUP // WARP) if takes_turns else None
        inside = operations(body(self.loop)) if self.loop else old[: old.index(dots[-1]) + 1]
        fed = sources_of([*loads], holder)
        self.loads = [load for load in plain_loads(inside) if load not in fed]
        if self.loop is None:
            after = {value for op in old[len(inside) :] for value in op.operands}
            self.results = [v for op in inside if op not in fed for v in op.results if v in after]
            self.carried: list[ir.Value] = []
        else:
            self.results = list(terminator(body(self.loop)).operands)
            self.carried = list(body(self.loop).arguments)[1:]
        self.holder, self.running = holder, list[_Running]()

    def build(self) -> None:
        for consumes, work in ((True, self._consume), (False, self._produce)):
            period = 2 * self.schedule.stages
            with self.pipeline.role(consumes=consumes, period=period) as (number, counts):
                mapping = self.pipeline.tile(number)
                first, trips = self._steps(mapping)
                work(mapping, number, counts[0], first, trips)
                counts[0] += trips

    def _steps(self, mapping: _Mapping) -> tuple[Expr, Expr]:
        if self.loop is None:
            return ZERO, ONE
        first, stop = (
            as_expr(low)
            if low == high
            else self.pipeline.named(name, high + 1, _copied(v, mapping))
            for name, v, (low, high) in zip(
                ("first", "stop"), self.loop.operands, self.bounds, strict=False
            )
        )
        return first, stop - first

    def _at(self, mapping: _Mapping, step: Expr, state: Sequence[ir.Value] = ()) -> _Mapping:
        """What stands for the old program's values within one step."""
        if self.loop is None:
            return mapping
        position = {body(self.loop).arguments[0]: self.pipeline.index(step)}
        return mapping | position | dict(zip(self.carried, state, strict=False))

    def _produce(
        self, mapping: _Mapping, number: Expr, count: Expr, first: Expr, trips: Expr
    ) -> None:
        for tile in self.resident:
            self.queues[tile].fill(number, dict(mapping))
        with self.pipeline.loop("step", trips, []) as step:
            for tile in (tile for tile in self.queues if tile not in self.resident):
                self.queues[tile].fill(count + step, dict(self._at(mapping, first + step)))

    def _consume(
        self, mapping: _Mapping, number: Expr, count: Expr, first: Expr, trips: Expr
    ) -> None:
        for tile in self.resident:
            self.queues[tile].acquire(number)
        state = [_copied(v, mapping) for v in named(self.loop).initial] if self.loop else []

        def run(step: Expr, is_first: bool = False) -> None:
            inside = self._at(mapping, first + step, state)
            state[:] = self._step(
                inside, count + step, trips - 1 - step, None if is_first else state
            )

        # The first step has no dots from one before it to start, so it is peeled.
        peeled = int(bool(self.deferred))
        if peeled:
            run(ZERO, is_first=True)
        if trips != peeled:
            with self.pipeline.loop("step", trips - peeled, state) as step:
                run(step + peeled)
        if self.loop is not None:
            last: _Mapping = dict(zip(self.carried, state, strict=False))
            self._start_deferred(last, state, count + trips - 1)
            self._finish(self.running)
            mapping.update(zip(self.loop.results, map(last.__getitem__, self.carried), strict=True))
        self.epilogue.finish(mapping)

    def _step(
        self, inside: _Mapping, count: Expr, left: Expr, before: Sequence[ir.Value] | None
    ) -> list[ir.Value]:
        """Gives what the loop carries, with a deferred dot's accumulator in place of its sum, and
        then the left operand of each such dot. `before` is that of the step before."""
        for load in self.loads:
            copy_with_sources(load, inside)
        with self._turn(count):
            for dot in self.first:
                self._start(_Running(dot, dot.result, inside, count, left), inside)
            if before is not None:
                self._start_deferred(inside, before, count - 1)
        for value in self.results:
            if self._needs_no_held_dot(value):
                self._compute(value, inside)
        for dot in self.later:
            for operand in (named(dot).lhs, named(dot).accumulator):
                self._compute(operand, inside)
            self._start(_Running(dot, dot.result, inside, count, left), inside)
        # Weights are rounded only once those of the step before have given up their registers.
        for lhs in (named(dot).lhs for dot in self.deferred):
            rounding = produced_by(lhs, "arith.truncf")
            self._compute(lhs if rounding is None else rounding.operands[0], inside)
        self._finish(self.running)
        sums = {dot.result: named(dot).accumulator for dot in self.deferred}
        weights = [_copied(named(dot).lhs, inside) for dot in self.deferred]
        return [*(_copied(sums.get(value, value), inside) for value in self.results), *weights]

    def _needs_no_held_dot(self, value: ir.Value) -> bool:
        return sources_of([value], self.holder).isdisjoint([*self.later, *self.deferred])

    def _start_deferred(self, inside: _Mapping, state: Sequence[ir.Value], count: Expr) -> None:
        for dot, weights in zip(self.deferred, state[len(self.carried) :], strict=True):
            name = self.carried[self.results.index(dot.result)]
            operands = {named(dot).lhs: weights, named(dot).accumulator: inside[name]}
            self._start(_Running(dot, name, inside, count, ZERO), operands)

    def _start(self, running: _Running, operands: _Mapping) -> None:
        dot, (lhs, rhs, accumulator) = running.dot, running.dot.operands
        is_staged, sums = dot in self.first, _copied(accumulator, operands)
        queues = [self.queues[tile] for tile in ([lhs, rhs] if is_staged else [rhs])]
        first_reader = next(
            d for d in (*self.first, *self.later, *self.deferred) if d.operands[1] == rhs
        )
        if dot == first_reader:
            stage = queues[-1].acquire(running.step)
        else:
            stage = self.pipeline.index(running.step % queues[-1].stages)
        flags = copy_flags(*queues)
        flags |= {"transposed": ir.UnitAttr.get()} if "transposed" in dot.attributes else {}
        given = [self.rings[lhs] if is_staged else operands[lhs], self.rings[rhs], stage, sums]
        name = "mlc.staged_dot" if is_staged else "mlc.held_dot"
        running.mapping[running.name] = builder.value(name, given, sums.type, **flags)
        self.running.append(running)
        if not self.is_asynchronous:
            self._finish([running])

    def _compute(self, value: ir.Value, inside: _Mapping) -> None:
        """Copies the ops that lead to a value, and waits for each dot only where it is needed."""
        if value not in inside and (op := producer(value)) is not None:
            for operand in used_values(op):
                self._compute(operand, inside)
            clone(op, inside)
        self._finish([each for each in self.running if each.name == value])

    def _finish(self, wanted: Sequence[_Running]) -> None:
        """Dots end in the order in which they started. The tiles that they read go back."""
        count = max((self.running.index(each) + 1 for each in wanted), default=0)
        done, self.running = self.running[:count], self.running[count:]
        pending = {"pending": builder.integer_attr(len(self.running))} if self.running else {}
        for dot, name, mapping, step, left in done:
            if self.is_asynchronous:
                mapping[name] = builder.value("mlc.finish_dots", [mapping[name]], **pending)
            for tile in (tile for tile, last in self.last_readers.items() if last == dot):
                queue = self.queues[tile]
                queue.release(left * -1 if tile in self.resident else step % queue.stages)

    @contextmanager
    def _turn(self, count: Expr) -> Iterator[None]:
        if self.turns is None:
            yield
            return
        own = self.pipeline.named(
            "warpgroup", 2, builder.value("mlc.warpgroup_id", [], ir.IndexType.get())
        )
        self.pipeline.wait(self.turns, own, count + own + 1)
        yield
        self.pipeline.signal(self.turns, 1 - own, "reads")


def _copied(value: ir.Value, mapping: _Mapping) -> ir.Value:
    if value not in mapping and (op := producer(value)) is not None:
        copy_with_sources(op, mapping)
    return mapping.get(value, value)
