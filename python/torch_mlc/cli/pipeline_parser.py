"""The syntax of pass pipelines and pass options.

MLIR's own parser cannot be used, as it rejects every pass that is written in Python.

    pipeline := (element ("," element)*)?
    element  := name ("{" options "}")? | name "(" pipeline ")"
    options  := (key ("=" value)?)*       separated by spaces; a value may be quoted or braced
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch_mlc.errors import CompileError

MAX_DEPTH = 64

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.$-]*")
_CLOSER = {"{": "}", "(": ")", "[": "]"}
_QUOTES = "\"'"


@dataclass(frozen=True)
class PassCall:
    """A pass, with the text of its options."""

    name: str
    options: str = ""

    def __str__(self) -> str:
        return f"{self.name}{{{self.options}}}" if self.options else self.name


@dataclass(frozen=True)
class Nest:
    """A pipeline to run on each op that is called `anchor`."""

    anchor: str
    elements: tuple["Element", ...]

    def __str__(self) -> str:
        return f"{self.anchor}({format_pipeline(self.elements)})"


Element = PassCall | Nest


def format_pipeline(elements: Iterable[Element]) -> str:
    return ",".join(map(str, elements))


def parse_pipeline(text: str) -> tuple[Element, ...]:
    parser = _Parser(text, "pass pipeline")
    elements = parser.pipeline(depth=0)
    if parser.peek():
        raise parser.error("expected ',' or the end of the pipeline")
    return elements


def parse_pass_flag(flag: str) -> PassCall:
    """Parses `name`, `name=options` or `name={options}`: a flag without its dashes."""
    name, _, options = flag.partition("=")
    if not _NAME.fullmatch(name):
        raise CompileError(f"unknown pass or option '{name}'")
    options = options.strip()
    if options.startswith("{") and options.endswith("}"):
        options = options[1:-1].strip()
    parse_options(options)
    return PassCall(name, options)


def parse_options(text: str) -> list[tuple[str, str | None]]:
    """The keys and values of `a=1 b="x y" c`. A bare key has the value None."""
    return list(_Parser(text, f"pass options '{text}'").options())


class _Parser:
    def __init__(self, text: str, subject: str) -> None:
        self._text = text
        self._subject = subject
        self._offset = 0

    def error(self, message: str) -> CompileError:
        return CompileError(f"{message} at character {self._offset + 1} of the {self._subject}")

    def peek(self) -> str:
        """The next character that is no space, or an empty string at the end."""
        while self._current.isspace():
            self._offset += 1
        return self._current

    def pipeline(self, depth: int) -> tuple[Element, ...]:
        if depth > MAX_DEPTH:
            raise self.error(f"nesting is more than {MAX_DEPTH} deep")
        if self.peek() in ("", ")"):
            return ()
        elements = [self._element(depth)]
        while self._accept(","):
            elements.append(self._element(depth))
        return tuple(elements)

    def options(self) -> Iterator[tuple[str, str | None]]:
        while self.peek():
            key = self._name("an option name")
            if self._current != "=":
                yield key, None
                continue
            start = self._offset = self._offset + 1
            while self._current and not self._current.isspace():
                self._skip_group()
            value = self._text[start : self._offset]
            enclosed = len(value) > 1 and value[0] + value[-1] in ('""', "''", "{}")
            yield key, value[1:-1] if enclosed else value

    @property
    def _current(self) -> str:
        return self._text[self._offset : self._offset + 1]

    def _accept(self, character: str) -> bool:
        found = self.peek() == character
        self._offset += found
        return found

    def _name(self, expected: str) -> str:
        self.peek()
        match = _NAME.match(self._text, self._offset)
        if not match:
            raise self.error(f"expected {expected}")
        self._offset = match.end()
        return match.group()

    def _element(self, depth: int) -> Element:
        name = self._name("a pass name")
        if self._accept("("):
            elements = self.pipeline(depth + 1)
            if not self._accept(")"):
                raise self.error("expected ',' or ')'")
            return Nest(name, elements)
        if self.peek() != "{":
            return PassCall(name)
        start = self._offset
        self._skip_group()
        return PassCall(name, self._text[start + 1 : self._offset - 1].strip())

    def _skip_group(self) -> None:
        """Moves past one character, or past the quotes or brackets that it opens."""
        closers: list[str] = []
        while character := self._current:
            if closers and character == closers[-1]:
                closers.pop()
            elif closers and closers[-1] in _QUOTES:
                pass
            elif character in _QUOTES or character in _CLOSER:
                closers.append(_CLOSER.get(character, character))
                if len(closers) > MAX_DEPTH:
                    raise self.error(f"nesting is more than {MAX_DEPTH} deep")
            elif character in _CLOSER.values():
                raise self.error(f"unmatched '{character}'")
            self._offset += 1
            if not closers:
                return
        raise self.error(f"expected '{closers[-1]}'")
