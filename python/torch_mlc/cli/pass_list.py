"""Turns a parsed pipeline, of our passes and upstream's, into a flat list of passes."""

from collections.abc import Iterable, Iterator

from torch_mlc.cli.diagnostics import suggestion
from torch_mlc.cli.isolation import Progress
from torch_mlc.cli.own_passes import build_own_pass
from torch_mlc.cli.pipeline_parser import Element, Nest, PassCall
from torch_mlc.cli.upstream_passes import (
    build_upstream_pass,
    check_anchor,
    is_upstream_pass,
    similar_upstream_passes,
)
from torch_mlc.errors import CompileError
from torch_mlc.ir.passes import Pass
from torch_mlc.pipeline import registered_passes


def build_passes(
    elements: Iterable[Element], flags: Iterable[str], progress: Progress
) -> Iterator[Pass]:
    """`flags` are the tool's own options, which an unknown pass may be a misspelling of."""
    own = registered_passes()
    for call, path in _flatten(elements, ()):
        anchors = path[1:] if path[:1] == ("builtin.module",) else path
        if call.name in own:
            if anchors:
                message = f"pass '{call.name}' runs on the whole module, not in '{anchors[-1]}'"
                raise CompileError(message)
            yield build_own_pass(call)
        elif is_upstream_pass(call.name):
            yield build_upstream_pass(call, anchors, progress)
        else:
            known = [*own, *flags, *similar_upstream_passes(call.name)]
            hint = suggestion(call.name, known) or " (see --help)"
            raise CompileError(f"unknown pass or option '{call.name}'{hint}")


def _flatten(
    elements: Iterable[Element], anchors: tuple[str, ...]
) -> Iterator[tuple[PassCall, tuple[str, ...]]]:
    for element in elements:
        if isinstance(element, Nest):
            check_anchor(element.anchor)
            yield from _flatten(element.elements, (*anchors, element.anchor))
        else:
            yield element, anchors
