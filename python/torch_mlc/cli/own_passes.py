"""Our passes on the command line: a pass's dataclass fields are its options."""

import dataclasses
import inspect
import textwrap
from typing import Any

from torch_mlc.cli.diagnostics import suggestion
from torch_mlc.cli.pipeline_parser import PassCall, parse_options
from torch_mlc.errors import CompileError
from torch_mlc.ir.passes import Pass
from torch_mlc.pipeline import registered_passes

_BOOLEANS = {None: True, "true": True, "1": True, "false": False, "0": False}


def build_own_pass(call: PassCall) -> Pass:
    pass_class = registered_passes()[call.name]
    fields = _options(pass_class)
    values = {}
    for key, text in parse_options(call.options):
        if key not in fields:
            known = f"; its options are {', '.join(fields)}" if fields else "; it takes none"
            hint = suggestion(key, fields) or known
            raise CompileError(f"pass '{call.name}' has no option '{key}'{hint}")
        subject = f"option '{key}' of pass '{call.name}'"
        values[fields[key].name] = _convert(text, type(fields[key].default), subject)
    try:
        return pass_class(**values)
    except ValueError as error:
        raise CompileError(f"invalid options for pass '{call.name}': {error}") from None


def describe_passes() -> str:
    lines = ["passes:"]
    for name, pass_class in sorted(registered_passes().items()):
        summary = (inspect.getdoc(pass_class) or "").partition("\n")[0]
        lines += [f"  --{name}", textwrap.indent(summary, " " * 6)]
        for key, field in _options(pass_class).items():
            default = str(field.default).lower() if isinstance(field.default, bool) else None
            kind = type(field.default).__name__
            lines.append(f"        {key}=<{kind}>  (default: {default or repr(field.default)})")
    return "\n".join(lines)


def _options(pass_class: type[Pass]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(pass_class)}


def _convert(text: str | None, kind: type, subject: str) -> str | int | bool:
    if kind is bool:
        if (value := _BOOLEANS.get(text and text.lower())) is None:
            raise CompileError(f"{subject} takes true or false, not '{text}'")
        return value
    if text is None:
        raise CompileError(f"{subject} needs a value")
    if kind is not int:
        return text
    try:
        return int(text)
    except ValueError:
        raise CompileError(f"{subject} takes an integer, not '{text}'") from None
