"""A producer's load of an operand whose rows start at any address, such as those of an odd width.

No copy engine takes such rows. So a thread reads the two aligned vectors that its own lies across,
and slides it into place: two loads for eight halves, in place of eight.
"""

from dataclasses import replace

from torch_mlir import ir

from torch_mlc.indexing import MAX_SIZE
from torch_mlc.ir import builder
from torch_mlc.ir.rewriting import users
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.runs import Run
from torch_mlc.passes.gpu.accesses import GpuAccess
from torch_mlc.plan import FULL_ALIGNMENT

# A producer waits for each step's loads, so they should come from the L2 cache by then.
_STEPS_AHEAD = 4


def fills_ring(load: ir.Operation) -> bool:
    return [user.name for user in users(load.result)] == ["mlc.fill"]


class RealignedLoad(GpuAccess):
    def _read(self) -> ir.Value:
        if not (runs := self._misaligned_runs()):
            return super()._read()
        covers = [self._cover_of(run) for run in runs]
        loaded = iter(self._load_all([read for cover in covers for read in cover]))
        self._prefetch_later_steps(runs)
        pieces = []
        for run, (_, last) in zip(runs, covers, strict=True):
            distance = self.thread.indices.integer(last.start - run.start, 32)
            window = vectors.concatenate([next(loaded), next(loaded)])
            pieces.append(self._without_neighbours(run, vectors.slide(window, distance)))
        return self._in_order(runs, pieces)

    def _misaligned_runs(self) -> list[Run]:
        """None unless the tile falls into whole vectors, which lack only their alignment."""
        width, size = FULL_ALIGNMENT // self.itemsize, self.buffer.type.shape[0]
        is_plain = self.displacement is None and self.itemsize == 2 and 0 <= size < MAX_SIZE
        axes = [axis for widest, axis in self._widths() if widest == width]
        if not is_plain or not axes or self.op.attributes["alignment"].value < FULL_ALIGNMENT:
            return []
        runs = list(self._runs_of(axes[0], width))
        is_contiguous = not any(run.repeats or run.start.depends_on(run.lane) for run in runs)
        return runs if is_contiguous and not all(map(self._is_possible, runs)) else []

    def _cover_of(self, run: Run) -> list[Run]:
        """They reach into the rows beside it, so only the buffer's end can make them ragged."""
        last, size = run.start.ceil_div(run.width) * run.width, self.buffer.type.shape[0]
        whole = replace(run, guards=tuple(run.touched_guards))
        return [whole.moved_to(start, size) for start in (last - run.width, last)]

    def _without_neighbours(self, run: Run, data: ir.Value) -> ir.Value:
        if run.is_uniform:
            return data
        indices = self.thread.indices

        def masked() -> ir.Value:
            with indices.scope():
                inside = [indices.holds(run.guards_at(lane)) for lane in range(run.width)]
            return builder.select(
                vectors.from_elements(inside), data, builder.constant(data.type, 0)
            )

        is_whole = indices.holds(run.whole_guards)
        is_ragged = builder.value("arith.xori", [is_whole, builder.constant(is_whole.type, 1)])
        return builder.rarely(is_ragged, masked, data)

    def _prefetch_later_steps(self, runs: list[Run]) -> None:
        thread, elements = self.thread, self.thread.elements(self.tile)
        for run in runs:
            row, k = thread.coordinates(self.tile, elements[run.positions[0]])
            (later,) = thread.apply(self.op, "offset", (row, k + _STEPS_AHEAD * self.tile.shape[1]))
            address = thread.indices.index(later)
            last = builder.constant(address.type, self.buffer.type.shape[0] - 1)
            self._prefetch_at(builder.value("arith.minui", [address, last]), locality=2)
