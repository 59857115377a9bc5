"""What a kernel is called in profiles and reports, and which of the user's ops it stands for."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.accesses import MATMUL_OPS, is_reduction
from torch_mlc.ir.casts import implicit_cast
from torch_mlc.ir.locations import origins
from torch_mlc.ir.module import DOMAIN, code_modules, functions
from torch_mlc.ir.rewriting import nested_operations, produced_by

_MAX_WORDS = 3
_CONSTANTS = ("arith.constant", "tensor.empty")
_VARYING = ("linalg.index", "tensor.extract")
# These say nothing, or no more than the kind of kernel does.
_SILENT = {
    *("view", "unsafe_view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze"),
    *("slice", "select", "split", "split_with_sizes", "alias", "detach", "getitem"),
    *("mm", "addmm", "bmm", "baddbmm", "attention", "scores", "attention_forward"),
}
# These name a kernel only if it has nothing better.
_PLAIN = {"add", "sub", "mul", "div", "neg", "pow", "clone", "to_copy", "copy", "arange", "full"}


def location_of(ops: Sequence[ir.Operation]) -> ir.Location:
    """Constants and casts are shared among ops, and so have the location of any one of them."""
    telling = [op for op in ops if op.name not in _CONSTANTS]
    uniform: set[ir.Value] = set()
    own = []
    for op in telling:
        if _only_spreads(op, uniform):
            uniform.update(op.results)
        elif implicit_cast(op, "arith.extf") is None:
            own.append(op)
    return ir.Location.fused([op.location for op in own or telling])


def _only_spreads(op: ir.Operation, uniform: set[ir.Value]) -> bool:
    """Whether it makes a tensor of nothing but constants, such as the start of a sum."""

    def is_constant(value: ir.Value) -> bool:
        is_size = isinstance(value.type, ir.IndexType)
        return is_size or value in uniform or any(produced_by(value, n) for n in _CONSTANTS)

    return (
        op.name in ("linalg.generic", "mlc.view")
        and all(map(is_constant, op.operands))
        and not any(inner.name in _VARYING for inner in nested_operations(op))
    )


def names_need_locations(module: ir.Module) -> bool:
    """Whether the module's text, without its locations, would give kernels of other names."""
    if code_modules(module) or any(DOMAIN in f.attributes for f in functions(module).values()):
        return False
    return any(any(origins(op.location)) for op in nested_operations(module.operation))


def describe(kernel: ir.Operation) -> str:
    """The kind of kernel, and its most telling ops: the user's, or else those of MLIR."""
    ops = list(nested_operations(kernel))
    kind = "reduce" if any(map(is_reduction, ops)) else "pointwise"
    kind = next((op.name.removeprefix("mlc.") for op in ops if op.name in MATMUL_OPS), kind)
    kind = f"split_{kind}" if any(op.name == "mlc.joined" for op in ops) else kind
    if traced := [_word(origin.torch_op) for origin in sorted(origins(kernel.location))]:
        spoken = [word for word in traced if word not in _SILENT and word.isidentifier()]
        words = [word for word in spoken if word not in _PLAIN] or spoken
    else:
        words = [op.name.removeprefix("math.") for op in ops if op.name.startswith("math.")]
        words += ["gather" for op in ops if op.name == "tensor.extract"]
        words += [op.name[4:] for op in ops if op.name in ("mlc.scan", "mlc.scatter")]
    return "_".join([kind, *list(dict.fromkeys(words))[:_MAX_WORDS]])


def _word(torch_op: str) -> str:
    name = torch_op.rpartition(".")[2].strip("_").removeprefix("native_").removeprefix("fused_")
    return name.partition("_legit")[0]
