"""A GPU thread's loads and stores, each as wide as contiguity and alignment provably allow.

A weight under a shifted tile is misaligned by an amount that changes from row to row. It is read
as the two aligned vectors that it lies across, and slid into place in registers.
"""

from collections.abc import Hashable

from torch_mlir import ir

from torch_mlc.indexing import MAX_SIZE, Expr, bind, extent_of
from torch_mlc.ir import builder
from torch_mlc.ir.module import EARLY
from torch_mlc.ir.rewriting import users
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.accesses import Access
from torch_mlc.passes.distribution.lane_steps import known_factor
from torch_mlc.passes.distribution.runs import Run
from torch_mlc.plan import FULL_ALIGNMENT

_WORD_BYTES = 4


class GpuAccess(Access):
    """An instruction moves at most 16 bytes, and must be aligned to its own size."""

    def _read(self) -> ir.Value:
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
        return self._in_order(runs, pieces)

    def _in_order(self, runs: list[Run], pieces: list[ir.Value]) -> ir.Value:
        order = [position for run in runs for position in run.positions]
        return vectors.pick(
            vectors.concatenate(pieces), sorted(range(len(order)), key=order.__getitem__)
        )

    def _write(self, data: ir.Value) -> None:
        for run in self._runs():
            self._store(run, vectors.pick(data, run.positions))

    def _runs(self) -> list[Run]:
        for width, axis in self._widths():
            runs = []
            for run in self._runs_of(axis, width):
                if not self._is_possible(run):
                    break
                runs.append(run)
            else:
                return runs
        return list(self._runs_of(0, 1))

    def _is_possible(self, run: Run) -> bool:
        width = len(run.positions)
        if run.repeats:
            return run.is_uniform and self.op.name == "mlc.load"
        if run.start.depends_on(run.lane):
            return False
        return (
            width * self.itemsize <= min(FULL_ALIGNMENT, self.op.attributes["alignment"].value)
            and (run.start.is_multiple_of(width) or self._can_slide(run))
            and (self.displacement is None or known_factor(self.displacement) % width == 0)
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
            and run.width * self.itemsize >= _WORD_BYTES
            and 0 <= self.buffer.type.shape[0] < MAX_SIZE
        )

    def _cover(self, run: Run) -> list[Run]:
        """What is read for a run: itself, or the two aligned runs that it lies across."""
        if run.start.is_multiple_of(run.width):
            return [run]
        last = run.start.ceil_div(run.width) * run.width
        return [
            run.moved_to(start, self.buffer.type.shape[0]) for start in (last - run.width, last)
        ]

    def _key(self, run: Run) -> Hashable:
        return run.start, run.repeats, run.guards, self._displacement_position(run)

    def _load_all(self, runs: list[Run]) -> list[ir.Value]:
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
        is_packed = bool(run.guards) and self.itemsize == 1 and width >= _WORD_BYTES
        words = vectors.vector_type(max(width // _WORD_BYTES, 1), builder.integer_type(32))

        def whole() -> list[ir.Value]:
            data = builder.value("vector.load", place, type_, **self._alignment(width))
            return [builder.value("vector.bitcast", [data], words) if is_packed else data]

        def part() -> list[ir.Value]:
            return [builder.constant(words if is_packed else type_, 0)]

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
        bits = builder.integer_type(8 * self.itemsize)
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
        with (
            builder.only_if(indices.holds([extent_of(block) - 2 - ahead.value - block])),
            indices.scope(),
        ):
            for run in runs:
                self._prefetch_at(indices.index(run.start.substitute(later)), locality=2)

    def _store(self, run: Run, data: ir.Value) -> None:
        place, width = [self.buffer, self._address(run)], len(run.positions)

        def whole() -> list[ir.Value]:
            builder.create("vector.store", [data, *place], [], self._alignment(width))
            return []

        def part() -> list[ir.Value]:
            if run.is_uniform:
                return []
            for lane, single in enumerate(run.singles()):
                self._store(single, vectors.pick(data, [lane]))
            return []

        self._guarded(run, [], whole, part)
