"""Saved tensors travel in packs, and a large one may be finished in place."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import torch_mlc
from torch_mlc.frontend.training import memory, pack_places, packing
from torch_mlc.plan import LibraryCall


def normed_layers(count):
    """Their statistics have sizes that need padding."""
    widths = [3 + n % 3 for n in range(count + 1)]
    pairs = pairwise(widths)
    layers = [(nn.Linear(a, b, bias=False), nn.BatchNorm1d(b), nn.Tanh()) for a, b in pairs]
    return nn.Sequential(*(layer for each in layers for layer in each))


def saved_and_gradients(model, x):
    saved = []
    with saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t), torch.enable_grad():
        loss = model(x)[::2].sum()
    return saved, torch.autograd.grad(loss, [*model.parameters()])


def calls_of(plan):
    return [step.function for step in plan.steps if isinstance(step, LibraryCall)]


def check_steps(target, model, compiled=None):
    """The later steps are replayed on a GPU, at addresses that the kept tensors shift."""
    twin, compiled, kept = copy.deepcopy(model), compiled or target.compile(model), []
    for step in range(8 if target.name == "cuda" else 1):
        x = target.randn(256, 3)
        saved, found = saved_and_gradients(compiled, x)
        torch.testing.assert_close(found, saved_and_gradients(twin, x)[1], rtol=1e-3, atol=1e-2)
        kept += saved * (step % 3 == 0)
    return [t for t in saved if not isinstance(t, nn.Parameter) and t is not x]


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize("generated", [False, True], ids=["called", "generated"])
@pytest.mark.parametrize("in_segments", [False, True], ids=["whole", "segments"])
def test_kernels_and_libraries_write_into_one_pack(
    target, plans, monkeypatch, generated, in_segments
):
    monkeypatch.setattr(memory, "_MAX_ARENA", -1 if in_segments else 1 << 30)
    model = target.module(normed_layers(8)).train()
    saved = check_steps(target, model, target.compile(model, generated=generated))
    assert target.name == "cpu" or (len(saved), len(plans[0].packs)) == (1, 1)
    assert set(calls_of(plans[0])) == (set() if generated else {"aten.mm.default"})


@pytest.mark.usually_on("sim")
def test_a_part_with_no_place_is_copied(target, plans, monkeypatch):
    monkeypatch.setattr(pack_places, "has_out_variant", lambda call: False)
    check_steps(target, target.module(normed_layers(8)).train())
    assert target.name == "cpu" or calls_of(plans[0]).count("aten.copy_.default") == 8


@pytest.mark.usually_on("sim")
def test_a_few_tensors_stay_apart(target, plans):
    check_steps(target, target.module(normed_layers(2)).train())
    assert not plans[0].packs


@pytest.mark.usually_on("sim")
def test_a_pack_is_a_small_share_of_what_is_saved(target, monkeypatch):
    monkeypatch.setattr(packing, "_SMALL_PACK", 0)
    monkeypatch.setattr(packing, "_SHARE", 1 / 4)
    sizes = [t.nbytes for t in check_steps(target, target.module(normed_layers(8)).train())]
    assert target.name == "cpu" or (len(sizes) < 10 and max(sizes) < sum(sizes) / 3)


@pytest.mark.usually_on("sim")
def test_packs_can_be_verified_and_explained(target, tmp_path):
    model, x = target.module(normed_layers(8)).train(), target.randn(256, 3)
    name = "sim" if target.name == "sim" else None
    options = {"target": name, "verify": True}
    check_steps(target, model, torch.compile(model, backend="mlc", options=options))
    report = torch_mlc.explain(model, (x,), target=name, backward=True)
    report.save_html(tmp_path / "report.html")
    text = str(report).replace("site-packages", "")  # A recompile's note may have torch's path.
    assert "aten.mm" in text and "pack" not in text


@pytest.mark.usually_on("sim")
def test_a_library_gets_the_right_view_of_a_saved_tensor(target):
    class Sorted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cumsum(0))
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0][1:].sort(1).values[0]

    def gradients(function):
        with torch.enable_grad():
            return torch.autograd.grad(function(*xs), xs)

    def function(*xs):
        return sum(Sorted.apply(x @ x).sum() for x in xs)

    xs = [target.randint(-3, 4, 4, 4).float().requires_grad_() for _ in range(16)]
    torch.testing.assert_close(gradients(target.compile(function)), gradients(function))


@pytest.mark.usually_on("sim")
def test_a_write_to_a_small_parameter_is_still_noticed(target):
    model = target.module(normed_layers(8)).train()
    with torch.enable_grad():
        loss = target.compile(model)(target.randn(64, 3)).sum()
    with torch.no_grad():
        model[1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.fixture
def every_pass_is_large(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_ARENA", -1)


@pytest.mark.usually_on("cpu")
@pytest.mark.usefixtures("every_pass_is_large")
def test_a_donated_tensor_is_overwritten_only_once_nobody_else_has_it(target, plans):
    x = target.randn(1 << 20, 8).requires_grad_()

    def function(x):
        return torch.cumsum(x.detach(), 1).add(x).sin().sum()

    with torch.enable_grad():
        loss, (expected,) = target.compile(function)(x), torch.autograd.grad(function(x), x)
    close = partial(torch.testing.assert_close, expected=expected, atol=1e-4, rtol=0)
    addresses = {t.data_ptr() for t in loss.grad_fn.saved_tensors}
    for retains in (True, True, False):
        (found,) = torch.autograd.grad(loss, x, retain_graph=retains)
        close(found)
        assert plans[-1].donated and (found.data_ptr() in addresses) != retains


@pytest.mark.usually_on("cpu")
@pytest.mark.usefixtures("every_pass_is_large")
@pytest.mark.parametrize("is_returned", [False, True], ids=["private", "returned"])
def test_the_gradient_of_logits_takes_their_place(target, plans, is_returned):
    def function(x, w):
        logits = x @ w
        return nn.functional.cross_entropy(logits, labels), logits.detach() if is_returned else x

    def run(function):
        with torch.enable_grad():
            loss, other = function(*leaves)
        return torch.autograd.grad(loss, leaves), other

    leaves = [target.randn(*shape).requires_grad_() for shape in ((1024, 8), (8, 8192))]
    labels, compiled = target.randint(0, 8192, 1024), target.compile(function)
    for _ in range(8 if target.name == "cuda" else 1):
        torch.testing.assert_close(run(compiled), run(function))
    assert bool(plans[-1].donated) != is_returned


@pytest.mark.usually_on("cpu")
def test_a_result_that_took_over_memory_can_be_written_to(target, plans):
    def function(x, w):
        return (x @ w) * 2 + 1, w.sin().index_add(0, keys, w[:2])

    x, keys = target.randint(0, 2, 1 << 22, 8).float(), target.randint(0, 8, 2)
    w = target.randn(8, 8).requires_grad_()
    with torch.enable_grad():
        results = target.compile(function)(x, w), function(x, w)
        ours, eager = (torch.autograd.grad(sum(r.mul_(3).sum() for r in own), w) for own in results)
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=0)
    assert any(
        place.over is not None and place.slot in plans[0].results for place in plans[0].places
    )


@pytest.mark.usually_on("sim")
def test_a_saved_piece_of_a_tensor_is_not_copied_into_a_pack(target, plans):
    def function(x):
        for _ in range(20):
            first, second = x.cumsum(1).chunk(2)
            x = torch.cat([first.sin(), second]).softmax(1)
        return x.square().sum()

    x = target.randn(4, 8).requires_grad_()
    with torch.enable_grad():
        runs = target.compile(function, generated=True), function
        torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in runs))
    assert not calls_of(plans[0])
