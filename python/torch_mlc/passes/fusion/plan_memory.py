"""Decides where each intermediate lives."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.analysis.memory import memory_specs
from torch_mlc.aten_facts import OUT_VARIANTS
from torch_mlc.ir.library import BORROWS, FILLS, MUTATES
from torch_mlc.ir.module import (
    LIBRARY,
    callee_name,
    entry_function,
    functions,
    fused_kernels,
    symbol_name,
    tied_operands,
)
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.places import set_in_place, set_places
from torch_mlc.ir.rewriting import body, operations
from torch_mlc.passes.fusion.arena_packing import Lifetime, pack, share_regions
from torch_mlc.passes.fusion.overwrites import overwritable_inputs
from torch_mlc.plan import TensorSpec

_LARGE_BYTES = 32 << 20


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Puts intermediates into one arena, where those that are never alive together share memory.

        %a = call @mm(%x, %w)             %a = call @mm(%x, %w) {mlc.places = [{offset = 0}]}
        %b = call @gelu(%a)         ->    %b = call @gelu(%a)   {mlc.places = [{over = 0}]}
        %c = call @mm(%b, %v)             %c = call @mm(%b, %v)
        return %c                         return %c

    A result, and anything that a library call might keep, gets new memory at every run. Tensors of
    symbolic sizes take turns in regions, which the runtime lays out once it knows the sizes.
    `mlc.in_place` lists the operands over which a large value could be written. A training pass
    that gives up its arena makes use of that.
    """

    name = "mlc-plan-memory"

    def run(self, module: ir.Module) -> None:
        entry, callees = entry_function(module), functions(module)
        specs, ops = memory_specs(entry, callees), operations(body(entry))
        owners, last_uses = _liveness(ops, callees)
        overwritable = {
            symbol_name(kernel): overwritable_inputs(FusedKernel(kernel))
            for kernel in fused_kernels(module)
        }
        places: dict[ir.Value, dict[str, int]] = {}
        buffers: dict[ir.Value, Lifetime] = {}
        in_arena: list[ir.Value] = []
        calls = [(step, op) for step, op in enumerate(ops) if op.name == "func.call"]
        for step, call in calls:
            name, operands = callee_name(call), list(call.operands)
            seen = Counter(owners.get(operand, operand) for operand in operands)
            dying = {v for v, count in seen.items() if count == 1 and last_uses.get(v) == step}
            for number, result in enumerate(call.results):
                if result not in last_uses or result not in specs:
                    continue
                places[result] = {}
                if (size := specs[result].bytes) == 0:
                    continue
                for position in overwritable.get(name, {}).get(number, ()):
                    old = operands[position]
                    if old in dying and old in buffers and specs[old].bytes == size:
                        dying.remove(old)
                        places[result], buffers[result] = {"over": position}, buffers[old]
                        buffers[old].last = last_uses[result]
                        break
                else:
                    buffers[result] = Lifetime(size.hint, step, last_uses[result])
                    if _takes_a_destination(callees[name]):
                        in_arena.append(result)
        for field, arrange, is_symbolic in (
            ("offset", pack, False),
            ("region", share_regions, True),
        ):
            values = [v for v in in_arena if bool(specs[v].bytes.leaves) == is_symbolic]
            found = arrange([buffers[value] for value in values])
            places.update((value, {field: found[buffers[value]]}) for value in values)
        for _, call in calls:
            set_places(call, [places.get(result) for result in call.results])
            set_in_place(
                call, _large_overwrites(call, overwritable.get(callee_name(call), {}), specs)
            )


def _large_overwrites(
    call: ir.Operation,
    overwritable: Mapping[int, Sequence[int]],
    specs: Mapping[ir.Value, TensorSpec],
) -> list[tuple[int, int]]:
    return [
        (number, position)
        for number, result in enumerate(call.results)
        for position in overwritable.get(number, ())
        if specs[result].bytes.hint >= _LARGE_BYTES
        and specs[result].bytes == specs[call.operands[position]].bytes
    ]


def _takes_a_destination(function: ir.Operation) -> bool:
    flags = function.attributes
    return LIBRARY not in flags or FILLS in flags or flags[LIBRARY].value in OUT_VARIANTS


def _liveness(
    ops: list[ir.Operation], callees: Mapping[str, ir.Operation]
) -> tuple[dict[ir.Value, ir.Value], dict[ir.Value, int]]:
    """The owner of the memory that each alias sees, and the last step to use each intermediate
    that stays within the function."""
    owners: dict[ir.Value, ir.Value] = {}
    last_uses: dict[ir.Value, int] = {}
    for step, op in enumerate(ops):
        flags = callees[callee_name(op)].attributes if op.name == "func.call" else ()
        lets_escape = op.name == "func.return" or (LIBRARY in flags and BORROWS not in flags)
        used = [owners.get(operand, operand) for operand in op.operands]
        for value in used:
            if lets_escape:
                last_uses.pop(value, None)
            elif value in last_uses:
                last_uses[value] = step
        if op.name == "mlc.alias" or (MUTATES in flags and BORROWS in flags and used):
            owners.update(dict.fromkeys(op.results, used[0]))
        elif op.name == "func.call" and not lets_escape:
            tied = [used[position] for position in tied_operands(callees[callee_name(op)])]
            owners.update(zip(op.results, tied, strict=False))
            last_uses.update(dict.fromkeys(list(op.results)[len(tied) :], step))
    return owners, last_uses
