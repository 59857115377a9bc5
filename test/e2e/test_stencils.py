"""Windows that slide over an image: depthwise convolutions and pools, in patches and without."""

import pytest
import torch
import torch.nn.functional as F
from tools.sass import disassemble

import torch_mlc
from torch_mlc.plan import Launch

BF16 = torch.bfloat16

# Sizes that no patch divides, so that the last ones lie partly outside.
STENCILS = {
    "3 x 3": lambda x, w: F.conv2d(x, w[..., :3, :3], padding=1, groups=16).relu(),
    "7 x 7": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], padding=3, groups=16) + x,
    "strided": lambda x, w: F.conv2d(x, w[..., :5, :5], None, 2, 2, groups=16),
    "dilated": lambda x, w: F.conv2d(x, w[..., :3, :2], None, 1, (2, 0), (2, 1), 16),
    "1-d": lambda x, w: F.conv1d(x.flatten(2), w[:, :, 0], padding=3, groups=16),
    "max pool": lambda x, w: F.max_pool2d(x, 3, 1, 1),
    "average pool": lambda x, w: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "in place": lambda x, w: (x * 2).add_(F.avg_pool2d(x, 3, 1, 1)),
}
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def operands(make, shape, layout, dtype):
    return make(*shape, dtype=dtype).to(memory_format=layout), make(16, 1, 7, 7, dtype=dtype)


@pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "channels_last"])
@pytest.mark.parametrize("name", STENCILS)
@pytest.mark.usually_on("sim")
def test_it_matches_eager(target, name, layout):
    shape = (64, 16, 61, 59) if target.name == "cuda" else (3, 16, 29, 23)
    target.check(STENCILS[name], *operands(target.randn, shape, layout, BF16), generated=True)


@pytest.mark.parametrize("name", ["3 x 3", "7 x 7", "strided"])
def test_a_large_depthwise_convolution_is_computed_in_patches(name):
    arguments = operands(torch.empty, (64, 16, 61, 59), torch.channels_last, BF16)
    compiled = torch_mlc.compile(STENCILS[name], arguments, target="sm_90", library_calls=False)
    assert "mlc.jam" in compiled.ir("fused")


def kernels_of(function, *arguments):
    plan = torch_mlc.compile(function, arguments, target="sm_90").inference.plan
    return [step.kernel for step in plan.steps if isinstance(step, Launch)]


def test_a_window_is_not_held_in_registers():
    x, w = torch.empty(31, 56, 57, 96, dtype=BF16).movedim(3, 1), torch.empty(96, 1, 7, 7).to(BF16)
    sass = disassemble(kernels_of(lambda x, w: F.conv2d(x, w, None, 1, 3, 1, 96), x, w)[-1].binary)
    assert sass.registers <= 128 and not sass.stack_bytes


@pytest.mark.parametrize(("batch", "copies"), [(32, 1), (1, 0)])
def test_filters_are_copied_with_the_channels_last_if_that_pays(batch, copies):
    x, w = torch.empty(batch, 28, 28, 192).movedim(3, 1).half(), torch.empty(192, 1, 7, 7).half()
    assert len(kernels_of(lambda x, w: F.conv2d(x, w, None, 1, 3, 1, 192), x, w)) == 1 + copies


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.usually_on("sim")
def test_a_large_window_is_taken_one_axis_at_a_time(target, pool):
    x = target.randn(2, 8, 20, 21)
    target.check(lambda x: pool(x, 13, 1, 6), x, generated=True)


def test_a_norm_is_not_computed_again_for_each_tap():
    def function(x, w, scale):
        normal = F.layer_norm(x.movedim(1, -1), (16,), scale, scale).movedim(-1, 1)
        return F.conv2d(normal, w, padding=3, groups=16)

    x, w = operands(torch.empty, (64, 16, 61, 59), torch.channels_last, BF16)
    report = torch_mlc.explain(function, (x, w, x[0, :, 0, 0].clone()), target="sm_90")
    assert ["layer_norm" in kernel.name for kernel in report.kernels] == [True, False]


WINDOWS = {
    "depthwise": lambda x, w: F.conv2d(x, w, padding=3, groups=16).relu(),
    "pool": lambda x, w: F.avg_pool2d(x, 3, 1, 1),
    "written out": lambda x, w: sum(x.roll(n, -1) for n in range(5)),
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.usually_on("sim")
def test_a_window_beside_a_matmul_is_not_its_epilogue(target, name):
    def function(x, w, mix, bias):
        return (F.conv2d(x, mix, bias) + WINDOWS[name](x, w)).relu()

    x, w = operands(target.randn, (2, 16, 9, 11), torch.channels_last, BF16)
    arguments = x, w, target.randn(16, 16, 1, 1, dtype=BF16), target.randn(16, dtype=BF16)
    target.check(function, *arguments, generated=True)
    *_, matmul, rest = torch_mlc.compile(function, arguments, target="sm_90").inference.plan.steps
    assert matmul.outputs[0][1].dtype == "bfloat16"
    reason = "an epilogue would load each tap of a window again for every result"
    assert rest.refusals == (f"{matmul.kernel.name}: {reason}",)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("window", [(13, 13), (261,), (6, 5, 5), (33, 33)], ids=str)
@pytest.mark.usually_on("sim")
def test_a_window_too_large_for_one_kernel(target, window, dtype):
    def function(x, w):
        convolve = getattr(F, f"conv{len(window)}d")
        return convolve(x, w, padding=[n // 2 for n in window], groups=2)

    x = target.randn(1, 2, *(n // 2 + 2 for n in window), dtype=dtype)
    target.check(function, x, target.randn(2, 1, *window, dtype=dtype), generated=True)


AFTER_A_WINDOW = {
    "reflection": (lambda y: F.pad(y, (1, 1, 1, 1), "reflect"), True),
    "pixel shuffle": (lambda y: F.pixel_shuffle(y, 2), True),
    "tokens": (lambda y: y.flatten(2).mT.relu(), False),
    "a few places": (lambda y: y[:, :, y.new_ones(2).long()], False),
}


@pytest.mark.parametrize("name", AFTER_A_WINDOW)
@pytest.mark.usually_on("sim")
def test_a_window_is_not_computed_in_another_order(target, name):
    after, is_apart = AFTER_A_WINDOW[name]

    def function(x, w):
        return after(F.conv2d(x, w, padding=3, groups=16))

    x, w = operands(target.randn, (4, 16, 33, 35), torch.contiguous_format, BF16)
    assert target.check_generated(function, x, w) == 1 + is_apart


@pytest.mark.parametrize(
    ("side", "after", "patched"),
    [(15, torch.relu, 2), (9, torch.mean, 1), (7, torch.nn.AvgPool2d(4), 1)],
    ids=["in bands", "before a reduction", "before a pool"],
)
def test_a_large_window_keeps_its_patches(side, after, patched):
    def function(x, w):
        return after(F.conv2d(x, w, padding="same", groups=128))

    x, w = (torch.zeros(shape, dtype=BF16) for shape in ((16, 128, 56, 56), (128, 1, side, side)))
    fused = torch_mlc.compile(function, (x, w), target="sm_90").ir("fused")
    assert fused.count("mlc.jam") == patched


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_pad_that_transposes_reads_along_the_channels(mode):
    def function(x):
        return F.pad(x, (1, 1, 1, 1), mode).contiguous()

    x = torch.zeros(154, 128, 35, 35, dtype=BF16).to(memory_format=torch.channels_last)
    fused = torch_mlc.compile(function, (x,), target="sm_90").ir("fused")
    assert f"({154 * 128}, {37 * 37})" in fused


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(("taps", "steps"), [(5, 2), (3, 1)])
def test_a_large_window_stores_an_image_of_shuffled_pixels(target, plans, taps, steps):
    def function(x, w):
        return F.conv2d(F.pixel_shuffle(x, 2), w, padding=taps // 2, groups=len(w))

    target.check(function, target.randn(2, 12, 9, 10), target.randn(3, 1, taps, taps))
    assert target.name == "cpu" or len(plans[-1].steps) == steps


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_look_up_computes_a_pool_only_if_its_windows_lie_apart(pool, stride):
    def function(x):
        return F.pad(pool(x, 3, stride, 1), (0, 1, 0, 1), "reflect")[..., 1:, 1:].contiguous()

    kernels = kernels_of(function, torch.empty(8, 24, 150, 150, dtype=BF16))
    assert ("pool" in kernels[-1].name) == (stride == 3)


@pytest.mark.parametrize("side", [3, 5, 7, 9])
def test_a_transposed_window_has_patches_whatever_its_first_phase(side):
    x, w = torch.empty(32, 16, 16, 256).movedim(3, 1).half(), torch.empty(256, 1, side, side).half()

    def function(x, w):
        return F.conv_transpose2d(x, w, None, 2, side // 2, 1, 256)

    assert "mlc.jam" in torch_mlc.compile(function, (x, w), target="sm_90").ir("fused")
