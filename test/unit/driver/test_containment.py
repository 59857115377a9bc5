"""A fault in a worker is one exception with a reproducer, and the next compile works."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from graphs import CPU, FAULTY_PROGRAM, graph

from torch_mlc import CompileError
from torch_mlc.driver import worker
from torch_mlc.driver.build import plan_for, start_early, text_at
from torch_mlc.driver.pool import POOL
from torch_mlc.targets.description import find_target


@pytest.fixture(scope="module", autouse=True)
def faulty_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "PROGRAM", FAULTY_PROGRAM)
        POOL.stop()
        yield
        POOL.stop()


def failure_of(source, target=CPU):
    """The first line of the error, and the command that follows it."""
    with pytest.raises(CompileError) as caught:
        plan_for(source, target)
    assert caught.value.__cause__ is None and caught.value.__suppress_context__
    summary, _, command = str(caught.value).partition("\nTo reproduce it: ")
    return summary, shlex.split(command)


def run_faulty_opt(command):
    assert command[0] == "mlc-opt"
    program = "import planted_faults, torch_mlc.cli.opt as opt; raise SystemExit(opt.main())"
    arguments = [sys.executable, "-c", program, *command[1:]]
    return subprocess.run(arguments, cwd=Path(__file__).parent, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("fuse-segfault", "the compiler died (Segmentation fault) (in pass 'mlc-fuse')"),
        ("tile-abort", "died (Aborted): Assertion `planted' failed. (in pass 'mlc-tile')"),
        ("fuse-kill", "died (killed, perhaps for want of memory) (in pass 'mlc-fuse')"),
        ("tile-exit", "died (exit status 0) (in pass 'mlc-tile')"),
        ("tile-exception", "internal error: KeyError: 'planted' (in pass 'mlc-tile')"),
        ("fuse-refusal", "model.py:7: planted refusal (in pass 'mlc-fuse')"),
    ],
)
def test_a_fault_names_its_pass_and_harms_nothing(file, expected, tmp_path, capfd):
    summary, command = failure_of(graph(8, 16, 24, file=f"{file}.py"))
    assert summary.endswith(expected)
    assert list(tmp_path.glob("mlc-reproducer-*")) == [Path(command[1])]
    assert len(plan_for(graph(8, 16, 24), CPU).steps) == 3
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("place", "fault"), [("fuse", "segfault"), ("tile", "exception")])
def test_the_reproducer_fails_in_the_same_pass(place, fault):
    _, command = failure_of(graph(8, file=f"{place}-{fault}.py"))
    text = Path(command[1]).read_text()
    assert text.startswith(f"// {shlex.join(command)}\n")
    assert "in run_with_fault" in text  # The worker's Python stack.
    result = run_faulty_opt(command)
    assert result.returncode == 1 and f"pass 'mlc-{place}'" in result.stderr


def test_a_crash_under_torch_compile():
    crashing = eval(compile("lambda x: x.sin()", "tile-segfault.py", "eval"))
    x = torch.randn(8)
    with pytest.raises(CompileError, match=r"Segmentation fault.*'mlc-tile'"):
        torch.compile(crashing, backend="mlc")(x)
    torch.testing.assert_close(torch.compile(lambda x: x.sin(), backend="mlc")(x), x.sin())


def test_a_crash_in_llvm():
    summary, command = failure_of(graph(8, op="tan"), find_target("sm_90"))
    assert summary.endswith("(in LLVM)")
    assert "LLVM crashed" in run_faulty_opt(command).stderr


def test_source_that_cannot_be_parsed_is_kept_as_it_is():
    summary, command = failure_of(b"nonsense")
    assert summary.endswith("(in the parser)")
    assert Path(command[1]).read_bytes() == b"nonsense"


def test_the_error_survives_an_unwritable_temporary_folder(tmp_path, monkeypatch):
    start_early()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(CompileError, match=r"'mlc-fuse'\)\nA reproducer could not be written"):
        plan_for(graph(8, file="fuse-refusal.py"), CPU)


def test_a_bad_request_needs_no_reproducer(tmp_path):
    with pytest.raises(CompileError, match=r"^cpu has no level 'ptx'; it has: [\w, -]+$"):
        text_at(graph(8), CPU, "ptx")
    assert not list(tmp_path.glob("mlc-reproducer-*"))


def test_what_a_pass_prints_reaches_standard_error(capfd):
    plan_for(graph(8, file="fuse-print.py"), CPU)
    assert capfd.readouterr() == ("", "planted remark\n")


def test_a_worker_that_cannot_start(monkeypatch):
    POOL.stop()
    monkeypatch.setattr(worker, "PROGRAM", "import not_installed")
    with pytest.raises(CompileError, match=r"cannot start .* No module named 'not_installed'"):
        plan_for(graph(8), CPU)
    monkeypatch.setattr(sys, "executable", "/no/python")
    with pytest.raises(CompileError, match=r"cannot start a compile worker: .*/no/python"):
        plan_for(graph(8), CPU)
