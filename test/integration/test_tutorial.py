"""Runs docs/tutorial.md. A block that is no code must be an excerpt of the last output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).resolve().parents[2] / "docs" / "tutorial.md"


def missing_line(excerpt, output):
    """The first that does not follow those before it. Spacing is free, and `...` is any text."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    for quoted in excerpt.splitlines():
        pattern = re.compile(".*".join(map(re.escape, " ".join(quoted.split()).split("..."))))
        if not any(map(pattern.fullmatch, lines)):
            return quoted
    return None


@pytest.mark.parametrize(
    ("excerpt", "missing"), [("a ...\n  d", None), ("d\nc", "c"), ("a", "a"), ("... e", "... e")]
)
def test_a_stale_excerpt_is_noticed(excerpt, missing):
    assert missing_line(excerpt, "a  b\nc\nd") == missing


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    script, scope, output = tmp_path / "tutorial.py", {}, ""
    script.write_text("".join(text for language, text in blocks if language == "python"))
    assert {language for language, _ in blocks} >= {"python", "sh", "mlir", "llvm", "ptx"}
    for language, text in blocks:
        if language == "python":
            exec(compile(text, str(script), "exec"), scope)
            output = capsys.readouterr().out
        elif language == "sh":
            result = subprocess.run(text, shell=True, capture_output=True, text=True)
            output = result.stdout + result.stderr
        else:
            assert missing_line(text, output) is None, output
    assert "bar.sync" not in Path("warps.ptx").read_text()
