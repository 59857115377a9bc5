"""Adds the matrix, copy and barrier instructions to the interpreter, and lets threads wait."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torch_mlc.errors import CompileError
from torch_mlc.simulator.interpreter import Interpreter
from torch_mlc.simulator.memory import CHUNK
from torch_mlc.simulator.numbers import Array
from torch_mlc.simulator.program import Instruction, Program
from torch_mlc.simulator.roles import warps
from torch_mlc.simulator.roles.barriers import Barriers
from torch_mlc.simulator.roles.clocks import SEEN, Clocks
from torch_mlc.simulator.roles.copies import Copies
from torch_mlc.simulator.roles.ordered_memory import OrderedMemory
from torch_mlc.simulator.roles.registers import Registers
from torch_mlc.simulator.roles.scheduler import Gate, Scheduler
from torch_mlc.simulator.roles.steps import LOOP_TEST, MOVE, Steps
from torch_mlc.simulator.roles.warpgroups import Wgmmas, is_marked
from torch_mlc.simulator.threads import WARP, WARPGROUP, KernelFault, Threads

_WGMMA = ("mlc.warpgroup_mma", "mlc.warpgroup_mma_held")
# The ops that all threads of a group must execute together.
_GROUPS = {
    "warp": (
        *("gpu.shuffle", "mlc.load_matrices", "mlc.warp_mma"),
        *("nvvm.bar.warp.sync", "nvvm.elect.sync"),
    ),
    "warpgroup": (
        *(*_WGMMA, "mlc.warpgroup_wait", "nvvm.setmaxregister"),
        *("nvvm.wgmma.commit.group.sync.aligned", "nvvm.wgmma.fence.aligned"),
        *("nvvm.wgmma.wait.group.sync.aligned", "mlc.synchronize_warpgroup"),
    ),
    "block": ("gpu.barrier",),
    "cluster": ("nvvm.cluster.arrive", "nvvm.cluster.arrive.relaxed", "nvvm.cluster.wait"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}

# These only rename registers, so they may take an accumulator that is in flight.
_RENAMING = (
    *("vector.extract_strided_slice", "vector.insert_strided_slice", "vector.interleave"),
    *("vector.shape_cast", "vector.shuffle"),
)
_CARRYING = (MOVE, "scf.for", "scf.while", *_WGMMA, "mlc.warpgroup_wait")

_ASYNC_PROXIES = ("async", "async.shared")


class RoleProgram:
    """What is worked out once for all launches."""

    def __init__(self, program: Program) -> None:
        self.program, self.steps = program, Steps(program, {*_GROUP_OF, "mlc.barrier_wait"})
        ops = list(program.body.walk())
        self.names = {op.name for op in ops}
        buffers = {
            op.results[0]: op.attributes["name"] for op in ops if op.name == "memref.get_global"
        }
        self.starting_sums = _starting_sums(self.steps)
        self.unit_bytes = dict.fromkeys(program.shared, CHUNK)
        for op in ops:
            if op.name == "nvvm.fence.proxy" and op.attributes["kind"] not in _ASYNC_PROXIES:
                raise CompileError(f"the simulator knows no fence.proxy.{op.attributes['kind']}")
            for name in (buffers[number] for number in op.operands if number in buffers):
                self.unit_bytes[name] = math.gcd(self.unit_bytes[name], _whole_bytes(program, op))


def _starting_sums(steps: Steps) -> set[int]:
    """The values that ordinary instructions compute in the registers that a wgmma takes."""
    ops = [step for step in steps.list if isinstance(step, Instruction)]
    sums, count = {op.operands[-1] for op in ops if op.name in _WGMMA}, 0
    sums.update(op.operands[0] for op in ops if op.name == "mlc.warpgroup_mma_held")
    while count < (count := len(sums)):
        for op in reversed(ops):
            if op.name == MOVE:
                sums.update(a for a, b in zip(op.operands, op.results, strict=True) if b in sums)
            elif op.name in _RENAMING and op.results[0] in sums:
                sums.update(op.operands)
    passing = (*_RENAMING, *_CARRYING, "arith.constant", "ub.poison")
    return sums & {result for op in ops if op.name not in passing for result in op.results}


def _whole_bytes(program: Program, op: Instruction) -> int:
    """The size of the aligned pieces of memory that an op never splits."""
    if op.name in ROLE_OPS:
        return CHUNK
    if op.name not in ("vector.load", "vector.store"):
        return 1
    vector = program.types[(*op.results, *op.operands)[0]]
    return math.gcd(vector.shape[0] * vector.dtype.itemsize, op.attributes.get("alignment", 1))


class RoleInterpreter(Interpreter):
    def __init__(self, code: RoleProgram, threads: Threads, grid: int) -> None:
        super().__init__(code.program, threads, grid)
        self._code, self.values = code, [None] * code.steps.value_count
        barriers = [name for name, memory in self.shared.items() if memory.data.dtype == np.int64]
        self.clocks = Clocks(
            threads,
            sum(self.shared[name].size for name in barriers),
            copies=bool(code.names & {"mlc.copy_async", "mlc.barrier_arrive_after_copies"}),
            fences="nvvm.fence.proxy" in code.names,
        )
        self.shared = {
            name: OrderedMemory(name, buffer, threads, self.clocks, code.unit_bytes[name])
            for name, buffer in code.program.shared.items()
        }
        self.barriers = Barriers(threads, self.clocks, [self.shared[name] for name in barriers])
        self.copies = Copies(threads, self.clocks, self.barriers)
        self.wgmmas = Wgmmas(threads, self.clocks)
        self.registers = Registers(threads, code.program)
        self._sizes = {"warp": WARP, "warpgroup": WARPGROUP, "block": threads.per_block}

    def run_kernel(self, arguments: Sequence[Any]) -> None:
        self.define(self.program.body.arguments, arguments)
        self.copies.sizes = [int(size[0]) for size in arguments if isinstance(size, np.ndarray)]
        together = partial(Gate, self._is_together, self._explain_absence)
        # A block's barrier is more often held up by a deadlock than the cause of one.
        gates = {name: together(0 if "warp" in group else 3) for name, group in _GROUP_OF.items()}
        gates["mlc.barrier_wait"] = Gate(self.barriers.has_ended, self.barriers.explain_wait, 2)
        gates["nvvm.setmaxregister"] = Gate(self._has_registers, self._explain_registers, 1)
        Scheduler(self._code.steps, self, gates).run()
        known = self.clocks.joined(self.threads.who(), self.threads.per_block)[:, SEEN]
        self.wgmmas.exit()
        self.copies.exit(known)
        self.barriers.exit(known)
        self.threads.exit()

    def apply(self, op: Instruction, operands: list[Any]) -> Any:
        if op.name not in _CARRYING and any(map(is_marked, operands)):
            if op.name in _RENAMING:
                marked = next(filter(is_marked, operands)).dtype
                operands = [value.astype(marked, copy=False) for value in operands]
            else:
                operands = [self.wgmmas.unmarked(op, v) if is_marked(v) else v for v in operands]
        if not self._code.starting_sums.isdisjoint(op.results):
            self.wgmmas.touch_registers()
        if effect := _EFFECTS.get(op.name):
            return effect(self)(op, *operands)
        found = super().apply(op, operands)
        if ordering := _ORDERINGS.get(op.name):
            ordering(self.clocks, self.threads.who(), self.threads)
        return found

    def _absent(self, op: Instruction, *operands: Any) -> tuple[Array, Array]:
        """Each thread's group, and whether the thread is awaited there but is elsewhere."""
        threads, group = self.threads, _GROUP_OF[op.name]
        absent = ~threads.active
        if op.name == "gpu.shuffle":
            absent &= threads.thread_id % WARP < operands[2]
        if group == "cluster":
            return threads.local_block // threads.cluster_size, absent
        return threads.groups(self._sizes[group]), absent

    def _is_together(self, op: Instruction, *operands: Any) -> Array:
        threads, group = self.threads, _GROUP_OF[op.name]
        if op.name != "gpu.shuffle" and "warp" in group and threads.per_block % self._sizes[group]:
            partial_group = threads.thread_id >= threads.per_block & -self._sizes[group]
            threads.forbid(threads.active & partial_group, f"'{op.name}' needs a whole {group}")
        groups, absent = self._absent(op, *operands)
        is_whole = np.ones(groups[-1] + 1, bool)
        is_whole[groups[absent]] = False
        return is_whole[groups]

    def _explain_absence(self, op: Instruction, *operands: Any) -> KernelFault:
        groups, absent = self._absent(op, *operands)
        thread = (absent & np.isin(groups, groups[self.threads.active])).argmax()
        what = f"misses a '{op.name}' that others of its {_GROUP_OF[op.name]} reach"
        return self.threads.fault(int(thread), what)

    def _has_registers(self, op: Instruction) -> Array:
        return self._is_together(op) & self.registers.are_free(op)

    def _explain_registers(self, op: Instruction) -> KernelFault:
        is_together = (self._is_together(op) & self.threads.active).any()
        return self.registers.explain(op) if is_together else self._explain_absence(op)

    def _synchronize_warp(self, op: Instruction, lanes: Array) -> None:
        self.threads.forbid(
            self.threads.active & (lanes != -1), "names only some lanes to wait for"
        )
        self.clocks.synchronize(self.threads.who(), WARP)


# Each finds the function that takes the op and its operands.
_EFFECTS: dict[str, Callable[[RoleInterpreter], Callable[..., Any]]] = {
    LOOP_TEST: lambda self: self.loop_continues,
    MOVE: lambda self: lambda op, *values: values,
    "mlc.barrier_arrive": lambda self: self.barriers.arrive,
    "mlc.barrier_arrive_after_copies": lambda self: self.barriers.arrive_after_copies,
    "mlc.barrier_init": lambda self: self.barriers.initialize,
    "mlc.barrier_wait": lambda self: self.barriers.wait,
    "mlc.copy_async": lambda self: self.copies.copy_chunk,
    "mlc.copy_box": lambda self: self.copies.copy_box,
    "mlc.load_matrices": lambda self: partial(warps.load_matrices, self.threads),
    "mlc.prefetch_box": lambda self: self.copies.check_box,
    "mlc.synchronize_warpgroup": lambda self: (
        lambda op: self.clocks.synchronize(self.threads.who(), WARPGROUP)
    ),
    "mlc.warp_mma": lambda self: partial(warps.multiply, self.threads),
    "mlc.warpgroup_mma": lambda self: self.wgmmas.start,
    "mlc.warpgroup_mma_held": lambda self: self.wgmmas.start_held,
    "mlc.warpgroup_wait": lambda self: self.wgmmas.hand_over,
    "nvvm.bar.warp.sync": lambda self: self._synchronize_warp,
    "nvvm.elect.sync": lambda self: lambda op: self.threads.thread_id % WARP == 0,
    "nvvm.fence.mbarrier.init": lambda self: (
        lambda op: self.clocks.fence_barriers(self.threads.who())
    ),
    "nvvm.fence.proxy": lambda self: lambda op: self.clocks.fence_proxy(self.threads.who()),
    "nvvm.setmaxregister": lambda self: self.registers.resize,
    "nvvm.wgmma.commit.group.sync.aligned": lambda self: self.wgmmas.commit,
    "nvvm.wgmma.fence.aligned": lambda self: self.wgmmas.fence,
    "nvvm.wgmma.wait.group.sync.aligned": lambda self: (
        lambda op: self.wgmmas.wait(op.attributes["group"])
    ),
}
ROLE_OPS = frozenset(_EFFECTS)
"""A kernel that has any of these needs this interpreter."""

# What the barriers that every kernel may have mean to the clocks.
_ORDERINGS: dict[str, Callable[[Clocks, Array, Threads], None]] = {
    "gpu.barrier": lambda clocks, who, threads: clocks.synchronize(who, threads.per_block),
    "nvvm.cluster.arrive": lambda clocks, who, _: clocks.arrive_in_cluster(who, releases=True),
    "nvvm.cluster.arrive.relaxed": lambda clocks, who, _: clocks.arrive_in_cluster(
        who, releases=False
    ),
    "nvvm.cluster.wait": lambda clocks, who, _: clocks.wait_for_cluster(who),
}
