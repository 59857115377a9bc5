"""A CPU's loads and stores. None need be aligned, and each can take a mask.

A mask is slow on some processors, so only a run that is partly outside takes one. Elements that
form no runs are gathered.
"""

from dataclasses import replace

from torch_mlir import ir

from torch_mlc.distribution import vectors
from torch_mlc.distribution.accesses import Access
from torch_mlc.distribution.indices import bits_of
from torch_mlc.distribution.lanes import Lanes, lanes_of
from torch_mlc.distribution.runs import Run
from torch_mlc.indexing import ZERO, bind
from torch_mlc.ir import builder
from torch_mlc.ir.module import AHEAD, BYPASSES
from torch_mlc.plan import FULL_ALIGNMENT

_LINE_BYTES = 64
# Up to this stride, reading the gaps as well is faster than a gather.
_WIDEST_STRIDE = 4
# Beyond this many runs, those of fewer than four elements are slower than a gather.
_MOST_SHORT_RUNS = 4


class CpuAccess(Access):
    def _read(self) -> ir.Value:
        if (found := self._runs()) is None:
            type_ = vectors.vector_type(len(self.thread.elements(self.tile)), self.element)
            return self._indexed("vector.gather", builder.constant(type_, 0), [type_]).result
        axis, runs = found
        data = vectors.concatenate([*map(self._load, runs)])
        return data if axis else vectors.transpose(data, self._columns)

    def _write(self, data: ir.Value) -> None:
        if (found := self._runs()) is None:
            self._indexed("vector.scatter", data, [])
            return
        axis, runs = found
        data = data if axis else vectors.transpose(data, vectors.length_of(data) // self._columns)
        for run, piece in zip(runs, vectors.split(data, len(runs[0].positions)), strict=True):
            self._store(run, piece)

    @property
    def _columns(self) -> int:
        return self.thread.held(self.tile)[-1]

    def _runs(self) -> tuple[int, list[Run]] | None:
        """Their axis, and the runs row by row, or column by column if they lie down the tile."""
        count = len(self.thread.elements(self.tile))
        widths = [
            (w, axis) for w, axis in self._widths() if w >= 4 or count <= w * _MOST_SHORT_RUNS
        ]
        gaps = range(2, _WIDEST_STRIDE + 1) if self.op.name == "mlc.load" else ()
        for allowed in ((0, 1), gaps):
            for width, axis in widths:
                runs = []
                for run in self._runs_of(axis, width):
                    if self._stride(run) not in allowed:
                        break
                    runs.append(run)
                else:
                    by_column = sorted(runs, key=lambda run: run.positions[0] % self._columns)
                    return axis, runs if axis else by_column
        return (1, [*self._runs_of(0, 1)]) if count <= _MOST_SHORT_RUNS else None

    def _stride(self, run: Run) -> int | None:
        """How far apart the elements lie, if evenly."""
        if run.repeats:
            return 0 if self.op.name == "mlc.load" else None
        gaps = run.start - _first(run).start
        return next((n + 1 for n in range(_WIDEST_STRIDE) if gaps == run.lane * n), None)

    def _load(self, run: Run) -> ir.Value:
        if run.repeats and not run.is_uniform:
            return self._load_for_some(run)
        stride, lanes = self._stride(run) or 0, range(len(run.positions))
        place = [self.buffer, self._address(_first(run))]
        type_ = vectors.vector_type(lanes[-1] * stride + 1, self.element)

        def whole() -> list[ir.Value]:
            return [builder.value("vector.load", place, type_, **self._alignment(1))]

        def part() -> list[ir.Value]:
            zero = builder.constant(type_, 0)
            if run.is_uniform:
                return [zero]
            mask = self._mask(run)
            spread = [len(lanes) if n % stride else n // stride for n in range(type_.shape[0])]
            operands = [*place, vectors.shuffle(mask, builder.constant(mask.type, 0), spread), zero]
            return [builder.value("vector.maskedload", operands, type_, **self._alignment(1))]

        self._prefetch(place[1], type_.shape[0])
        (data,) = self._guarded(run, [type_], whole, part)
        return vectors.pick(data, [lane * stride for lane in lanes])

    def _load_for_some(self, run: Run) -> ir.Value:
        """One element, which exists if any lane wants it."""
        mask, one = self._mask(run), builder.constant(vectors.vector_type(1, self.element), 0)
        operands = [
            self.buffer,
            self._address(run),
            vectors.from_elements([vectors.any_of(mask)]),
            one,
        ]
        element = builder.value("vector.maskedload", operands, one.type, **self._alignment(1))
        return builder.select(
            mask, *(vectors.pick(v, [0] * len(run.positions)) for v in (element, one))
        )

    def _prefetch(self, start: ir.Value, length: int) -> None:
        """Past the end of the buffer, this does nothing."""
        if not isinstance(ahead := self.op.attributes.get(AHEAD), ir.IntegerAttr):
            return
        # Rows that lie far apart compete for the few places that the nearest cache has for them.
        locality = 3 if 1 in self.tile.shape else 2
        for line in range(0, length, _LINE_BYTES // self.item):
            distance = builder.constant(start.type, ahead.value + line)
            self._prefetch_at(builder.value("arith.addi", [start, distance]), locality)

    def _store(self, run: Run, data: ir.Value) -> None:
        place = [self.buffer, self._address(run)]

        def whole() -> list[ir.Value]:
            attributes = self._alignment(1)
            if BYPASSES in self.op.attributes and self._fills_lines(run):
                attributes = self._alignment(FULL_ALIGNMENT // self.item)
                attributes["nontemporal"] = ir.BoolAttr.get(True)
            builder.create("vector.store", [data, *place], [], attributes)
            return []

        def part() -> list[ir.Value]:
            if not run.is_uniform:
                operands = [*place, self._mask(run), data]
                builder.create("vector.maskedstore", operands, [], self._alignment(1))
            return []

        self._guarded(run, [], whole, part)

    def _fills_lines(self, run: Run) -> bool:
        """Memory takes a part of a line only by reading the rest."""
        line, is_aligned = (
            _LINE_BYTES // self.item,
            self.op.attributes["alignment"].value >= FULL_ALIGNMENT,
        )
        return is_aligned and run.width % line == 0 and run.start.is_multiple_of(line)

    def _mask(self, run: Run) -> ir.Value:
        return Lanes(self.thread.indices, {run.lane: range(len(run.positions))}).holds(run.guards)

    def _indexed(self, name: str, data: ir.Value, results: list[ir.Type]) -> ir.Operation:
        """A gather or a scatter of all the elements."""
        thread = self.thread
        lanes, point = lanes_of(thread, self.tile)
        (offset,) = thread.apply(self.op, "offset", point)
        guards = (*thread.apply(self.op, "guards", point), *self.owner)
        mask = lanes.holds([guard for guard in guards if not guard.is_nonnegative()])
        offsets = lanes.integer(offset, bits_of(offset) if self.displacement is None else 64)
        if self.displacement is not None:
            positions = thread.source_positions(self.displacement.type, self.tile)
            moved = vectors.pick(thread.values[self.displacement], positions)
            offsets = builder.value("arith.addi", [offsets, moved])
        operands = [self.buffer, thread.indices.index(ZERO), offsets, mask, data]
        return builder.create(name, operands, results, self._alignment(1))


def _first(run: Run) -> Run:
    """The run, with a start that is free of the lane even if the elements have gaps."""
    return replace(run, start=run.start.substitute(bind([run.lane], [ZERO])))
