"""Packs buffers into one arena, so that those which are alive together do not overlap."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlc.indexing import round_up
from torch_mlc.plan import ARENA_ALIGNMENT

# Comparing all that are alive together takes quadratic time. Among many, a small one goes last.
_CROWDED, _SMALL_BYTES = 64, 16 << 10


@dataclass(eq=False)
class Lifetime:
    """A buffer that is in use from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def pack(buffers: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """Offsets in bytes. The largest buffer goes first, and each takes the lowest gap that fits."""
    neighbours: dict[Lifetime, list[Lifetime]] = defaultdict(list)
    alive: list[Lifetime] = []
    apart: dict[Lifetime, None] = {}
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        alive = [other for other in alive if other.last >= buffer.first]
        if len(alive) >= _CROWDED and buffer.size <= _SMALL_BYTES:
            apart[buffer] = None
            continue
        for other in alive:
            neighbours[other].append(buffer)
            neighbours[buffer].append(other)
        alive.append(buffer)
    offsets: dict[Lifetime, int] = {}
    for buffer in sorted((b for b in buffers if b not in apart), key=lambda buffer: -buffer.size):
        taken = sorted((offsets[n], n.size) for n in neighbours[buffer] if n in offsets)
        offset = 0
        for start, size in taken:
            if offset + buffer.size <= start:
                break
            offset = max(offset, round_up(start + size, ARENA_ALIGNMENT))
        offsets[buffer] = offset
    end = max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
    for buffer in apart:
        offsets[buffer] = round_up(end, ARENA_ALIGNMENT)
        end = offsets[buffer] + buffer.size
    return offsets


def share_regions(buffers: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """For buffers whose sizes are only typical, the numbers of regions, each of which will be as
    large as its largest buffer. A buffer takes the free region that is nearest to it in size."""
    regions: list[Lifetime] = []
    numbers: dict[Lifetime, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        free = [region for region in regions if region.last < buffer.first]
        region = min(free, key=lambda region: abs(region.size - buffer.size), default=None)
        if region is None:
            regions.append(region := Lifetime(0, buffer.first, buffer.last))
        region.size, region.last = max(region.size, buffer.size), buffer.last
        numbers[buffer] = regions.index(region)
    return numbers
