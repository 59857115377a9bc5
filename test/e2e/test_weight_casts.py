"""Autocast's casts of weights and of their gradients take few launches and no extra pass."""

import pytest
import torch
from torch import nn

from torch_mlc.aten_facts import WIDE_MM
from torch_mlc.plan import Launch, LibraryCall

BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture
def gpu(target):
    if target.name == "cpu":
        pytest.skip("a CPU's launches cost nothing, and its libraries round every sum")
    return target


def functions(compiled):
    steps = compiled.inference.plan.steps
    return [step.function for step in steps if isinstance(step, LibraryCall)]


def test_casts_of_many_sizes_share_a_launch(gpu):
    weights = [gpu.randn(size) for size in (1 << 20, 9000, 500_008, 16_384, 70_000)]
    compiled = gpu.export(lambda *each: [x.to(BF16) for x in each], *weights)
    assert len(compiled.inference.plan.steps) == 1
    assert all(map(torch.equal, compiled(*weights), (x.to(BF16) for x in weights)))


@pytest.mark.usefixtures("untuned_gpu")
@pytest.mark.parametrize(
    ("function", "dtype", "is_wide"),
    [
        (lambda a, b: (a @ b).t().t().float(), BF16, True),
        (lambda a, b: (a @ b).float(), F16, False),
        (lambda a, b: (a @ b).t().contiguous().float(), BF16, False),
        (lambda a, b: (a @ b).float() + 1, BF16, False),
        (lambda a, b: (a @ b).neg().float(), BF16, False),
        (lambda a, b: ((c := a @ b).float(), c), BF16, False),
        (lambda a, b: torch.addmm(a[0], a, b).float(), BF16, False),
    ],
    ids=["alone", "f16", "transposed", "not stored", "not a cast", "also rounded", "with a bias"],
)
def test_a_library_widens_only_a_sum_that_nothing_sees_rounded(gpu, function, dtype, is_wide):
    a, b = (gpu.randint(-1, 2, 1024, 1024, dtype=dtype) for _ in range(2))
    compiled = gpu.export(function, a, b)
    assert (functions(compiled) == [WIDE_MM]) == is_wide
    if is_wide or gpu.name == "cuda":
        torch.testing.assert_close(compiled(a, b), function(a, b), rtol=0, atol=0)


def test_a_step_has_one_launch_of_casts(target, plans):
    if target.name != "cuda":
        pytest.skip("it takes too long without a GPU")
    widths = 768, 1024, 512, 1536, 768
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).cuda()
    x = target.randn(8192, 768)

    def gradients(run):
        with torch.autocast("cuda", BF16):
            loss = run(x).float().square().mean()
        return torch.autograd.grad(loss, [layer.weight for layer in model])

    for ours, eager in zip(gradients(target.compile(model)), gradients(model), strict=True):
        assert (ours - eager).norm() < 2**-7 * eager.norm()
    forward, backward = plans
    matrices = {(layer.out_features, layer.in_features) for layer in model}

    def writes_weights(step):
        shapes = {tuple(n.hint for n in spec.shape) for _, spec in step.outputs if spec}
        return isinstance(step, Launch) and not matrices.isdisjoint(shapes)

    assert sum(map(writes_weights, forward.steps)) == 1
    assert sum(map(writes_weights, backward.steps)) == 0
