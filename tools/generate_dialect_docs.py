"""Writes docs/dialect.md from the definitions and docstrings of the `mlc` dialect."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_mlir.dialects import ext

from mlc_dialects import (
    MlcDialect,
    dot_ops,
    graph_ops,
    matrix_ops,
    product_ops,
    thread_ops,
    tile_ops,
)

PAGE = Path(__file__).resolve().parents[1] / "docs" / "dialect.md"

_SECTIONS = {
    "Graph ops": graph_ops,
    "Graph ops of matmuls": product_ops,
    "Tile ops": tile_ops,
    "Tile ops of matmuls": dot_ops,
    "Thread ops": thread_ops,
    "Thread ops of matmuls": matrix_ops,
}
_KINDS = {"OperandDef": "operand", "AttributeDef": "attribute", "ResultDef": "result"}
_COUNTS = {"single": "", "optional": "optional ", "variadic": "variadic "}
_CONSTRAINTS = {
    "AffineMapAttr": "affine map",
    "Any": "any",
    "ArrayAttr": "array",
    "BufferAttr": "`#mlc.buffer`",
    "IndexType": "index",
    "IntegerAttr": "integer",
    "IntegerType": "integer",
    "MatrixAttr": "`#mlc.matrix`",
    "MemRefType": "memref",
    "RankedTensorType": "ranked tensor",
    "StringAttr": "string",
    "TensorMapAttr": "`#mlc.tensor_map`",
    "VectorType": "vector",
}

_ANNOTATIONS = """\
## Attributes on upstream's ops

Kernels and library calls are `func.func` and `func.call`, marked with these.

| attribute | on | meaning |
|---|---|---|
| `mlc.target` | the module | the target that its kernels were scheduled for |
| `mlc.hardware` | the module | [what passes know](extending.md#a-target) of that target |
| `mlc.library_calls` | the module | allows library calls; each entry overrules one choice |
| `mlc.sizes` | the module | for each symbolic size, its bounds and its size hint |
| `mlc.buffer` | an argument or result | a `#mlc.buffer` |
| `mlc.example_shapes` | the entry function | shapes for which to decide comparisons of sizes |
| `mlc.requires` | the entry function | conditions on the symbolic sizes, which `mlc-run` checks |
| `mlc.assertions` | the entry function | messages for its last results, which must be true |
| `mlc.wants_fixed` | the entry function | symbolic sizes that should be compiled for each value |
| `mlc.library` | a declaration | the PyTorch op to call |
| `mlc.arguments`, `mlc.keywords` | a library function | its arguments, such as `{operand = 0}` |
| `mlc.reason` | a library function, or an op to become one | why it is not generated |
| `mlc.pure` | a library function | an unused call may be deleted |
| `mlc.mutates` | a library function | it writes to an operand, so nothing moves across it |
| `mlc.borrows` | a library function | it keeps no reference to an operand |
| `mlc.starts` | a library function | it starts a collective, whose results are then in flight |
| `mlc.awaits` | a library function | it waits for one such result |
| `mlc.fills` | a convolution | cuDNN is expected to run it, so its result can be in the arena |
| `mlc.jam` | a kernel | a patch's size along each axis of its first result, in memory's order |
| `mlc.domain`, `mlc.schedule` | a kernel | a `#mlc.domain` and a `#mlc.schedule` |
| `mlc.dot_schedule` | a kernel that multiplies matrices | a `#mlc.dot_schedule` |
| `mlc.written` | a kernel | the arguments that it overwrites |
| `mlc.tied` | a kernel | for each of its first results, the argument whose memory it takes over |
| `mlc.order` | an op in a kernel | for each result, the order of its axes on the domain |
| `mlc.apart` | an `mlc.materialize` | a copy that does not join its source's kernel |
| `mlc.refusals` | a call | why the kernel did not join its producers |
| `mlc.nodes` | a call | for each result, the traced node whose value it is |
| `mlc.places` | a call | where in memory each result lives |
| `mlc.in_place` | a call | pairs of a large result and an operand that it could be written over |
| `mlc.blocks`, `mlc.threads` | a kernel's module | the size of its launch |
| `mlc.persistent` | a kernel's module | a launch may have any multiple of so many blocks instead |
| `mlc.outputs` | a kernel's module | how many of its last buffers are new |
| `mlc.partial` | a kernel's module | it leaves some of their elements undefined |
| `mlc.shared_bytes` | a kernel's module | the shared memory that its launch must ask for |
| `mlc.tensor_maps` | a kernel's module | the `#mlc.tensor_map`s that its launch passes last |
| `mlc.overlaps` | a kernel's module | it may start before the kernel before it ends |
| `mlc.unordered` | a `vector.store` | several threads may write to one address |"""


def render() -> str:
    return "\n\n".join(_paragraphs()) + "\n"


def _paragraphs() -> Iterator[str]:
    yield "<!-- Written by tools/generate_dialect_docs.py from dialects/. Do not edit. -->"
    yield "# The `mlc` dialect"
    yield _doc(MlcDialect)
    yield (
        "An op with optional or variadic operands also has `operandSegmentSizes`, with the number"
        " of values that each of its operands has."
    )
    for title, module in _SECTIONS.items():
        yield from (f"## {title}", _doc(module))
        for op in MlcDialect.operations:
            if op.__module__ == module.__name__:
                pure = " (pure)" if ext.Pure in op._traits else ""
                yield from (f"### `{op.OPERATION_NAME}`{pure}", _doc(op), _table(op))
    yield "## Types and attributes"
    for type_ in MlcDialect.types:
        yield from (f"### `!{type_.type_name}`", _doc(type_))
    for attribute in MlcDialect.attributes:
        yield from (f"### `#{attribute.attr_name}`", _doc(attribute), _table(attribute))
    yield _ANNOTATIONS


def _doc(item: Any) -> str:
    return inspect.cleandoc(item.__doc__)


def _table(definition: Any) -> str:
    rows = ["| name | kind | type |", "|---|---|---|"]
    for field in definition._fields:
        if isinstance(field, ext.RegionDef):
            rows.append(f"| `{field.name}` | region | |")
            continue
        kind = _KINDS.get(type(field).__name__)
        kind = _COUNTS[field.variadicity.name] + kind if kind else "parameter"
        constraint = getattr(field.constraint, "__name__", str(field.constraint))
        rows.append(f"| `{field.name}` | {kind} | {_CONSTRAINTS.get(constraint, constraint)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    print(f"wrote {PAGE}", file=sys.stderr)
