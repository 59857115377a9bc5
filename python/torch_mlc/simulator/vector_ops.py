"""The ops that make, choose and rearrange values without computing on them."""

from functools import reduce

import numpy as np

from torch_mlc.errors import CompileError
from torch_mlc.simulator import float_ops, integer_ops
from torch_mlc.simulator.numbers import Array, poison
from torch_mlc.simulator.program import Instruction, Rule

_ARITHMETIC = integer_ops.RULES | float_ops.RULES
_KINDS = {"and": "andi", "or": "ori", "xor": "xori"}


def _filled(op: Instruction, values: Array) -> Array:
    return np.broadcast_to(values, (*op.shape, values.shape[-1]))


def _same_threads(*vectors: Array) -> list[Array]:
    threads = max(vector.shape[-1] for vector in vectors)
    return [
        v if v.shape[-1] == threads else np.broadcast_to(v, (*v.shape[:-1], threads))
        for v in vectors
    ]


def _position(op: Instruction, dynamic: tuple[Array, ...]) -> tuple[int, ...]:
    if dynamic:
        raise CompileError(f"the simulator knows '{op.name}' only with a constant position")
    return tuple(op.attributes["static_position"])


def _inserted(part: Array, whole: Array, place: tuple[int | slice, ...]) -> Array:
    result = _same_threads(whole, part)[0].copy()
    result[place] = part
    return result


def _extract_slice(op: Instruction, vector: Array) -> Array:
    bounds = zip(op.attributes["offsets"], op.attributes["sizes"], strict=True)
    return vector[tuple(slice(start, start + size) for start, size in bounds)]


def _insert_slice(op: Instruction, part: Array, whole: Array) -> Array:
    part = part.reshape((1,) * (whole.ndim - part.ndim) + part.shape)
    bounds = zip(op.attributes["offsets"], part.shape, strict=False)
    return _inserted(part, whole, tuple(slice(start, start + size) for start, size in bounds))


def _shuffle(op: Instruction, first: Array, second: Array) -> Array:
    mask = op.attributes["mask"]
    if min(mask) >= 0 and max(mask) < len(first):
        return first[mask]
    # A position of -1 means poison.
    undefined = np.broadcast_to(poison(op.dtype), (1, *op.shape[1:], 1))
    return np.concatenate(_same_threads(first, second, undefined))[mask]


def _bitcast(op: Instruction, vector: Array) -> Array:
    by_thread = np.ascontiguousarray(np.moveaxis(vector, -1, 0))
    return np.moveaxis(by_thread.view(op.dtype), 0, -1)


def _reduce(op: Instruction, vector: Array, *initial: Array) -> Array:
    kind = op.attributes["kind"]
    if kind in ("add", "mul"):
        kind += "i" if op.dtype.kind in "ib" else "f"
    combine = _ARITHMETIC[f"arith.{_KINDS.get(kind, kind)}"]
    return reduce(lambda left, right: combine(op, left, right), [*initial, *vector])


def _constant_mask(op: Instruction) -> Array:
    mask = np.zeros((*op.shape, 1), bool)
    mask[tuple(map(slice, op.attributes["mask_dim_sizes"]))] = True
    return mask


RULES: dict[str, Rule] = {
    "arith.bitcast": lambda op, values: values.view(op.dtype),
    "arith.constant": lambda op: op.attributes["value"],
    "arith.select": lambda op, condition, chosen, other: np.where(condition, chosen, other),
    "ub.poison": lambda op: _filled(op, poison(op.dtype)),
    "vector.bitcast": _bitcast,
    "vector.broadcast": _filled,
    "vector.constant_mask": _constant_mask,
    "vector.extract": lambda op, vector, *dynamic: vector[_position(op, dynamic)],
    "vector.extract_strided_slice": _extract_slice,
    "vector.from_elements": lambda op, *parts: np.stack(_same_threads(*parts)).reshape(
        *op.shape, -1
    ),
    "vector.insert": lambda op, part, whole, *dynamic: _inserted(
        part, whole, _position(op, dynamic)
    ),
    "vector.insert_strided_slice": _insert_slice,
    "vector.interleave": lambda op, *pair: np.stack(_same_threads(*pair), -2).reshape(
        *op.shape, -1
    ),
    "vector.reduction": _reduce,
    "vector.shape_cast": lambda op, vector: vector.reshape(*op.shape, -1),
    "vector.shuffle": _shuffle,
    "vector.step": lambda op: np.arange(op.shape[0], dtype=op.dtype)[:, None],
    "vector.to_elements": lambda op, vector: tuple(vector.reshape(-1, vector.shape[-1])),
}
