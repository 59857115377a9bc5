"""Which library calls may be part of a CUDA graph: all that are not shown to be unfit."""

from collections.abc import Hashable, Iterator

import torch

from torch_mlc.aten_facts import ATTENTION, RECURRENT, draws_seeds
from torch_mlc.plan import Alias, Launch, LibraryCall, Plan, TensorSpec

_Specs = tuple[TensorSpec | None, ...]

# A recorded call works on a copy of a tensor that moves. This much takes as long as a launch.
MAX_COPIED_BYTES = 1 << 20
_RECURRENT_LAUNCHES = 64  # At the least, for so large an operand.

# A graph would go on using memory that these libraries' plans and handles own, and may free.
_WITH_OWN_STATE = (
    *("fft", "linalg", "cholesky", "lu_", "triangular_solve", "geqrf", "ormqr", "sparse", "cslt"),
    *("cudnn_rnn", "ctc_loss"),
)
_READS_ON_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

# What recording has found out, by a call's function and its operands' specs.
_seen_to_need_host: set[Hashable] = set()


def reasons_not_captured(plan: Plan) -> dict[int, str]:
    """For each step that cannot be part of a CUDA graph, by its number, why not."""
    used = {*plan.results, *(slot for step in plan.steps for slot in step.operands)}
    reasons = {number: _reason(call, operands, used) for number, call, operands in _calls(plan)}
    return {number: reason for number, reason in reasons.items() if reason}


def most_copied_bytes(call: LibraryCall) -> int:
    return MAX_COPIED_BYTES * (_RECURRENT_LAUNCHES if call.function in RECURRENT else 1)


def reasons_for_cuts(plan: Plan) -> dict[int, str]:
    """As `reasons_not_captured`, with the calls that use a tensor which moves and is too large to
    copy. Each input but the model's own tensors is taken to move."""
    specs, moving = dict(enumerate(plan.arguments)), {*range(len(plan.arguments))} - {*plan.guarded}
    placed, reasons = {place.slot for place in plan.places}, {}
    for number, step in enumerate(plan.steps if plan.may_replay else ()):
        specs.update(step.outputs)
        if isinstance(step, Alias):
            moving.update(slot for slot, _ in step.outputs if step.operands[0] in moving)
        elif isinstance(step, Launch | LibraryCall):
            moving.update(slot for slot, _ in step.outputs if slot not in placed)
        if isinstance(step, LibraryCall):
            used = (
                specs[slot] for slot in moving.intersection([*step.operands, *dict(step.outputs)])
            )
            if any(spec and spec.bytes.hint > most_copied_bytes(step) for spec in used):
                reasons[number] = (
                    "it uses a large input or result, whose address may be new each time"
                )
    return reasons | reasons_not_captured(plan)


def note_need_of_host(plan: Plan, step: LibraryCall) -> None:
    """From now on, calls like this one run between graphs."""
    alike = ((call.function, operands) for _, call, operands in _calls(plan) if call == step)
    _seen_to_need_host.update(alike)


def _calls(plan: Plan) -> Iterator[tuple[int, LibraryCall, _Specs]]:
    specs: dict[int, TensorSpec | None] = dict(enumerate(plan.arguments))
    for number, step in enumerate(plan.steps):
        specs.update(step.outputs)
        if isinstance(step, LibraryCall):
            yield number, step, tuple(specs[slot] for slot in step.operands)


def _reason(call: LibraryCall, operands: _Specs, used: set[int]) -> str | None:
    namespace, name, *_ = call.function.split(".")
    if draws_seeds(call):
        return "each replay needs new seeds"
    if namespace != "aten" or not call.borrows or not call.outputs:
        return "it may keep an operand, or do work on the host"
    # A gradient that is not wanted is None, and nothing uses it.
    first = next((spec for slot, spec in call.outputs if spec or slot in used), None)
    if None in operands or first is None:
        return "it takes or gives a value that is not a plain tensor on the GPU"
    if any(word in name for word in _WITH_OWN_STATE):
        return "its library keeps memory of its own"
    packet, overload = getattr(torch.ops.aten, name), call.function.split(".")[2]
    tags = {*getattr(packet, overload).tags}
    # Attention and recurrent layers come here only without dropout.
    if torch.Tag.nondeterministic_seeded in tags and call.function not in (ATTENTION, *RECURRENT):
        return "it may draw random numbers"
    has_mask = any(spec and spec.dtype in ("bool", "uint8") for spec in operands)
    waits = name.startswith("index_put") and has_mask
    if waits or tags & _READS_ON_HOST or (call.function, operands) in _seen_to_need_host:
        return "it waits for the GPU, or copies from the host"
    return None
