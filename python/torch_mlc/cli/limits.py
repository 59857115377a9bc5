"""Refuses text that would overflow the stack of MLIR's recursive parser, or exhaust memory."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from torch_mlc.errors import CompileError

MAX_BYTES = 1 << 30
MAX_NESTING = 256
MAX_OPERATORS = 2000

# The angle brackets in arrows and comparisons open and close nothing.
_NOT_STRUCTURE = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|->|[<>]=(?=\s*[-(\w])')
_LONG_EXPRESSION = re.compile(rb"[,=:{}][^,=:{}]{%d,}" % MAX_OPERATORS)
_OPERATOR = re.compile(rb"[-+*]|\b(?:floordiv|ceildiv|mod)\b")
# Locations and LLVM's debug attributes are printed as aliases again, so they never expand.
_ALIAS = re.compile(rb"\n[ \t]*([#!][\w$.]+)[ \t]*=(?![ \t]*(?:loc\(|#llvm\.))([^\n]*)")
_ALIAS_USE = re.compile(rb"[#!][\w$.]+")

_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"([{<")] = 1
_DEPTH_CHANGE[list(b")]}>")] = -1
_BLOCK_BYTES = 1 << 20


def check_limits(text: bytes, name: str) -> None:
    structure = _NOT_STRUCTURE.sub(lambda match: b" " * (match.end() - match.start()), text)
    for find in (_deep_nesting, _long_expressions, _large_aliases):
        for offset, message in find(structure):
            raise CompileError(message, position(text, offset, name))


def position(text: bytes, offset: int, name: str) -> str:
    line = text.count(b"\n", 0, offset) + 1
    column = offset - text.rfind(b"\n", 0, offset)
    return f"{name}:{line}:{column}"


def _deep_nesting(text: bytes) -> Iterator[tuple[int, str]]:
    characters = np.frombuffer(text, np.uint8)
    depth = 0
    for start in range(0, len(text), _BLOCK_BYTES):
        depths = depth + _DEPTH_CHANGE[characters[start : start + _BLOCK_BYTES]].cumsum()
        if depths.max() > MAX_NESTING:
            offset = start + int(np.argmax(depths > MAX_NESTING))
            yield offset, f"brackets are nested more than {MAX_NESTING} deep"
        depth = int(depths[-1])


def _long_expressions(text: bytes) -> Iterator[tuple[int, str]]:
    for expression in _LONG_EXPRESSION.finditer(text):
        for operator in islice(_OPERATOR.finditer(text, *expression.span()), MAX_OPERATORS, None):
            yield operator.start(), f"an expression has more than {MAX_OPERATORS} operators"


def _large_aliases(text: bytes) -> Iterator[tuple[int, str]]:
    """Aliases nest with no brackets to show for it, and can double in size on every line."""
    sizes: dict[bytes, int] = {}
    depths: dict[bytes, int] = {}
    for alias in _ALIAS.finditer(text):
        name, value = alias.groups()
        uses = [use for use in _ALIAS_USE.findall(value) if use in sizes]
        sizes[name] = len(value) + sum(sizes[use] for use in uses)
        depths[name] = 1 + max((depths[use] for use in uses), default=0)
        if sizes[name] > MAX_BYTES:
            yield alias.start(1), f"this alias expands to more than {MAX_BYTES >> 30} GiB"
        if depths[name] > MAX_NESTING:
            yield alias.start(1), f"aliases are nested more than {MAX_NESTING} deep"
