"""Loads and stores of one thread, each as wide as contiguity and alignment can be proved to allow.

To try a width, a `lane` variable below that width is put into the access's index map. If the
offset then simplifies to `start + lane`, the elements are neighbours in memory.

A weight under a shifted tile is misaligned by an amount that changes from row to row. It is read
as the two aligned vectors that it lies across, and slid into place in registers.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch_mlir import ir

from torch_mlc.distribution import vectors
from torch_mlc.distribution.runs import Run, open_guards
from torch_mlc.distribution.thread import Thread
from torch_mlc.indexing import LARGEST_SIZE, Expr, bind, extent_of, variable
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes, stored_element
from torch_mlc.ir.module import EARLY
from torch_mlc.ir.rewriting import producer, users

_WORD_BYTES = 4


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
        runs = self._runs()
        covers = [self._cover(run) for run in runs]
        distinct = {self._key(run): run for cover in covers for run in cover}
        loaded = dict(zip(distinct, self._load_all([*distinct.values()]), strict=True))
        pieces = []
        for run, cover in zip(runs, covers, strict=True):
            piece = vectors.concatenate([loaded[self._key(read)] for read in cover])
            if len(cover) > 1:
                distance = self.thread.indices.integer(cover[-1].start - run.start, 32)
                piece = vectors.slide(piece, distance)
            pieces.append(vectors.pick(piece, [0] * len(run.positions)) if run.repeats else piece)
        order = [position for run in runs for position in run.positions]
        result = vectors.pick(
            vectors.concatenate(pieces), sorted(range(len(order)), key=order.__getitem__)
        )
        if self.element == self.tile.element_type:
            return result
        return builder.compare("ne", result, builder.constant(result.type, 0))

    def store(self) -> None:
        data = self.thread.values[self.op.operands[0]]
        if self.element != self.tile.element_type:
            data = builder.cast("arith.extui", data, self.element)
        for run in self._runs():
            self._store(run, vectors.pick(data, run.positions))

    def _runs(self) -> list[Run]:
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

    def _runs_of(self, axis: int, width: int) -> Iterator[Run]:
        thread, lane = self.thread, variable("lane", width)
        step = math.prod(thread.held(self.tile)[axis + 1 :])
        for position, element in enumerate(thread.elements(self.tile)):
            if element[axis] % width:
                continue
            coordinates = list(thread.coordinates(self.tile, element))
            coordinates[axis] += lane
            (offset,) = thread.apply(self.op, "offset", coordinates)
            guards = (*thread.apply(self.op, "guards", coordinates), *self.owner)
            guards = open_guards(guards, lane, width)
            repeats = width > 1 and not offset.depends_on(lane)
            positions = tuple(range(position, position + width * step, step))
            yield Run(positions, offset if repeats else offset - lane, repeats, lane, guards)

    def _is_possible(self, run: Run) -> bool:
        width = len(run.positions)
        if run.repeats:
            return run.is_uniform and self.op.name == "mlc.load"
        if run.start.depends_on(run.lane):
            return False
        return self.widest is None or (
            width * self.item <= min(self.widest, self.op.attributes["alignment"].value)
            and (run.start.is_multiple_of(width) or self._can_slide(run))
            and (self.displacement is None or _known_factor(self.displacement) % width == 0)
        )

    def _can_slide(self, run: Run) -> bool:
        """Whether all rows read the same memory, but for the shift of their tiles. No result
        overwrites such an operand, so a thread may read its neighbour's elements too."""
        if self.op.name != "mlc.load" or self.displacement is not None:
            return False
        thread, terms = self.thread, run.start.terms.items()
        row = thread.block + thread.position[0]
        shift = Expr({m: factor for m, factor in terms if Expr({m: 1}).depends_on(row)})
        return (
            0 < shift.high - shift.low < thread.layout.vector[1]
            and run.width * self.item >= _WORD_BYTES
            and 0 <= self.buffer.type.shape[0] < LARGEST_SIZE
        )

    def _cover(self, run: Run) -> list[Run]:
        """What is read for a run: itself, or the two aligned runs that it lies across."""
        if self.widest is None or run.start.is_multiple_of(run.width):
            return [run]
        last = run.start.ceil_div(run.width) * run.width
        return [
            run.moved_to(start, self.buffer.type.shape[0]) for start in (last - run.width, last)
        ]

    def _key(self, run: Run) -> Hashable:
        return run.start, run.repeats, run.guards, self._displacement_position(run)

    def _displacement_position(self, run: Run) -> int | None:
        if self.displacement is None:
            return None
        return self.thread.source_positions(self.displacement.type, self.tile)[run.positions[0]]

    def _address(self, run: Run) -> ir.Value:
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

    def _load_all(self, runs: list[Run]) -> list[ir.Value]:
        if self.widest is None:
            return [*map(self._load, runs)]
        # A warp that waits in a branch issues nothing, so the branches for ragged runs come last.
        # The other tiles of a stashed row are still to be loaded, so it does without any.
        if any(user.name == "mlc.stash" for user in users(self.op.result)):
            return [(self._load if run.is_uniform else self._load_lanes)(run) for run in runs]
        parts = [*map(self._load_ragged, runs, [*map(self._load, runs)])]
        self._prefetch(runs)
        for part in parts if EARLY in self.op.attributes else ():
            part.owner.attributes[EARLY] = ir.UnitAttr.get()
        return parts

    def _load_lanes(self, run: Run) -> ir.Value:
        return vectors.concatenate([*map(self._load, run.singles())])

    def _load(self, run: Run) -> ir.Value:
        width = run.width
        place, type_ = [self.buffer, self._address(run)], vectors.vector_type(width, self.element)

        # Bytes that leave a branch one by one would be packed into words again.
        is_packed = bool(self.widest and run.guards) and self.item == 1 and width >= _WORD_BYTES
        words = vectors.vector_type(max(width // _WORD_BYTES, 1), builder.integer_type(32))

        def whole() -> list[ir.Value]:
            data = builder.value("vector.load", place, type_, **self._alignment(width))
            return [builder.value("vector.bitcast", [data], words) if is_packed else data]

        def part() -> list[ir.Value]:
            if run.is_uniform or self.widest is not None:
                return [builder.constant(words if is_packed else type_, 0)]
            operands = [*place, self._mask(run), builder.constant(type_, 0)]
            return [builder.value("vector.maskedload", operands, type_, **self._alignment(1))]

        (data,) = self._guarded(run, [words if is_packed else type_], whole, part)
        return builder.value("vector.bitcast", [data], type_) if is_packed else data

    def _load_ragged(self, run: Run, whole: ir.Value) -> ir.Value:
        """A GPU has no masked load, so a run that is partly inside is read lane by lane."""
        if run.is_uniform:
            return whole
        indices = self.thread.indices
        is_whole, is_touched = indices.holds(run.whole_guards), indices.holds(run.touched_guards)
        is_ragged = builder.compare("ult", is_whole, is_touched)
        branch = builder.create("scf.if", [is_ragged], [whole.type], regions=2)
        with ir.InsertionPoint(builder.entry_block(branch)), indices.scope():
            builder.create("scf.yield", [self._load_lanes(run)])
        with ir.InsertionPoint(builder.entry_block(branch, region=1)):
            builder.create("scf.yield", [builder.constant(whole.type, 0)])
        # Merging the bits keeps the branch from waiting for the registers of `whole`.
        bits = builder.integer_type(8 * self.item)
        halves = [builder.cast("arith.bitcast", part, bits) for part in (whole, branch.result)]
        return builder.cast("arith.bitcast", builder.value("arith.ori", halves), self.element)

    def _prefetch(self, runs: list[Run]) -> None:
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
            builder.only_if(indices.holds([extent_of(block) - 2 - ahead.value - block])),
            indices.scope(),
        ):
            for run in runs:
                place = [self.buffer, indices.index(run.start.substitute(later))]
                builder.create("memref.prefetch", place, [], attributes)

    def _store(self, run: Run, data: ir.Value) -> None:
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

    def _mask(self, run: Run) -> ir.Value:
        lanes = range(len(run.positions))
        return vectors.from_elements([self.thread.indices.holds(run.guards_at(n)) for n in lanes])

    def _guarded(
        self,
        run: Run,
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
