"""A seeded slice of PyTorch's op tests, and proof that the run reports what goes wrong."""

import os
import signal

import pytest
from tools.conformance import results
from tools.conformance.check import Settings, check
from tools.conformance.results import Result
from tools.conformance.workers import check_all

from torch_mlc.frontend.decompositions import registry

pytest.importorskip("expecttest", reason="PyTorch's OpInfo database imports expecttest")


def test_a_seeded_slice(tmp_path, run_tool):
    saved, page = tmp_path / "results.json", tmp_path / "coverage.md"
    options = ["--slice=12", "--samples=4", "--seed=1", f"--json={saved}", f"--page={page}"]
    run_tool("tools.conformance", *options)
    found = results.load(saved)
    assert {result.status for result in found} >= {results.GENERATED, results.LIBRARY}
    assert sum(result.passed for result in found) > 60
    assert all(f"| `{result.op}` |" in page.read_text() for result in found)


@pytest.mark.parametrize(
    "rule, status",
    [(lambda out, x: x * -1.0001, results.WRONG), (lambda out, x: 1 / 0, results.ERROR)],
    ids=["wrong", "error"],
)
def test_a_planted_fault_is_reported(monkeypatch, rule, status):
    monkeypatch.setenv("MLC_CACHE_MB", "0")  # A key covers our source, and not what is patched.
    assert check("neg", "float32", Settings()).status == results.GENERATED
    monkeypatch.setitem(registry._RULES, "aten.neg", rule)
    assert check("neg", "float32", Settings()).status == status


def test_a_seeded_slice_of_gradients(tmp_path, run_tool):
    saved = tmp_path / "results.json"
    ops = ["--op=nn.functional.*_norm", "--op=nn.functional.*_pool2d", "--op=*soft*"]
    options = ["--gradients", "--dtype=float32", "--slice=4", "--samples=4", f"--json={saved}"]
    run_tool("tools.conformance", *ops, *options)
    assert sum(r.passed for r in results.load(saved) if r.status == results.GENERATED) >= 6


def test_a_planted_fault_in_a_gradient_is_reported(monkeypatch):
    monkeypatch.setitem(registry._RULES, "aten.sigmoid_backward", lambda out, grad, y: grad * y)
    assert check("sigmoid", "float32", Settings(gradients=True)).status == results.WRONG


def dies_on_request(op, dtype):
    if op == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return Result(op, dtype, results.GENERATED)


def test_a_crash_is_one_result():
    found = check_all(dies_on_request, [("die", "bool"), ("add", "bool")], jobs=1)
    assert [result.status for result in found] == [results.CRASH, results.GENERATED]
