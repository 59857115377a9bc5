"""Plans as JSON. Files outlive releases, so each field is spelt out, and none follows a class."""

from collections.abc import Callable
from typing import Any

from torch_mlc.indexing import ZERO, Atom, Expr, FloorDiv, Mod, Symbol, as_expr, product
from torch_mlc.plan import (
    Alias,
    Constant,
    Kernel,
    Launch,
    LibraryCall,
    Place,
    Plan,
    Step,
    TensorMap,
    TensorSpec,
)


def write_size(size: Expr | int) -> Any:
    """An integer, or a list of terms, each a factor and its atoms."""
    expr = as_expr(size)
    if expr.constant is not None:
        return expr.constant
    return [[factor, *map(_write_atom, monomial)] for monomial, factor in expr.terms.items()]


def _write_atom(atom: Atom) -> list[Any]:
    if isinstance(atom, Symbol):
        return ["size", atom.position, atom.low, atom.high]
    assert isinstance(atom, FloorDiv | Mod)
    name = "floordiv" if isinstance(atom, FloorDiv) else "mod"
    return [name, write_size(atom.dividend), write_size(atom.divisor)]


def read_size(data: Any) -> Expr:
    if isinstance(data, int):
        return as_expr(data)
    return sum((product(map(_read_atom, atoms)) * factor for factor, *atoms in data), ZERO)


def _read_atom(data: list[Any]) -> Expr:
    name, *parts = data
    if name == "size":
        return as_expr(Symbol(*parts))
    return as_expr({"floordiv": FloorDiv, "mod": Mod}[name](*map(read_size, parts)))


def _write_spec(spec: TensorSpec | None) -> Any:
    return spec and {
        "dtype": spec.dtype,
        "shape": [*map(write_size, spec.shape)],
        "strides": [*map(write_size, spec.strides)],
        "alignment": spec.alignment,
    }


def _read_spec(data: Any) -> Any:
    if data is None:
        return None
    shape, strides = (tuple(map(read_size, data[name])) for name in ("shape", "strides"))
    return TensorSpec(data["dtype"], shape, strides, data["alignment"])


def _write_argument(item: Any) -> Any:
    """Of a library call. JSON has no infinity and no NaN."""
    if isinstance(item, list):
        return [*map(_write_argument, item)]
    if isinstance(item, dict):
        return {tag: _write_argument(content) for tag, content in item.items()}
    if isinstance(item, Expr):
        return {"size": write_size(item)}
    return {"float": item.hex()} if isinstance(item, float) else item


def _read_argument(data: Any) -> Any:
    match data:
        case list():
            return [*map(_read_argument, data)]
        case {"size": size}:
            return read_size(size)
        case {"float": text}:
            return float.fromhex(text)
        case dict():
            return {tag: _read_argument(content) for tag, content in data.items()}
    return data


def write_plan(plan: Plan, keep: Callable[[bytes], str]) -> dict[str, Any]:
    """`keep` stores a binary, and gives its name."""
    kernels = {step.kernel.name: step.kernel for step in plan.steps if isinstance(step, Launch)}
    return {
        "target": plan.target,
        "sizes": plan.size_count,
        "arguments": [*map(_write_spec, plan.arguments)],
        "written": plan.written,
        "kernels": [_write_kernel(kernel, keep) for kernel in kernels.values()],
        "steps": [_write_step(step, keep) for step in plan.steps],
        "results": plan.results,
        "places": [[p.slot, p.offset, p.over, p.region] for p in plan.places],
        "arena_bytes": plan.arena_bytes,
    }


def read_plan(data: dict[str, Any], binary: Callable[[str], bytes]) -> Plan:
    kernels = {kernel["name"]: _read_kernel(kernel, binary) for kernel in data["kernels"]}
    return Plan(
        target=data["target"],
        size_count=data["sizes"],
        arguments=tuple(map(_read_spec, data["arguments"])),
        written=tuple(data["written"]),
        steps=tuple(_read_step(step, kernels, binary) for step in data["steps"]),
        results=tuple(data["results"]),
        places=tuple(Place(s, offset=o, over=v, region=r) for s, o, v, r in data["places"]),
        arena_bytes=data["arena_bytes"],
    )


def _write_kernel(kernel: Kernel, keep: Callable[[bytes], str]) -> dict[str, Any]:
    maps = [
        {
            "argument": tensor.argument,
            "item_bytes": tensor.item_bytes,
            "offset": tensor.offset,
            "sizes": [*map(write_size, tensor.sizes)],
            "strides": [*map(write_size, tensor.strides)],
            "box": tensor.box,
            **({"tf32": True} if tensor.rounds_to_tf32 else {}),
        }
        for tensor in kernel.tensor_maps
    ]
    return {
        "name": kernel.name,
        "binary": keep(kernel.binary),
        "blocks": write_size(kernel.blocks),
        "threads": kernel.threads,
        "overlaps": kernel.overlaps,
        "shared_bytes": kernel.shared_bytes,
        "tensor_maps": maps,
        "alternatives": [_write_kernel(other, keep) for other in kernel.alternatives],
        "cost": write_size(kernel.cost),
        **({"persistent": kernel.persistent} if kernel.persistent else {}),
    }


def _read_kernel(data: dict[str, Any], binary: Callable[[str], bytes]) -> Kernel:
    maps = [
        TensorMap(
            argument=tensor["argument"],
            item_bytes=tensor["item_bytes"],
            offset=tensor["offset"],
            sizes=tuple(map(read_size, tensor["sizes"])),
            strides=tuple(map(read_size, tensor["strides"])),
            box=tuple(tensor["box"]),
            rounds_to_tf32="tf32" in tensor,
        )
        for tensor in data["tensor_maps"]
    ]
    return Kernel(
        name=data["name"],
        binary=binary(data["binary"]),
        blocks=read_size(data["blocks"]),
        threads=data["threads"],
        overlaps=data["overlaps"],
        shared_bytes=data["shared_bytes"],
        tensor_maps=tuple(maps),
        alternatives=tuple(_read_kernel(other, binary) for other in data["alternatives"]),
        cost=read_size(data["cost"]),
        persistent=data.get("persistent", 0),
    )


def _write_step(step: Step, keep: Callable[[bytes], str]) -> dict[str, Any]:
    """What only explains a step is left out, the paths of the user's source files with it."""
    outputs = [[slot, _write_spec(spec)] for slot, spec in step.outputs]
    common = {"operands": step.operands, "outputs": outputs}
    match step:
        case Launch():
            return {"launch": step.kernel.name, **common}
        case Alias():
            return {"alias": write_size(step.offset), **common}
        case Constant():
            return {"constant": keep(step.data), **common}
    return {
        "call": step.function,
        "arguments": _write_argument(step.arguments),
        "keywords": {name: _write_argument(item) for name, item in step.keywords.items()},
        "borrows": step.borrows,
        "mutates": step.mutates,
        **common,
    }


def _read_step(
    data: dict[str, Any], kernels: dict[str, Kernel], binary: Callable[[str], bytes]
) -> Step:
    operands: Any = tuple(data["operands"])
    outputs: Any = tuple((slot, _read_spec(spec)) for slot, spec in data["outputs"])
    if "launch" in data:
        return Launch(kernels[data["launch"]], operands, outputs, torch_ops=(), sources=())
    if "alias" in data:
        return Alias(operands, outputs, read_size(data["alias"]))
    if "constant" in data:
        return Constant(outputs, binary(data["constant"]))
    return LibraryCall(
        function=data["call"],
        arguments=_read_argument(data["arguments"]),
        keywords={name: _read_argument(item) for name, item in data["keywords"].items()},
        operands=operands,
        outputs=outputs,
        reason="",
        sources=(),
        borrows=data["borrows"],
        mutates=data["mutates"],
    )
