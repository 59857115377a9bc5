"""What one block of a kernel with no matmul asks of the hardware, under a schedule.

Accesses are counted by trying them: the offsets of a warp's lanes, and of a patch of the tile, are
evaluated at a place in the middle of the domain.
"""

import math
from collections import Counter
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from torch_mlc.analysis.kernel.access_patterns import Pattern
from torch_mlc.analysis.kernel.summary import Summary
from torch_mlc.indexing import Expr, ceil_div, round_up
from torch_mlc.ir.schedule import (
    CROSSING_BYTES,
    JAMMED_THREADS,
    WARP,
    Schedule,
    Sizes,
    ThreadLayout,
)
from torch_mlc.passes.scheduling.row_schedules import stashed_tiles
from torch_mlc.targets.description import Target

SECTOR, LINE = 32, 128
_MAX_SAMPLES, _STORE_PLACES = 1024, 3
# So small a buffer stays in the L1 cache from block to block.
_CACHED_BYTES = 32 << 10
# The instructions of a division by a constant, and of one step of a reduction across lanes.
_DIVISION, _SHUFFLE = 4, 4
# A guarded load of a buffer of its own: the test, the address and the zeros.
_PIECE = 6
_LONE_LANE = 12  # The instructions of an access by one lane of a ragged vector.
_SPILL = 16  # The accesses that each missing register causes.
# Only a patch's registers are counted closely. Any other kernel that seems short lacks many more.
_UNPLANNED_SPILL = 80
_BASE_INSTRUCTIONS, _BASE_REGISTERS, _MAX_REGISTERS = 24, 20, 255
# About what ptxas keeps in flight. Of many more loads than that, it holds most to the end.
_LOADED_REGISTERS, _MANY_LOADED, _HELD_SHARE = 64, 192, 0.8
_IN_FLIGHT_SHARE = 0.6
# It interleaves the work on a thread's elements, which takes registers unless it is short.
_SHORT_WORK, _INSTRUCTIONS_A_REGISTER, _MAX_INTERLEAVED = 20, 20, 160
_SM_REGISTERS, _SM_THREADS, _SM_BLOCKS = 1 << 16, 2048, 32


class Usage(NamedTuple):
    """`memory_bytes` and `footprint` are for the whole kernel, and the rest for one block."""

    blocks: int
    warps: int
    resident: int
    """The blocks that an SM holds at once: its occupancy."""
    memory_bytes: float
    footprint: float
    sectors: float
    """Those that pass between the SM and the L2 cache, in `lines`."""
    lines: float
    stored_sectors: float
    """Summed over its warps' stores, which the L2 cache takes a line at a time."""
    stored_lines: float
    atomics: float
    unread: float
    """The bytes of the lines that it reads, and below writes, that are left to other blocks."""
    unwritten: float
    partial: float
    """The stored sectors of which a part is left to another store."""
    crowded: float
    """Its requests for sectors that the neighbouring blocks read too."""
    wavefronts: float
    """The cycles of the L1 cache."""
    instructions: float
    """Of one warp."""
    code: float
    """Those in the kernel's text, where a loop's count once."""
    trips: float
    """The waits for memory that follow one another."""
    barriers: float


def usage_of(kernel: Summary, schedule: Schedule, target: Target) -> Usage:
    (rows, columns), tile = (kernel.rows.hint, kernel.columns.hint), schedule.tile
    is_shifted = kernel.row_shift(schedule.vector[1]) != 0
    across = ceil_div(columns + (schedule.vector[1] - 1) * is_shifted, tile[1])
    steps = across if kernel.totals or kernel.scans else 1
    threads, elements = schedule.thread_count // schedule.cluster, _held(schedule)
    blocks = ceil_div(rows, tile[0]) * (across // max(steps, 1)) * schedule.cluster
    warps, is_kept = ceil_div(threads, WARP), _is_kept(kernel, schedule, steps, target)
    rereads = steps > 1 and not is_kept
    sectors = lines = stored = stored_lines = atomics = wavefronts = loaded = crowded = 0.0
    instructions, transposed = float(kernel.instructions * math.prod(elements)), 0
    refetched, partial, shared, unused = 0.0, 0.0, 0, [0.0, 0.0]
    for pattern, count in _alike(kernel.patterns).items():
        crossed = _crossed_layout(kernel, pattern, schedule, steps)
        shared += bool(crossed) * count * len(pattern.shifts) * math.prod(tile) * pattern.itemsize
        use = _access(
            kernel, pattern, schedule, is_shifted, crossed if shared < CROSSING_BYTES else None
        )
        if pattern.streams and len(pattern.shifts) == 1 and not pattern.is_atomic:
            wanted = min(tile[0], rows) * min(tile[1], columns) * pattern.itemsize
            touched = _tile_traffic(kernel, pattern, tile)[1] * LINE
            unused[pattern.is_load] += count * max(touched - wanted, 0) / schedule.cluster
        times = count * (pattern.passes if rereads else 1)
        instructions += times * use.instructions
        wavefronts += times * use.requests * use.wavefronts * warps * pattern.share
        if pattern.is_load:
            transposed += count * len(pattern.shifts) * use.is_transposed
            # In a long loop, ptxas takes one of a thread's rows after the other.
            if steps > 1 and pattern.streams and use.bytes == pattern.itemsize:
                is_pair = schedule.vector[0] > 1 and pattern.step(kernel.row) == 1
                refetched += is_pair * count * pattern.elements * pattern.itemsize
            loaded += count * use.requests * max(use.bytes / 4, 1)
            if pattern.elements * pattern.itemsize > _CACHED_BYTES:
                own, whole = _tile_traffic(kernel, pattern, tile)
                sectors += times * own * pattern.share / schedule.cluster
                lines += times * whole * pattern.share / schedule.cluster
                is_thin = tile[0] < min(rows, SECTOR // pattern.itemsize)
                if is_thin and pattern.streams and pattern.step(kernel.row) == 1:
                    crowded += times * own * pattern.share / schedule.cluster
        elif pattern.is_atomic:
            atomics += count * use.requests * use.sectors * warps
        else:
            stores = count * use.requests * warps * use.share / (1 if use.steps else steps)
            stored += stores * use.sectors
            stored_lines += stores * use.lines
            partial += stores * use.partial
    # The vectors at a row's two ends go lane by lane, and the rest of their warp waits.
    is_ragged = is_shifted or columns % schedule.vector[1] != 0
    ends = is_ragged * min(2, 2 * WARP / schedule.threads[1]) * elements[0] / across
    lone = ends * schedule.vector[1] * sum(p.streams * len(p.shifts) for p in kernel.patterns)
    instructions += _LONE_LANE * lone
    # Lanes beyond the edge ask for nothing.
    filled = min(columns / max(across * tile[1], 1), 1) * min(rows / tile[0], 1)
    fetched = filled / max(min(columns / tile[1], 1) * min(rows / tile[0], 1), 1e-9)
    passes = max((pattern.passes for pattern in kernel.patterns), default=1) if rereads else 1
    room = min(_MAX_REGISTERS, _SM_REGISTERS // max(threads, JAMMED_THREADS * bool(kernel.jam)))
    registers = _registers(kernel, schedule, loaded, steps, room)
    spilled = max(registers - room, 0) * (_SPILL if kernel.jam else _UNPLANNED_SPILL)
    resident = min(
        _SM_REGISTERS // (threads * min(round_up(int(registers), 8), room)), _SM_THREADS // threads
    )
    resident = min(resident, target.shared_memory_bytes // min(shared + 1, CROSSING_BYTES))
    resident = min(resident, max(_SM_THREADS // 2 // threads, 1) if is_kept else _SM_BLOCKS)
    footprint = sum(touched_bytes(kernel).values())
    in_flight = footprint * min(target.processors * resident / max(blocks, 1), 1)
    is_long = in_flight > target.costs.cache_capacity
    sharing = schedule.threads[1] if kernel.totals or kernel.scans else 1
    exchanges = len(kernel.totals) * elements[0] * math.log2(sharing) * _SHUFFLE
    meets = not schedule.layout().keeps_rows_in_warps
    return Usage(
        blocks=blocks,
        warps=warps,
        resident=int(resident),
        memory_bytes=sum(touched_bytes(kernel, rereads and is_long).values()) + refetched * is_long,
        footprint=footprint,
        sectors=steps * sectors * fetched,
        lines=steps * lines * fetched,
        stored_sectors=steps * stored * filled,
        stored_lines=steps * stored_lines * filled,
        atomics=steps * atomics * filled,
        unread=steps * unused[True] * fetched,
        unwritten=steps * unused[False] * fetched,
        partial=steps * partial * filled,
        crowded=steps * crowded * fetched,
        wavefronts=steps * (wavefronts * filled + spilled * warps),
        instructions=_BASE_INSTRUCTIONS + steps * (instructions + spilled) + exchanges,
        code=instructions * (steps if is_kept else 1),
        trips=(1 if is_kept else steps * passes) * max(loaded / _LOADED_REGISTERS, transposed, 1),
        barriers=kernel.stages * meets * (1 if schedule.cluster == 1 else 4),
    )


@lru_cache(maxsize=256)
def _alike(patterns: tuple[Pattern, ...]) -> Counter[Pattern]:
    """Accesses that lie whole lines apart cost the same, as do the parts of a concatenation."""

    def nearest(pattern: Pattern) -> Pattern:
        line, start = LINE // pattern.itemsize, pattern.offset.terms.get((), 0)
        return pattern._replace(offset=pattern.offset - start // line * line, buffer=0)

    return Counter(map(nearest, patterns))


def _held(schedule: Schedule) -> Sizes:
    return schedule.layout().held(schedule.tile)


def _is_kept(kernel: Summary, schedule: Schedule, steps: int, target: Target) -> bool:
    """Whether `mlc-keep-rows` will hold a row of several tiles in shared memory."""
    sizes = [p.itemsize for p in kernel.patterns if p.streams and p.is_load and p.passes > 1]
    if steps == 1 or schedule.tile[0] > 1 or not sizes or kernel.columns.constant is None:
        return False
    threads, held = schedule.thread_count // schedule.cluster, math.prod(_held(schedule))
    return stashed_tiles(steps, threads, sizes * held, target, has_weights=True) > 0


def _registers(kernel: Summary, schedule: Schedule, loaded: float, steps: int, room: int) -> float:
    elements = math.prod(_held(schedule))
    if kernel.jam:  # The patch's sums, and the weights of the window's rows that it spans.
        *outer, _ = [count for count in kernel.jam if count > 1]
        taps = min(len(p.shifts) for p in kernel.patterns if p.is_load and len(p.shifts) > 1)
        live = math.prod(kernel.jam) + math.prod(outer) * math.sqrt(taps)
        return max(_BASE_REGISTERS + elements * live, min(2 * _BASE_REGISTERS + loaded, room))
    if loaded > _MANY_LOADED:
        return _BASE_REGISTERS + _HELD_SHARE * loaded
    streams = sum(pattern.streams and pattern.is_load for pattern in kernel.patterns)
    held = elements * (len(kernel.totals) / max(kernel.stages, 1) if steps > 1 else streams)
    held *= bool(kernel.totals) * (steps > 1 or kernel.rereads_rows)
    in_flight = min(_IN_FLIGHT_SHARE * loaded, _LOADED_REGISTERS)
    long = min(max(kernel.instructions - _SHORT_WORK, 0), _MAX_INTERLEAVED)
    working = elements * long / _INSTRUCTIONS_A_REGISTER
    return _BASE_REGISTERS + max(in_flight + held * (steps > 1), held) + working


def touched_bytes(kernel: Summary, each_pass: bool = False) -> dict[tuple[int, bool], float]:
    """For each buffer that is read or written."""
    points, touched = (kernel.rows * kernel.columns).hint, dict[tuple[int, bool], float]()
    for pattern in kernel.patterns:
        key, size = (pattern.buffer, pattern.is_load), pattern.itemsize
        size *= pattern.passes if each_pass else 1
        so_far = touched.get(key, 0) + points * len(pattern.shifts) * size
        touched[key] = min(so_far, pattern.elements * size)
    return touched


class _Access(NamedTuple):
    """A thread's `requests` for one tile, and what each takes for its whole warp."""

    requests: float
    bytes: int
    instructions: float
    wavefronts: float
    lines: float
    sectors: float
    partial: float
    share: float
    """Of the warps, those that have anything to store."""
    steps: bool
    is_transposed: bool
    """Through shared memory, whose barrier no later load can pass."""


def _access(
    kernel: Summary,
    pattern: Pattern,
    schedule: Schedule,
    is_shifted: bool,
    crossed: ThreadLayout | None,
) -> _Access:
    extents = kernel.rows, kernel.columns
    moves = _moves(pattern.offset, *extents)
    held = [n if is_moved else 1 for n, is_moved in zip(_held(schedule), moves, strict=True)]
    width, covered = _run_of(pattern, *extents, schedule.vector, is_shifted)
    layout, extra = schedule.layout(), 0
    if crossed:
        layout, extra, width, covered = crossed, 2, 1, 1
    lanes = layout.threads, layout.strides, layout.vector
    size = width * pattern.itemsize
    # A store that straddles sectors costs much more, so it is tried at several alignments.
    places = range(1 if pattern.is_load else _STORE_PLACES)
    tried = (
        _warp_traffic(pattern.offset, *extents, lanes, pattern.itemsize, size, n) for n in places
    )
    lines, sectors, partial = map(fmean, zip(*tried, strict=True))
    runs, count = math.prod(held) / covered, len(pattern.shifts)
    # A stencil's loads are guarded, and half precision is converted.
    each = 1 + extra + (count > 1) + (width if pattern.itemsize == 2 else 0) * pattern.share
    each += _PIECE * (pattern.share < 1)
    divisions = _DIVISION * sum(
        count * max(held[0] ** down * held[1] ** across / covered, 1)
        for (down, across), count in _divisions(pattern.offset, *extents).items()
    )
    sharers = math.prod(n for n, moved in zip(schedule.threads, moves, strict=True) if not moved)
    return _Access(
        requests=runs * count,
        bytes=size,
        instructions=runs * (count * each + 1) + divisions,
        wavefronts=max(lines, sectors * SECTOR / LINE) + extra,
        lines=lines,
        sectors=sectors,
        partial=partial,
        share=1 / max(sharers / WARP, 1),
        steps=moves[1],
        is_transposed=bool(extra),
    )


@lru_cache(maxsize=8192)
def _moves(offset: Expr, rows: Expr, columns: Expr) -> tuple[bool, bool]:
    """Whether it does with the row, and with the column."""
    bare = Summary(rows, columns, ())
    return offset.depends_on(bare.row), offset.depends_on(bare.column)


@lru_cache(maxsize=8192)
def _run_of(
    pattern: Pattern, rows: Expr, columns: Expr, vector: Sizes, is_shifted: bool
) -> tuple[int, int]:
    """The elements that one instruction moves, and the places of the tile that they serve."""
    bare, width, covered = Summary(rows, columns, ()), 1, 1
    for axis, along in enumerate(((bare.row, rows), (bare.column, columns))):
        most = vector[axis] * pattern.offset.depends_on(along[0])
        for n in (n for n in (16, 8, 4, 2) if covered < n <= most):
            is_slid = is_shifted and axis == 1 and pattern.start_of_run(*along, n) is not None
            is_slid = is_slid and not any(shift % n for shift in pattern.shifts)
            if is_slid or pattern.is_vector(*along, n):
                width = covered = n
            elif pattern.is_load and pattern.is_uniform(*along, n):
                width, covered = 1, n
    return width, covered


@lru_cache(maxsize=8192)
def _divisions(offset: Expr, rows: Expr, columns: Expr) -> Counter[tuple[bool, bool]]:
    """By what they move with: one of the row alone is shared along the columns."""
    counts = Counter[tuple[bool, bool]]()
    for term in (Expr({monomial: 1}) for monomial in offset.terms):
        counts[_moves(term, rows, columns)] += term.divisions
    return counts


def _crossed_layout(
    kernel: Summary, access: Pattern, schedule: Schedule, steps: int
) -> ThreadLayout | None:
    """As `mlc-assign-layouts` decides."""
    is_down = access.step(kernel.row) == 1 and access.step(kernel.column).high > 1
    if not is_down or steps > 1 or not (access.is_load or kernel.totals):
        return None
    return schedule.crossed(bool(kernel.totals))


def _offsets(
    offset: Expr, rows: Expr, columns: Expr, down: list[int], across: list[int]
) -> list[int]:
    bare = Summary(rows, columns, ())
    points = dict.fromkeys(bare.row.leaves, down) | dict.fromkeys(bare.column.leaves, across)
    return offset.sampled(points, len(down))


def _middle(size: Expr, farthest: int, onward: int = 0) -> int:
    """A place from which to sample, aligned beyond the farthest distance from it."""
    reach = 1 << farthest.bit_length()
    return (size.hint // 3 // reach + onward) % max(size.hint // reach, 1) * reach


@lru_cache(maxsize=8192)
def _warp_traffic(
    offset: Expr,
    rows: Expr,
    columns: Expr,
    lanes: tuple[Sizes, ...],
    itemsize: int,
    size: int,
    onward: int,
) -> tuple[int, int, int]:
    """The lines, the sectors and the partly used sectors of one request, in which each lane takes
    `size` bytes."""
    threads, strides, vector = lanes
    down, across = (
        [lane // strides[axis] % threads[axis] * vector[axis] for lane in range(WARP)]
        for axis in (0, 1)
    )
    top, left = (
        _middle(rows, max(down), onward),
        _middle(columns, max(across), 2 * onward + onward // 2),
    )
    places = ((top + r, left + c) for r, c in zip(down, across, strict=True))
    inside = [(r, c) for r, c in places if r < rows.hint and c < columns.hint] or [(0, 0)]
    found = _offsets(offset, rows, columns, [r for r, _ in inside], [c for _, c in inside])
    starts = {each * itemsize // size * size for each in found}
    uses = Counter(start // SECTOR for start in starts).values()
    return len({start // LINE for start in starts}), len(uses), sum(n * size < SECTOR for n in uses)


def _tile_traffic(kernel: Summary, load: Pattern, tile: Sizes) -> list[float]:
    """The distinct sectors and lines of a tile. The L1 cache serves what is read again."""
    extents = kernel.rows, kernel.columns
    sizes = zip(tile, extents, _moves(load.offset, *extents), strict=True)
    rows, columns = (min(n, size.hint) if moves else 1 for n, size, moves in sizes)
    down = min(rows, max(_MAX_SAMPLES // columns, math.isqrt(_MAX_SAMPLES)))
    if len(load.shifts) == 1 and load.step(kernel.column) == 1:  # Whole runs are sampled.
        down = min(rows, max(_MAX_SAMPLES // columns, 2))
    elif len(load.shifts) == 1 and load.step(kernel.row) == 1:
        down = min(rows, _MAX_SAMPLES // 2)
    patch = down, min(columns, _MAX_SAMPLES // down)
    found = _patch_traffic(
        load.offset, kernel.rows, kernel.columns, patch, load.itemsize, load.shifts
    )
    scale = rows * columns / math.prod(patch)
    return [count * scale for count in found]


@lru_cache(maxsize=8192)
def _patch_traffic(
    offset: Expr, rows: Expr, columns: Expr, patch: Sizes, itemsize: int, shifts: Sizes
) -> tuple[int, ...]:
    down, across = (
        range(start := _middle(size, n - 1), max(min(start + n, size.hint), 1))
        for size, n in zip((rows, columns), patch, strict=True)
    )
    found = _offsets(offset, rows, columns, sorted([*down] * len(across)), [*across] * len(down))
    own = {each * itemsize // SECTOR for each in found}
    apart = {shift * itemsize // SECTOR for shift in shifts}
    sectors = {sector + shift for shift in apart for sector in own}
    return tuple(len({n * SECTOR // size for n in sectors}) for size in (SECTOR, LINE))
