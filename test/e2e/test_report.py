"""What a report says of modules, shapes, reasons and cuts, and what it can be made of."""

import copy
import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_mlc
from torch_mlc.advice import ADVICE
from torch_mlc.report import abridged


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.parts = nn.ModuleDict({"an act": nn.GELU(), "down": nn.Linear(4 * width, width)})

    def forward(self, x):
        return x + self.parts["down"](self.parts["an act"](self.up(self.norm(x))))


def stack(width, count=2):
    return nn.Sequential(*(Block(width) for _ in range(count))).bfloat16()


@pytest.mark.parametrize("wrap", [lambda m: m, torch.compile], ids=["plain", "wrapped"])
def test_a_row_has_its_modules_and_shapes_and_names_the_other_kernel(wrap):
    report = torch_mlc.explain(wrap(stack(64)), (torch.ones(96, 64).bfloat16(),), target="sm_90")
    norm, up, _ = report.kernels[-3:]
    assert (norm.modules[-1], up.modules) == ("1.norm", ("1.up", "1.parts.an act"))
    assert "bfloat16[256, 64]" in up.reads and up.writes == ("bfloat16[96, 256]",)
    assert [refusal.partition(": ")[0] for refusal in up.refusals] == [norm.name]
    assert "in 1.{up, parts.an act}\n" in str(report)
    assert f"apart from {norm.name}, because" in str(report)


def test_modules_are_abridged():
    assert abridged(["a.b", "a.b.c"]) == "a.b.c" and abridged(["a", "ab.c"]) == "a, ab.c"


def test_library_calls_are_grouped_by_reason_with_a_remedy():
    def function(x, w):
        return (x @ w @ w).cummax(0).values

    x = torch.ones(8, 8, dtype=torch.float64)
    report = torch_mlc.explain(function, (x, x + 1), target="sm_90")
    products, (scan,) = report.library_calls_by_reason.values()
    assert [call.advice for call in products] == ["Use float32 or half precision."] * 2
    assert "coverage.md" in scan.advice and "2 x aten.mm.default: because" in str(report)


def test_each_advice_is_for_a_reason_that_exists():
    files = (
        path for path in Path(torch_mlc.__file__).parent.rglob("*.py") if path.stem != "advice"
    )
    source = "".join(path.read_text() for path in files)
    assert [words for words in ADVICE if words not in source] == []


@pytest.mark.parametrize(("rows", "is_cut"), [(8, False), (8192, True)])
def test_a_cut_for_a_large_result_is_marked(rows, is_cut):
    model = nn.Sequential(nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).double()
    report = torch_mlc.explain(model, (torch.ones(rows, 64).double(),), target="sm_90")
    assert [bool(call.not_captured) for call in report.library_calls] == [False, is_cut]
    assert ("1 cut in the CUDA graph" in str(report)) == is_cut


def test_it_has_torch_compiles_breaks_and_eagers_ops_and_prints_nothing(capfd):
    def function(x):
        return (x * x.sum().item()).nonzero() + 1

    report = torch_mlc.explain(function, arguments := (torch.ones(4),))
    assert len(report.graph_breaks) == 2 and capfd.readouterr() == ("", "")
    (call,) = report.library_calls
    assert (call.op, call.writes) == ("aten.nonzero.default", ("int64[4, 1]",))
    assert call.sources[0].startswith(__file__) and "graph break" in call.advice
    assert not torch_mlc.explain(torch_mlc.compile(function, arguments), arguments).graph_breaks


def test_a_model_on_the_meta_device_takes_no_memory():
    with torch.device("meta"):
        model, x = stack(32768, 4), torch.empty(1, 32768, dtype=torch.bfloat16)
    weight, before = model[0].up.weight, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert sum(each.nbytes for each in model.parameters()) > 64 << 30
    report = torch_mlc.explain(model, (x,))
    assert report.target.startswith("sm_") and len(report.kernels) >= 8
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20
    assert model[0].up.weight is weight and weight.is_meta


def test_it_is_reported_as_a_real_one_is_in_both_passes():
    def names(model, x):
        report = torch_mlc.explain(lambda x: model(x).sum(), (x,), target="sm_90", backward=True)
        return [kernel.name for kernel in (*report.kernels, *report.backward.kernels)]

    model, x = stack(32, 1), torch.ones(16, 32, dtype=torch.bfloat16)
    assert names(copy.deepcopy(model).to("meta"), x.to("meta")) == names(model, x)


def test_what_needs_values_is_refused_on_the_meta_device():
    x = torch.empty(4, device="meta")
    with pytest.raises(torch_mlc.CompileError, match=r"branches on .* a run on real tensors"):
        torch_mlc.explain(lambda x: x + 1 if x.sum() > 0 else x, (x,))
    with pytest.raises(torch_mlc.CompileError, match="cannot be timed"):
        torch_mlc.explain(F.relu, (x,), profile=True)


@torch.no_grad()
def test_recompiles_are_named_after_the_model():
    def decorated(forward):
        def wrapper(*args):
            return forward(*args)

        wrapper.__wrapped__ = forward
        return wrapper

    class Decorated(nn.Sequential):
        forward = decorated(nn.Sequential.forward)

    for kind in (nn.Sequential, Decorated):
        model = kind(nn.Tanh(), nn.Softmax(0))
        compiled, known = torch.compile(model, backend="mlc"), len(torch_mlc.recompiles())
        compiled(torch.ones(3)), compiled(torch.ones(4))
        (new,) = torch_mlc.recompiles()[known:]
        assert new.function.startswith(f"{kind.__name__}.forward at")
        assert torch_mlc.explain(compiled, (torch.ones(5),)).recompiles[-1] == new
