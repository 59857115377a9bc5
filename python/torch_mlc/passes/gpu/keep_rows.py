"""Keeps a row in shared memory, if it is too wide for registers."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.module import tile_programs
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, clone, operations, produced_by, replace
from torch_mlc.ir.schedule import Schedule, schedule_of
from torch_mlc.passes.gpu.tile_loads import reads_own_row
from torch_mlc.passes.scheduling.row_schedules import stashed_tiles
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class KeepRows(TargetPass):
    """Unrolls the short loops of a kernel that passes over a row again, and reads it only once.

        for { mlc.load %x }        %a = mlc.load %x;  %s = mlc.stash(%a)   (for each step)
        linalg.reduce         ->   linalg.reduce
        for { mlc.load %x }        mlc.unstash(%s)                         (for each step)

    Shared memory holds three times as many half-precision elements as the registers do in f32,
    and it is the bytes held by an SM that hide the time which a row spends being reduced. Of a
    row that nearly fills shared memory and has weights, a tile or two stay in registers.
    """

    name = "mlc-keep-rows"

    def run_for(self, module: ir.Module, target: Target) -> None:
        for program in tile_programs(module):
            loops = [op for op in operations(body(program)) if op.name == "scf.for"]
            trips = {_trips(loop) for loop in loops}
            steps = trips.pop() if len(trips) == 1 else None
            # Several rows to a tile would spill, as the loads of all steps start at once.
            if steps and schedule_of(program).tile[0] == 1 and _stores_last(program, loops):
                _keep_row(program, loops, steps, target)


def _keep_row(program: ir.Operation, loops: list[ir.Operation], steps: int, target: Target) -> None:
    schedule = schedule_of(program)
    threads = schedule.thread_count // schedule.cluster
    elements = math.prod(schedule.tile) // schedule.thread_count
    loads = _tile_loads([op for loop in loops for op in operations(body(loop))], schedule)
    has_weights = len(_of_own_row(loads)) < len(loads)
    # Weights that several passes read are kept only if there is room, since the cache has them.
    choices: list[Callable[[list[ir.Operation]], list[ir.Operation]]] = [list, _of_own_row]
    for choose in choices:
        if not (kept := _repeated(choose(loads))):
            return
        itemsizes = [element_bytes(same[0].result.type.element_type) for same in kept] * elements
        if stashed := stashed_tiles(steps, threads, itemsizes, target, has_weights=has_weights):
            break
    else:
        return
    for loop in loops:
        _unroll(loop, steps)
    # The first tile may be ragged, and is then loaded faster if it is stashed.
    in_registers = range(len(kept), len(kept) * (1 + steps - stashed))
    repeated = _repeated(choose(_tile_loads(operations(body(program)), schedule)))
    for number, (first, *again) in enumerate(repeated):
        (_reuse if number in in_registers else _keep)(first, again)


def _tile_loads(ops: list[ir.Operation], schedule: Schedule) -> list[ir.Operation]:
    loads = (op for op in ops if op.name == "mlc.load")
    return [op for op in loads if tuple(op.result.type.shape) == schedule.tile]


def _of_own_row(loads: list[ir.Operation]) -> list[ir.Operation]:
    return [*filter(reads_own_row, loads)]


def _constant(value: ir.Value) -> int | None:
    op = produced_by(value, "arith.constant")
    return None if op is None else op.attributes["value"].value


def _trips(loop: ir.Operation) -> int | None:
    start, stop, step = map(_constant, list(loop.operands)[:3])
    is_flat = all(op.name != "scf.for" for op in operations(body(loop)))
    return stop if is_flat and (start, step) == (0, 1) else None


def _stores_last(program: ir.Operation, loops: list[ir.Operation]) -> bool:
    """A store before the last loop could change what that loop loads."""
    ops = operations(body(program))
    earlier = ops[: ops.index(loops[-1])] + [
        op for loop in loops[:-1] for op in operations(body(loop))
    ]
    return all(op.name not in ("mlc.store", "mlc.store_at") for op in earlier)


def _repeated(loads: list[ir.Operation]) -> list[list[ir.Operation]]:
    """The loads, grouped by what they read. The steps of all loops count as one."""

    def name(value: ir.Value) -> Hashable:
        is_step = isinstance(value, ir.BlockArgument) and value.owner.owner.name == "scf.for"
        is_fixed = isinstance(value.type, ir.IndexType) and _constant(value) is not None
        return (
            "step" if is_step and value.arg_number == 0 else _constant(value) if is_fixed else value
        )

    groups = defaultdict(list)
    for op in loads:
        maps = op.attributes["offset"], op.attributes["guards"]
        groups[(*maps, *map(name, op.operands))].append(op)
    return [same for same in groups.values() if len(same) > 1]


def _unroll(loop: ir.Operation, steps: int) -> None:
    *ops, last = operations(body(loop))
    carried = list(loop.operands)[3:]
    with ir.InsertionPoint(loop), loop.location:
        for step in range(steps):
            values = [builder.constant(ir.IndexType.get(), step), *carried]
            mapping = dict(zip(body(loop).arguments, values, strict=True))
            for op in ops:
                clone(op, mapping)
            carried = [mapping.get(value, value) for value in last.operands]
    replace(loop, carried)


def _reuse(first: ir.Operation, again: list[ir.Operation]) -> None:
    for load in again:
        replace(load, [first.result])


def _keep(first: ir.Operation, again: list[ir.Operation]) -> None:
    tile = first.result.type
    with ir.InsertionPoint.after(first), first.location:
        stash = builder.value(
            "mlc.stash", [first.result], ir.MemRefType.get(tile.shape, tile.element_type)
        )
    for load in again:
        with ir.InsertionPoint(load), load.location:
            replace(load, [builder.value("mlc.unstash", [stash], tile)])
