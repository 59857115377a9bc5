"""Where an FX node came from: its op, and the line of the user's program."""

import functools
import os
import re
from pathlib import Path

import torch
from torch import fx
from torch_mlir import ir

from torch_mlc.ir.locations import origin_location
from torch_mlc.torch_private.ops import OpOverload

TORCH_DIRECTORY = torch.__file__.removesuffix("__init__.py")
_PACKAGE_DIRECTORY = str(Path(__file__).parents[2]) + os.sep

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# What leads from a frame's locals to the model, and from a module to its children.
_PLUMBING = re.compile(
    r"getattr\(|L\['(self|model|fn)'\]|L\['args'\]\[0\]|\bfn\b|\b[LG](?=\[)|"
    r"\.(_modules|_orig_mod|__self__|__closure__\[\d+\]|cell_contents)"
)


def is_internal(file: str) -> bool:
    """Whether it is torch's code or ours."""
    return file.startswith((TORCH_DIRECTORY, _PACKAGE_DIRECTORY))


def op_name(node: fx.Node) -> str:
    """Such as `aten.add`."""
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    return getattr(node.target, "__name__", str(node.target))


def node_locations(graph: fx.Graph) -> dict[fx.Node, ir.Location]:
    return {
        node: origin_location(position, op_name(node), *source_line(node), module_path(node))
        if node.op == "call_function"
        else ir.Location.unknown()
        for position, node in enumerate(graph.nodes)
    }


def module_path(node: fx.Node) -> str:
    """The innermost module that led to the node, as `named_modules` calls it, if any has a name."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [path for path, _ in stack.values() if "__import_" not in path]
    # A view is part of whichever kernel reads it, and tells nothing of that.
    is_view = getattr(node.target, "is_view", False) or op_name(node) == "aten._unsafe_view"
    return _dotted(paths[-1]) if paths and not is_view else ""


@functools.lru_cache(maxsize=4096)
def _dotted(expression: str) -> str:
    """Dynamo has `getattr(L['self'].layers, '0').mlp` for `layers.0.mlp`."""
    words = re.findall(r"'([^']*)'|(\w[^.\[\](),']*)", re.sub(_PLUMBING, "", expression))
    return ".".join(quoted or word for quoted, word in words)


def source_line(node: fx.Node) -> tuple[str | None, int]:
    """The innermost line that led to the node, outside torch itself if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_PACKAGE_DIRECTORY)]
    frames = [frame for frame in frames if not is_internal(frame[0])] or frames
    return (frames[-1][0], int(frames[-1][1])) if frames else (None, 0)
