"""Refuses roles that would hang a GPU or compute nonsense, as far as their text shows it.

Whether each wait is for the right stage and phase shows only when they run, on the simulator.
"""

import math
from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.operands import is_copyable
from torch_mlc.indexing import round_up, variable
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.dot_schedule import WARPGROUP, DotSchedule, dot_schedule_of
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.instructions import instruction_of
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import apply_map, read_size
from torch_mlc.ir.module import PERSISTENT
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, nested_operations, users
from torch_mlc.ir.schedule import WARP, WARP_ROWS, ThreadLayout
from torch_mlc.ir.tile_layouts import tiles_of
from torch_mlc.passes.scheduling.dot_checks import block_count, check_dots, gpu_of, refuse
from torch_mlc.passes.scheduling.matmul_problem import SPARE_BYTES, scratch_bytes
from torch_mlc.plan import FULL_ALIGNMENT, MAX_PERSISTENT_BLOCKS

_SM_REGISTERS, _SWIZZLED_LINES = 1 << 16, 8
_COPIES = ("mlc.fill_async", "mlc.fill_gather")
_FILLS = ("mlc.fill", *_COPIES, "mlc.fill_box")


def field(op: ir.Operation, name: str) -> int:
    return int(op.attributes[name].value)


def threads_of(role: ir.Operation) -> int:
    """With those that stand idle. Registers are traded by whole warpgroups."""
    working = field(role, "threads") * field(role, "teams")
    return round_up(working, WARPGROUP if field(role, "registers") else WARP)


def check_roles(program: ir.Operation, consumer: ir.Operation, producer: ir.Operation) -> None:
    schedule = dot_schedule_of(program)
    if not (dots := find_operations(consumer, ["mlc.staged_dot", "mlc.held_dot"])):
        raise error_at(consumer, "the first role must hold an 'mlc.staged_dot' or 'mlc.held_dot'")
    held = [dot for dot in dots if dot.name == "mlc.held_dot"]
    check_dots(program, dots, [dot for dot in held if "role" not in dot.attributes])
    for dot in held:
        element = named(dot).lhs.type.element_type
        message = f"'{schedule.instruction}' cannot take {element} from registers"
        refuse(dot, {message: not instruction_of(schedule.unit, element).takes_sums})
    _check_shared_memory(program, schedule)
    _check_agreement(program, consumer, producer, schedule)
    _check_registers(consumer, producer)
    for role in (consumer, producer):
        _check_layouts(role)
    for ring in find_operations(program, ["mlc.ring"]):
        _check_fills(ring, schedule)
    for barriers in find_operations(program, ["mlc.barriers"]):
        _check_arrivals(barriers, (consumer, producer), schedule)


def _check_shared_memory(program: ir.Operation, schedule: DotSchedule) -> None:
    rings = [ring.result.type for ring in find_operations(program, ["mlc.ring"])]
    needed = sum(math.prod(ring.shape) * element_bytes(ring.element_type) for ring in rings)
    room = gpu_of(program).shared_memory_bytes - scratch_bytes(schedule) - SPARE_BYTES
    message = f"the rings need {needed} bytes of shared memory, and there is room for {room}"
    refuse(program, {message: needed > room})


def _check_agreement(
    program: ir.Operation, consumer: ir.Operation, producer: ir.Operation, schedule: DotSchedule
) -> None:
    ops = list(nested_operations(program))
    names, teams = {op.name for op in ops}, field(consumer, "teams")
    shares, reaches = (any(m in op.attributes for op in ops) for m in ("multicast", "cluster"))
    fixed = {
        "instruction": ("mlc.finish_dots" in names) != schedule.unit.is_asynchronous,
        "warps": field(consumer, "threads") != schedule.threads,
        "teams": teams > schedule.teams or (teams > 1) != bool(users(body(consumer).arguments[0])),
        "cluster": schedule.cluster == 1 and (shares or reaches),
    }
    for name in (name for name, differs in fixed.items() if differs):
        message = f"the roles do not match the schedule's {name}: edit that before pipelining"
        raise error_at(consumer, message)
    if reaches and not shares:
        raise error_at(consumer, "a signal can reach the cluster only if a box is multicast")
    copied = {named(op).ring for op in ops if op.name in _COPIES}
    for dot in (op for op in ops if op.name in ("mlc.staged_dot", "mlc.held_dot")):
        if schedule.unit.is_asynchronous and not copied.isdisjoint(dot.operands):
            refuse(dot, {"this needs 'copied' after copies": "copied" not in dot.attributes})
    threads = WARPGROUP if names & {"mlc.fill", *_COPIES} else 1
    if (field(producer, "teams"), field(producer, "threads")) != (1, threads):
        raise error_at(producer, f"the fills of this role need teams = 1 and threads = {threads}")
    _check_grid(program, ops)
    for role in (consumer, producer):
        if inner := find_operations(role, ["mlc.ring", "mlc.barriers"]):
            raise error_at(inner[0], f"'{inner[0].name}' must come before the roles")


def _check_grid(program: ir.Operation, ops: Sequence[ir.Operation]) -> None:
    persistent, cluster = (
        program.parent.attributes.get(PERSISTENT),
        dot_schedule_of(program).cluster,
    )
    counts = [(field(op, "step"), field(op, "limit")) for op in ops if op.name == "mlc.block_count"]
    wanted = [] if persistent is None else [(cluster, MAX_PERSISTENT_BLOCKS)]
    if counts != wanted or (persistent is not None and persistent.value != cluster):
        message = (
            f"'{PERSISTENT}' is the cluster's size, and needs 'mlc.block_count' with that step"
        )
        raise error_at(program, f"{message} and a limit of {MAX_PERSISTENT_BLOCKS}")
    most = block_count(program) if persistent is None else MAX_PERSISTENT_BLOCKS
    for op in (op for op in ops if op.name == "mlc.block_id"):
        if apply_map(op.attributes["count"].value)[0] != most:
            raise error_at(op, f"the count of 'mlc.block_id' must be the launch's most, {most}")


def _check_registers(consumer: ir.Operation, producer: ir.Operation) -> None:
    """A role that asks for registers waits, perhaps for ever, until another has given them up."""
    more, fewer = field(consumer, "registers"), field(producer, "registers")
    threads = threads_of(consumer) + threads_of(producer)
    start = min(more, _SM_REGISTERS // threads // 8 * 8)
    asked, held = more * threads_of(consumer) + fewer * threads_of(producer), start * threads
    errors = {
        "both roles must trade registers, or neither": bool(more) != bool(fewer),
        f"threads start with {start} registers, and the second role cannot gain any": fewer > start,
        f"the roles ask for {asked} registers, and their block has {held}": asked > held,
    }
    refuse(consumer, errors)


def _check_layouts(role: ir.Operation) -> None:
    for op in nested_operations(role):
        for tile in (value.type for value in tiles_of(op)):
            layout = ThreadLayout.of(tile)
            if layout is None or math.prod(layout.threads) != field(role, "threads"):
                message = "a tile lacks its role's layout: run mlc-assign-dot-layouts first"
                raise error_at(role, message)
            if any(width not in (1, 2, 4, 8) for width in layout.vector):
                raise error_at(op, "in a role, a layout's vector has 1, 2, 4 or 8 elements")
            period = [n * width for n, width in zip(layout.threads, layout.vector, strict=True)]
            if layout.by_warps:
                period[0] = math.prod(layout.threads) // WARP * WARP_ROWS
            if any(size > 1 and size % n for size, n in zip(tile.shape, period, strict=False)):
                raise error_at(
                    op, f"a tile of {tile.shape} is no multiple of its layout's {period}"
                )


def _check_fills(ring: ir.Operation, schedule: DotSchedule) -> None:
    (stages, rows, k), axis = ring.result.type.shape, 0 if field(ring, "transposed") else 1
    if stages != schedule.stages and not (stages == 1 and _holds_queries(ring.result)):
        message = "the ring does not match the schedule's stages: edit that before pipelining"
        raise error_at(ring, message)
    lines_at_once = WARPGROUP * FULL_ALIGNMENT // field(ring, "swizzle")
    line = field(ring, "swizzle") // element_bytes(ring.result.type.element_type)
    filled: set[int] = set()
    for fill in (op for op in users(ring.result) if op.name in _FILLS):
        is_tile = fill.name == "mlc.fill"
        count = named(fill).tile.type.shape[0] if is_tile else field(fill, "rows")
        filled.update(range(field(fill, "row"), field(fill, "row") + count))
        if not is_tile and not _runs_along(fill, ring.result.type, axis):
            raise error_at(fill, f"'{fill.name}' needs a ring that lies as its source does")
        lines = _SWIZZLED_LINES * (1 + ("multicast" in fill.attributes)) if axis else line
        if not is_tile and (count | field(fill, "row")) % lines:
            raise error_at(fill, f"'{fill.name}' must fill whole panels of its ring")
        if fill.name in _COPIES and (count if axis else k) % lines_at_once:
            raise error_at(fill, f"with this swizzle, copies take {lines_at_once} lines at a time")
    if len(filled) != rows:
        raise error_at(ring, f"only {len(filled)} of the ring's {rows} rows are filled")


def _holds_queries(ring: ir.Value) -> bool:
    dots = [op for op in users(ring) if op.name == "mlc.staged_dot" and named(op).lhs == ring]
    return bool(dots and find_operations(ring.owner.parent, ["mlc.held_dot"]))


def _runs_along(fill: ir.Operation, ring: ir.Type, axis: int) -> bool:
    if fill.name == "mlc.fill_box":
        return read_size(fill.attributes["strides"][axis]) == 1
    dims = [variable("i", field(fill, "rows")), variable("j", ring.shape[2])]
    (offset,), guards = (apply_map(fill.attributes[n].value, dims) for n in ("offset", "guards"))
    return is_copyable(offset, guards, dims[axis], element_bytes(ring.element_type))


def _check_arrivals(
    barriers: ir.Operation, roles: Sequence[ir.Operation], schedule: DotSchedule
) -> None:
    """A role may signal in several places, but only once in each way for each phase."""
    sources: dict[tuple[object, ...], int] = {}
    own = users(barriers.result)
    # Those that the producer uses guard stages. The others give teams or warpgroups their turns.
    guards_stages = any(op in own for op in nested_operations(roles[1]))
    by_warpgroups = not guards_stages and find_operations(roles[0], ["mlc.warpgroup_id"])
    for role in roles:
        for op in (op for op in find_operations(role, ["mlc.fill_box", "mlc.signal"]) if op in own):
            if op.name == "mlc.fill_box":
                sources[named(op).ring, field(op, "row")] = 1
                continue
            after, count = op.attributes["after"].value, field(role, "threads")
            count = WARPGROUP if by_warpgroups else count
            if after == "reads":
                count = max(count // WARP, 1) * (
                    schedule.cluster if "cluster" in op.attributes else 1
                )
            sources[role, after] = count
    given, wanted = sum(sources.values()), field(barriers, "arrivals")
    rings = find_operations(barriers.parent, ["mlc.ring"])
    (have,), stages = barriers.result.type.shape, {ring.result.type.shape[0] for ring in rings}
    if guards_stages:
        count = have if have in stages else schedule.stages
    else:
        count = schedule.threads // WARPGROUP if by_warpgroups else field(roles[0], "teams")
    errors = {
        f"each phase ends after {wanted} arrivals, but the roles make {given}": given != wanted,
        "no role waits for these barriers": all(op.name != "mlc.wait" for op in own),
        f"expected {count} barriers": have != count,
    }
    refuse(barriers, errors)
