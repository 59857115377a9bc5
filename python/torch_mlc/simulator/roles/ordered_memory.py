"""Shared memory whose accesses are checked against vector clocks."""

from dataclasses import dataclass

import numpy as np

from torch_mlc.simulator.memory import CHUNK, SharedMemory
from torch_mlc.simulator.numbers import Array
from torch_mlc.simulator.program import SharedBuffer
from torch_mlc.simulator.races import NO_BARRIER, READ, WRITE
from torch_mlc.simulator.roles.clocks import FENCED, SEEN, Clocks
from torch_mlc.simulator.threads import Threads

_NO_FENCE = "no fence.proxy.async orders it with"


@dataclass(frozen=True)
class Accessors:
    """Each is an agent at a time, which works for thread `who` and knows `table[row]`."""

    who: Array
    agent: Array
    time: Array
    table: Array
    row: Array
    in_async_proxy: bool = False

    @classmethod
    def of_threads(cls, clocks: Clocks, who: Array, first_agent: int = 0) -> "Accessors":
        return cls(who, first_agent + clocks.own[who], clocks.now(who), clocks.table, who)

    def seen(self, accessor: Array, agent: Array, plane: int = SEEN) -> Array:
        _, planes, agents = self.table.shape
        if plane >= planes:  # The kernel has no fence.
            return np.zeros_like(agent)
        return self.table.take((self.row[accessor] * planes + plane) * agents + agent)


class _Reads:
    """Those between two writes, sorted by unit. `entries` has rows of units, agents and times."""

    def __init__(self, entries: Array, units: int) -> None:
        # The default sort orders ties differently on each CPU, and a report names the first.
        order = entries[0].argsort(kind="stable")
        self._entries, self.left = entries[1:].take(order, 1), entries.shape[1]
        self._counts = np.bincount(entries[0], minlength=units)
        self._ends = self._counts.cumsum()

    def remove(self, units: Array) -> tuple[Array, Array]:
        """For each read of these units, the unit's place among them, and the agent and time."""
        counts = self._counts.take(units)
        places = np.arange(len(units)).repeat(counts)
        found = (self._ends.take(units) - counts.cumsum()).take(places) + np.arange(len(places))
        self._counts[units], self.left = 0, self.left - len(places)
        return places, self._entries.take(found, 1)


class Ledger:
    """For each unit of a buffer, the last write and all reads since. No access splits a unit."""

    def __init__(self, clocks: Clocks, elements: int, per_unit: int) -> None:
        self._clocks, self.per_unit = clocks, per_unit
        self._writer, self._written = np.zeros((2, elements // per_unit), np.int32)
        self._reads: list[_Reads] = []
        self._recent_reads: list[Array] = []

    def record(
        self, kind: str, elements: Array, threads: Threads, who: Array
    ) -> tuple[int, str] | None:
        """As `History.record`."""
        firsts = np.flatnonzero(elements % self.per_unit == 0)
        accessors = Accessors.of_threads(self._clocks, who[firsts])
        race = self.note(kind, elements[firsts, None] // self.per_unit, accessors)
        return race and (int(firsts[race[0]]), race[1])

    def note(self, kind: str, units: Array, by: Accessors) -> tuple[int, str] | None:
        """Accessor `i` accesses `units[i]`. Gives a race's flat position, and what is missing."""
        if race := self._check_last_write(units, by):
            return race
        entries = np.empty((3, *units.shape), np.int32)
        entries[0], entries[1], entries[2] = units, by.agent[:, None], by.time[:, None]
        if kind == READ:
            self._recent_reads.append(entries.reshape(3, -1))
            return None
        if race := self._retire_reads(units, by):
            return race
        self._writer[units], self._written[units] = entries[1:]
        return self._first(self._writer[units] != entries[1], units, by, NO_BARRIER)

    def _check_last_write(self, units: Array, by: Accessors) -> tuple[int, str] | None:
        writer, time = self._writer.take(units), self._written.take(units)
        each = np.arange(len(units))[:, None]
        race = self._first(by.seen(each, writer) < time, units, by, NO_BARRIER)
        if race or not by.in_async_proxy:
            return race
        return self._first(self._lacks_fence(by, each, writer, time), units, by, _NO_FENCE)

    def _lacks_fence(self, by: Accessors, accessor: Array, agent: Array, time: Array) -> Array:
        """For an access in the async proxy that follows the agent's."""
        return (agent < self._clocks.first_warp) & (by.seen(accessor, agent, FENCED) < time)

    def _first(
        self, faulty: Array, units: Array, by: Accessors, problem: str
    ) -> tuple[int, str] | None:
        if not faulty.any():
            return None
        i = int(faulty.argmax())
        writer, near = self._writer[units.flat[i]], by.who[i // units.shape[1]]
        return i, f"{problem} {self._clocks.describe(writer, WRITE, near)}"

    def _retire_reads(self, units: Array, by: Accessors) -> tuple[int, str] | None:
        """Whatever follows this write also follows the reads before it, so they are forgotten."""
        if self._recent_reads:
            self._reads.append(_Reads(np.concatenate(self._recent_reads, 1), len(self._writer)))
            self._recent_reads = []
        for reads in self._reads:
            places, (reader, time) = reads.remove(units.ravel())
            accessor = places // units.shape[1]
            racing, problem = by.seen(accessor, reader) < time, NO_BARRIER
            if by.in_async_proxy and not racing.any():
                racing, problem = self._lacks_fence(by, accessor, reader, time), _NO_FENCE
            if racing.any():
                i = racing.argmax()
                other = self._clocks.describe(reader[i], READ, by.who[accessor[i]])
                return int(places[i]), f"{problem} {other}"
        self._reads = [reads for reads in self._reads if reads.left > 0]
        return None


class OrderedMemory(SharedMemory):
    """Copies and matrix instructions move *chunks* of 16 bytes, named by their addresses."""

    def __init__(
        self, name: str, buffer: SharedBuffer, threads: Threads, clocks: Clocks, unit_bytes: int
    ) -> None:
        super().__init__(name, buffer, threads)
        self._threads, self._clocks, self._per_chunk = threads, clocks, CHUNK // self.data.itemsize
        per_unit = max(min(unit_bytes, buffer.alignment) // self.data.itemsize, 1)
        self.history = self._ledger = Ledger(clocks, len(self.data), per_unit)

    def load(self, threads: Threads, start: Array, mask: Array, alignment: int) -> Array:
        """Whole chunks are several times quicker to check than their elements."""
        if alignment != CHUNK or len(mask) != self._per_chunk or not mask.all():
            return super().load(threads, start, mask, alignment)
        who = threads.who()
        return threads.placed(self.load_chunks(start, who, READ).T, who)

    def load_chunks(self, index: Array, who: Array, op: str) -> Array:
        """A row for each of the threads."""
        addresses = self.address_of(index, who, CHUNK, op)[:, None]
        return self.read_chunks(addresses, Accessors.of_threads(self._clocks, who))[:, 0]

    def address_of(self, index: Array, who: Array, alignment: int, op: str) -> Array:
        index = self._threads.spread(index)[who]
        addresses = self.address + index * self.data.itemsize
        if (faulty := (addresses | self.address) % alignment != 0).any():
            what = f"misaligned {op} at element {index[faulty.argmax()]} of {self.name}"
            raise self._threads.fault(who[faulty.argmax()], f"{what}: it needs {alignment} bytes")
        return addresses

    def read_chunks(self, addresses: Array, by: Accessors) -> Array:
        """Accessor `i` reads at `addresses[i]`. The result has one more axis."""
        chunks = self._chunks(READ, addresses, by, self._threads.local_block[by.who])
        unwritten = self._chunks_of(self._unwritten).take(chunks, axis=0)
        if unwritten.any():
            first = int(unwritten.any(axis=-1).argmax())
            problem = ", which was never written"
            raise self._fault(first, addresses, by, f"uninitialized {READ}", problem)
        return self._chunks_of(self.data).take(chunks, axis=0)

    def write_chunks(self, addresses: Array, by: Accessors, blocks: Array, values: Array) -> None:
        chunks = self._chunks(WRITE, addresses, by, blocks)
        self._chunks_of(self.data)[chunks] = values.reshape(*chunks.shape, -1)
        self._chunks_of(self._unwritten)[chunks] = False

    def _chunks_of(self, elements: Array | None) -> Array:
        assert elements is not None
        return elements.reshape(-1, self._per_chunk)

    def _chunks(self, kind: str, addresses: Array, by: Accessors, blocks: Array) -> Array:
        chunks = (addresses - self.address) // CHUNK
        if (outside := (chunks < 0) | (chunks >= self.size // self._per_chunk)).any():
            what, detail = f"out-of-bounds {kind}", f", which has {self.size}"
            raise self._fault(int(outside.argmax()), addresses, by, what, detail)
        chunks += blocks[:, None] * (self.pitch // self._per_chunk)
        count = self._per_chunk // self._ledger.per_unit
        units = (chunks[..., None] * count + np.arange(count)).reshape(len(chunks), -1)
        if race := self._ledger.note(kind, units, by):
            raise self._fault(race[0] // count, addresses, by, f"racing {kind}", f": {race[1]}")
        return chunks

    def _fault(self, i: int, addresses: Array, by: Accessors, what: str, detail: str) -> Exception:
        element = (addresses.flat[i] - self.address) // self.data.itemsize
        what = f"{what} of element {element} of {self.name}{detail}"
        return self._threads.fault(by.who[i // addresses.shape[1]], what)


def swizzled(addresses: Array, width: int) -> Array:
    """Bits 7 and up of an address choose among the chunks of a row of `width` bytes."""
    return addresses ^ (addresses >> 3 & width - CHUNK)
