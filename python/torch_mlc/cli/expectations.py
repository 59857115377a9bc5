"""`--verify-diagnostics`: compares diagnostics with the `expected-error {{...}}` comments."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch_mlc.cli.diagnostics import Diagnostic
from torch_mlc.cli.source import Source
from torch_mlc.errors import CompileError

_KEYWORD = re.compile(r"//.*?\b(expected-(error|warning|remark|note))\b")
_ARGUMENTS = re.compile(r"(-re)?\s*(?:@([+-]\d{1,9}|above|below|unknown))?\s*\{\{(.*)\}\}\s*")


@dataclass(frozen=True)
class _Expectation:
    severity: str
    text: str
    pattern: re.Pattern[str]
    place: str | None
    """`file:line`, or None for a diagnostic that has no line."""
    written_at: str

    def matches(self, diagnostic: Diagnostic) -> bool:
        if self.place is None:
            in_place = not re.search(r":\d+$", diagnostic.location)
        else:
            in_place = f"{diagnostic.location}:".startswith(f"{self.place}:")
        same_kind = diagnostic.severity == self.severity
        return in_place and same_kind and self.pattern.search(diagnostic.message) is not None


def mismatches(source: Source, diagnostics: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    """An error for each diagnostic that was not expected, and each that did not come."""
    expectations = list(_expectations(source))
    met = set()
    for diagnostic in diagnostics:
        matching = {expectation for expectation in expectations if expectation.matches(diagnostic)}
        met |= matching
        if not matching:
            message = f"unexpected {diagnostic.severity}: {diagnostic.message}"
            yield Diagnostic("error", message, diagnostic.location)
    for expectation in expectations:
        if expectation not in met:
            message = f'expected {expectation.severity} "{expectation.text}" was not produced'
            yield Diagnostic("error", message, expectation.written_at)


def _expectations(source: Source) -> Iterator[_Expectation]:
    lines = [] if source.is_bytecode else source.data.decode(errors="replace").split("\n")
    keywords = {
        number: keyword
        for number, line in enumerate(lines, source.first_line)
        if "expected-" in line and (keyword := _KEYWORD.search(line))
    }
    for number, keyword in keywords.items():
        written_at = f"{source.name}:{number}:{keyword.start(1) + 1}"
        if keyword.group(2) == "note":
            raise CompileError("notes are not reported, so none can be expected", written_at)
        arguments = _ARGUMENTS.fullmatch(keyword.string, keyword.end())
        if not arguments:
            message = f"expected '{keyword.group(1)}[-re] [@+N|@-N|@above|@below] {{{{text}}}}'"
            raise CompileError(message, written_at)
        is_regex, designator, text = arguments.groups()
        line_number = number
        if designator in ("above", "below"):
            while line_number in keywords:
                line_number += 1 if designator == "below" else -1
        elif designator not in (None, "unknown"):
            line_number += int(designator)
        place = None if designator == "unknown" else f"{source.name}:{line_number}"
        pattern = _pattern(text, written_at) if is_regex else re.compile(re.escape(text))
        yield _Expectation(keyword.group(2), text, pattern, place, written_at)


def _pattern(text: str, written_at: str) -> re.Pattern[str]:
    """Only what is inside `{{...}}` is a regular expression."""
    parts = re.split(r"\{\{(.*?\}*)\}\}", text)
    pieces = (f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts))
    try:
        return re.compile("".join(pieces))
    except re.error as error:
        raise CompileError(f"invalid regular expression: {error.msg}", written_at) from None
