"""Loads and stores of one thread, each as wide as contiguity and alignment can be proved to allow.

To try a width, a `lane` variable below that width is put into the access's index map. If the
offset then simplifies to `start + lane`, the elements are neighbours in memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.distribution import vectors
from torch_mlc.distribution.thread import Thread
from torch_mlc.indexing import ZERO, Expr, as_expr, bind, variable
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes, stored_element
from torch_mlc.ir.rewriting import producer


@dataclass(frozen=True)
class _Run:
    """Elements of a thread's vector that one instruction accesses. If `repeats`, all are at
    `start`, and otherwise they follow it. The guards are in terms of `lane`."""

    positions: tuple[int, ...]
    start: Expr
    repeats: bool
    lane: Expr
    guards: tuple[Expr, ...]

    def guards_at(self, lane: int) -> list[Expr]:
        return [guard.substitute(bind([self.lane], [as_expr(lane)])) for guard in self.guards]

    def singles(self) -> Iterator["_Run"]:
        for lane, position in enumerate(self.positions):
            guards = tuple(guard for guard in self.guards_at(lane) if not guard.is_nonnegative())
            yield _Run((position,), self.start + lane, False, ZERO, guards)

    @property
    def width(self) -> int:
        return 1 if self.repeats else len(self.positions)

    @property
    def whole_guards(self) -> list[Expr]:
        """What holds if every lane's guards do."""
        lanes = range(1 if self.is_uniform else self.width)
        return _strongest([self.guards_at(lane) for lane in lanes])

    @property
    def is_uniform(self) -> bool:
        return not any(guard.depends_on(self.lane) for guard in self.guards)


class Access:
    """`widest` is the most bytes that one instruction moves. It must be aligned to its own size,
    as on a GPU. None stands for a CPU, where any access may be unaligned."""

    def __init__(self, op: ir.Operation, thread: Thread, widest: int | None) -> None:
        self.op, self.thread, self.widest = op, thread, widest
        is_load = op.name == "mlc.load"
        self.tile = (op.result if is_load else op.operands[0]).type
        self.buffer = thread.values[op.operands[0 if is_load else 1]]
        self.element = stored_element(self.tile.element_type)
        self.item = element_bytes(self.element)
        tiles = [v for v in op.operands if is_load and isinstance(v.type, ir.RankedTensorType)]
        self.displacement = tiles[0] if tiles else None
        self.owner = [] if is_load else thread.owner_guards(self.tile)

    def load(self) -> ir.Value:
        distinct: dict[tuple[object, ...], tuple[int, _Run]] = {}
        where, total = {}, 0
        for run in self._runs():
            key = (run.start, run.repeats, run.guards, self._displacement_position(run))
            if key not in distinct:
                distinct[key] = total, run
                total += run.width
            for lane, position in enumerate(run.positions):
                where[position] = distinct[key][0] + (0 if run.repeats else lane)
        runs = [run for _, run in distinct.values()]
        parts = [*map(self._load, runs)]
        if self.widest is not None:
            # These branch, and a warp that waits in a branch issues nothing. So they come last.
            parts = [*map(self._load_ragged, runs, parts)]
            self._prefetch(runs)
        result = vectors.pick(vectors.concatenate(parts), [where[p] for p in sorted(where)])
        if self.element == self.tile.element_type:
            return result
        return builder.compare("ne", result, builder.constant(result.type, 0))

    def store(self) -> None:
        data = self.thread.values[self.op.operands[0]]
        if self.element != self.tile.element_type:
            data = builder.cast("arith.extui", data, self.element)
        for run in self._runs():
            self._store(run, vectors.pick(data, run.positions))

    def _runs(self) -> list[_Run]:
        layout, held = self.thread.layout, self.thread.held(self.tile)
        widths = [
            (width, axis)
            for axis, size in enumerate(held)
            for width in (1 << n for n in range(1, min(layout.vector[axis], size).bit_length()))
            if self.displacement is None or self.displacement.type.shape[axis] == 1
        ]
        for width, axis in sorted(widths, reverse=True):
            runs = []
            for run in self._runs_of(axis, width):
                if not self._is_possible(run):
                    break
                runs.append(run)
            else:
                return runs
        return list(self._runs_of(0, 1))

    def _runs_of(self, axis: int, width: int) -> Iterator[_Run]:
        thread, lane = self.thread, variable("lane", width)
        step = math.prod(thread.held(self.tile)[axis + 1 :])
        for position, element in enumerate(thread.elements(self.tile)):
            if element[axis] % width:
                continue
            coordinates = list(thread.coordinates(self.tile, element))
            coordinates[axis] += lane
            (offset,) = thread.apply(self.op, "offset", coordinates)
            guards = (*thread.apply(self.op, "guards", coordinates), *self.owner)
            # Dividing keeps a guard's sign, and drops the lane if all lanes agree.
            guards = tuple(
                guard if (guard // width).depends_on(lane) else guard // width
                for guard in guards
                if not guard.is_nonnegative()
            )
            repeats = width > 1 and not offset.depends_on(lane)
            positions = tuple(range(position, position + width * step, step))
            yield _Run(positions, offset if repeats else offset - lane, repeats, lane, guards)

    def _is_possible(self, run: _Run) -> bool:
        width = len(run.positions)
        if run.repeats:
            return run.is_uniform and self.op.name == "mlc.load"
        if run.start.depends_on(run.lane):
            return False
        return self.widest is None or (
            width * self.item <= min(self.widest, self.op.attributes["alignment"].value)
            and run.start.is_multiple_of(width)
            and (self.displacement is None or _known_factor(self.displacement) % width == 0)
        )

    def _displacement_position(self, run: _Run) -> int | None:
        if self.displacement is None:
            return None
        return self.thread.source_positions(self.displacement.type, self.tile)[run.positions[0]]

    def _address(self, run: _Run) -> ir.Value:
        address, position = self.thread.indices.index(run.start), self._displacement_position(run)
        if self.displacement is None or position is None:
            return address
        moved = vectors.element_at(self.thread.values[self.displacement], position)
        return builder.value(
            "arith.addi", [address, builder.cast("arith.index_cast", moved, address.type)]
        )

    def _alignment(self, width: int) -> dict[str, ir.Attribute]:
        return {
            "alignment": builder.integer_attr(self.item * (1 if self.widest is None else width))
        }

    def _load(self, run: _Run) -> ir.Value:
        width = run.width
        place, type_ = [self.buffer, self._address(run)], vectors.vector_type(width, self.element)

        def whole() -> list[ir.Value]:
            return [builder.value("vector.load", place, type_, **self._alignment(width))]

        def part() -> list[ir.Value]:
            if run.is_uniform or self.widest is not None:
                return [builder.constant(type_, 0)]
            operands = [*place, self._mask(run), builder.constant(type_, 0)]
            return [builder.value("vector.maskedload", operands, type_, **self._alignment(1))]

        return self._guarded(run, [type_], whole, part)[0]

    def _load_ragged(self, run: _Run, whole: ir.Value) -> ir.Value:
        """A GPU has no masked load, so a run that is partly inside is read lane by lane."""
        if run.is_uniform:
            return whole
        indices, lanes = self.thread.indices, [run.guards_at(lane) for lane in range(run.width)]
        is_whole, is_touched = indices.holds(run.whole_guards), indices.holds(_weakest(lanes))
        is_ragged = builder.compare("ult", is_whole, is_touched)
        branch = builder.create("scf.if", [is_ragged], [whole.type], regions=2)
        with ir.InsertionPoint(builder.entry_block(branch)), indices.scope():
            builder.create("scf.yield", [vectors.concatenate([*map(self._load, run.singles())])])
        with ir.InsertionPoint(builder.entry_block(branch, region=1)):
            builder.create("scf.yield", [builder.constant(whole.type, 0)])
        # Merging the bits keeps the branch from waiting for the registers of `whole`.
        bits = builder.integer_type(8 * self.item)
        halves = [builder.cast("arith.bitcast", part, bits) for part in (whole, branch.result)]
        return builder.cast("arith.bitcast", builder.value("arith.ori", halves), self.element)

    def _prefetch(self, runs: list[_Run]) -> None:
        """Brings into the cache what the same thread of a later block will load."""
        ahead, block, indices = (
            self.op.attributes.get("prefetch"),
            self.thread.block,
            self.thread.indices,
        )
        if not isinstance(ahead, ir.IntegerAttr) or not 0 < ahead.value < block.high:
            return
        if runs[0].width == 1:  # Twice the instructions would cost more than the wait.
            return
        later = bind([block], [block + ahead.value])
        attributes = {
            "isWrite": ir.BoolAttr.get(False),
            "isDataCache": ir.BoolAttr.get(True),
            "localityHint": ir.IntegerAttr.get(builder.integer_type(32), 2),
        }
        with (
            builder.only_if(indices.holds([block.high - 1 - ahead.value - block])),
            indices.scope(),
        ):
            for run in runs:
                place = [self.buffer, indices.index(run.start.substitute(later))]
                builder.create("memref.prefetch", place, [], attributes)

    def _store(self, run: _Run, data: ir.Value) -> None:
        place, width = [self.buffer, self._address(run)], len(run.positions)

        def whole() -> list[ir.Value]:
            builder.create("vector.store", [data, *place], [], self._alignment(width))
            return []

        def part() -> list[ir.Value]:
            if run.is_uniform:
                return []
            if self.widest is None:
                operands = [*place, self._mask(run), data]
                builder.create("vector.maskedstore", operands, [], self._alignment(1))
                return []
            for lane, single in enumerate(run.singles()):
                self._store(single, vectors.pick(data, [lane]))
            return []

        self._guarded(run, [], whole, part)

    def _mask(self, run: _Run) -> ir.Value:
        lanes = range(len(run.positions))
        return vectors.from_elements([self.thread.indices.holds(run.guards_at(n)) for n in lanes])

    def _guarded(
        self,
        run: _Run,
        types: Sequence[ir.Type],
        whole: Callable[[], list[ir.Value]],
        part: Callable[[], list[ir.Value]],
    ) -> list[ir.Value]:
        """Takes `whole` if every lane's guards hold, and otherwise `part`."""
        indices, guards = self.thread.indices, run.whole_guards
        if not guards:
            return whole()
        if any(guard.high < 0 for guard in guards):
            return part()
        branch = builder.create("scf.if", [indices.holds(guards)], types, regions=2)
        for region, build in enumerate((whole, part)):
            with ir.InsertionPoint(builder.entry_block(branch, region=region)), indices.scope():
                builder.create("scf.yield", build())
        return list(branch.results)


def _strongest(by_lane: list[list[Expr]]) -> list[Expr]:
    """Of guards that differ by a constant, the least implies the others."""
    least: dict[Expr, int] = {}
    for guard in (guard for guards in by_lane for guard in guards):
        shift = guard.terms.get((), 0)
        least[guard - shift] = min(shift, least.get(guard - shift, shift))
    return [guard + shift for guard, shift in least.items()]


def _weakest(by_lane: list[list[Expr]]) -> list[Expr]:
    """Guards that hold if those of any lane do."""
    pairs = zip(*by_lane, strict=True)
    alike = (
        guards for guards in pairs if all((g - guards[0]).constant is not None for g in guards)
    )
    return [max(guards, key=lambda guard: guard.terms.get((), 0)) for guards in alike]


def _known_factor(tile: ir.Value) -> int:
    """A number that divides every element of a tile of integers."""
    op = producer(tile)
    if op is None:
        return 1
    if op.name == "arith.constant":
        return int(op.attributes["value"].get_splat_value().value)
    if op.name in ("arith.muli", "mlc.broadcast"):
        return math.prod(map(_known_factor, op.operands))
    return math.gcd(*map(_known_factor, op.operands)) if op.name == "arith.addi" else 1
