"""`explain` with `backward=True`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_mlc
from torch_mlc.report import report_of

pytestmark = pytest.mark.usually_on("cpu")


def network(target):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(), nn.Linear(16, 3)
    return target.module(nn.Sequential(*layers)).train()


def test_it_reports_the_plans_that_training_runs(target, plans):
    model, x = network(target), target.randn(4, 8)
    target.compile(model)(x).sum().backward()
    forward, backward = map(report_of, plans)
    with torch.no_grad():
        report = torch_mlc.explain(model, (x,), backward=True, **target.options)
    assert report.steps == forward.steps and report.backward.steps == backward.steps
    assert any("aten.gelu_backward" in kernel.torch_ops for kernel in report.backward.kernels)
    ending = [f"\nbackward pass: {backward}", *map(str, report.recompiles)]
    assert str(report).endswith("\n".join(ending))
    assert target.explain(model, x).backward is None


def test_the_graphs_of_a_broken_function_come_in_reverse(target, tmp_path):
    def function(x):
        y = x.tanh()
        torch._dynamo.graph_break()
        return y.sigmoid()

    x = target.randn(5).requires_grad_()
    report = torch_mlc.explain(function, (x,), backward=True, **target.options)
    last, first = report.backward.kernels
    assert "aten.sigmoid_backward" in last.torch_ops and "aten.tanh_backward" in first.torch_ops
    assert first.sources == (f"{__file__}:{function.__code__.co_firstlineno + 1}",)
    report.backward.save_html(tmp_path / "page.html")
    assert "function, backward" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_timing_it_changes_nothing(target):
    model, x = network(target), target.randn(4, 8).requires_grad_()
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = torch_mlc.explain(model, (x,), backward=True, profile=True)
    assert report.backward.kernels
    assert all(step.seconds > 0 for step in report.steps + report.backward.steps)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(seed, torch.get_rng_state())
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))


@pytest.mark.parametrize(
    ("value", "message"), [(True, "no result of sin requires a gradient"), (1, "True or False")]
)
def test_refusals(value, message):
    with pytest.raises(torch_mlc.CompileError, match=message):
        torch_mlc.explain(torch.sin, (torch.ones(3),), backward=value)
