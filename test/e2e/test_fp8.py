"""fp8 as an element type, and its scaled matmuls."""

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.plan import Launch, LibraryCall

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16

traces_scaled_mm = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="this Dynamo cannot trace F.scaled_mm"
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.usually_on())


def generated(target, function, *arguments):
    return torch_mlc.compile(function, arguments, library_calls=False, **target.options)


def assert_same(results, expected):
    for ours, eager in zip(results, expected, strict=True):
        assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
        got, wanted = ours.float(), eager.float()
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got[wanted == 0].signbit(), wanted[wanted == 0].signbit())


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_casts_round_and_overflow_as_eagers_do(target, dtype):
    """From every tie, its two neighbours and what lies beyond the range, and from every code."""
    codes = torch.arange(256).byte().view(dtype)
    ties = (torch.arange(-(2**12), 2**12) << 19).int()
    floats = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)

    def casts(floats, codes):
        other = E5M2 if dtype == E4M3 else E4M3
        narrowed = floats.to(dtype), floats.bfloat16().to(dtype), floats[5].to(dtype)
        return *narrowed, codes.float(), codes.bfloat16(), codes.to(other), codes[200].half()

    arguments = target.tensor(floats), target.tensor(codes)
    assert_same(generated(target, casts, *arguments)(*arguments), casts(*arguments))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_integers_are_converted_by_value(target, dtype):
    def casts(x):
        kinds = torch.int8, torch.uint8, torch.bool, torch.int32, torch.int64
        return *(x.to(kind).to(dtype) for kind in kinds), x[3].to(dtype), x.to(dtype).int()

    x = target.tensor(torch.arange(-400, 400))
    assert_same(generated(target, casts, x)(x), casts(x))


def test_it_moves_like_any_other_type(target):
    def function(x, rows):
        joined = torch.cat(
            [x.t()[:, :40], x[:64, 3:20], torch.zeros(64, 2, dtype=E4M3, device=x.device)], 1
        )
        return x.t().contiguous(), joined, x[rows].float() * 2

    x, rows = target.randn(72, 64, dtype=E4M3), target.randint(0, 72, 9)
    assert_same(generated(target, function, x, rows)(x, rows), function(x, rows))


def test_arithmetic_is_left_to_the_library(host):
    report = host.explain(lambda x: x.isnan(), torch.ones(8).to(E4M3))
    assert [call.reason for call in report.library_calls] == ["it is not generated for fp8"]


def quantized(x, dtype=E4M3):
    scale = x.float().abs().amax(-1, keepdim=True) / torch.finfo(dtype).max
    return (x / scale).to(dtype), scale


def by_rows(x, w, x_scale, w_scale, bias):
    return torch._scaled_mm(x, w.t(), x_scale, w_scale.t(), bias, out_dtype=BF16)


def by_tensor(x, w, x_scale, w_scale, bias):
    return torch._scaled_mm(x, w.t(), x_scale[0, 0], w_scale[0, 0], out_dtype=torch.float32)


def fast(x, w, x_scale, w_scale, bias):
    return torch._scaled_mm(x, w.t(), x_scale, w_scale.t(), None, None, BF16, True)


def functional(x, w, x_scale, w_scale, bias):
    recipe = F.ScalingType.RowWise
    return F.scaled_mm(x, w.t(), x_scale, recipe, w_scale.t(), recipe, bias=bias, output_dtype=BF16)


def exactly(function, x, w, x_scale, w_scale, bias):
    scales = (x_scale[0, 0], w_scale[0, 0]) if function is by_tensor else (x_scale, w_scale.t())
    product = x.double() @ w.double().t() * scales[0] * scales[1]
    return product + bias if function in (by_rows, functional) else product


@pytest.mark.parametrize(
    ("function", "sizes", "dtype"),
    [
        (by_rows, (136, 80, 272), E4M3),
        (by_tensor, (72, 48, 512), E5M2),
        slow(fast, (136, 80, 272), E4M3),
        pytest.param(functional, (72, 48, 128), E4M3, marks=traces_scaled_mm),
        slow(by_tensor, (1, 512, 1024), E4M3),
        slow(by_tensor, (5, 256, 4096), E4M3),
        slow(by_tensor, (1000, 2064, 8192), E4M3),
    ],
)
def test_a_scaled_matmul_is_generated(target, function, sizes, dtype):
    """On a GPU it is held to the library's error, and otherwise to that of the formats."""
    m, n, k = sizes
    (x, x_scale), (w, w_scale) = quantized(target.randn(m, k), dtype), quantized(target.randn(n, k))
    arguments = x, w, x_scale, w_scale, target.randn(n, dtype=BF16)
    ours, exact = generated(target, function, *arguments)(*arguments), exactly(function, *arguments)
    limit = (2**-11 if ours.dtype == torch.float32 else 2**-8) * exact.norm()
    if target.name == "cuda":
        limit = 1.1 * (function(*arguments) - exact).norm()
    assert (ours - exact).norm() <= limit


def test_a_result_in_fp8_saturates(target):
    def function(x, w, scale, bias):
        return torch._scaled_mm(x, w.t(), scale, scale, bias, out_dtype=E4M3)

    x, w = target.randint(-3, 4, 72, 32).float(), target.randint(-3, 4, 48, 32).float()
    x[5, 0] = torch.nan
    arguments = x.to(E4M3), w.to(E4M3), target.tensor(4.0), target.randint(-9, 9, 48, dtype=BF16)
    exact = (16 * x @ w.t() + arguments[3]).clamp(-448, 448).to(E4M3)
    assert exact.float().abs().nan_to_num().eq(448).any()
    found = generated(target, function, *arguments)(*arguments)
    assert_same([found], [exact])
    # On a CPU, torch 2.11 casts its sums, and its casts give NaN.
    if target.name == "cuda" or torch.tensor(999.0).to(E4M3).float() == 448:
        assert_same([found], [function(*arguments)])


def layer(x, gate, gate_scale, up, up_scale, down, down_scale):
    def linear(y, weight, scale):
        return by_rows(quantized(y)[0], weight, quantized(y)[1], scale, None)

    hidden = F.silu(linear(x, gate, gate_scale)) * linear(x, up, up_scale)
    return x + linear(hidden, down, down_scale)


def test_quantization_and_epilogues_fuse():
    weights = [quantized(torch.ones(shape)) for shape in ((2048, 1024), (2048, 1024), (1024, 2048))]
    arguments = torch.ones(4096, 1024, dtype=BF16), *(each for pair in weights for each in pair)
    steps = torch_mlc.compile(layer, arguments, target="sm_90").inference.plan.steps
    names = [step.kernel.name if isinstance(step, Launch) else step for step in steps]
    assert [name.partition("_")[0] for name in names] == ["reduce", "matmul"] * 2


@pytest.mark.parametrize(("name", "calls"), [("sm_89", True), ("sm_89", False), ("sm_80", False)])
def test_other_gpus_call_the_library_or_widen_the_factors(name, calls):
    (x, x_scale), (w, w_scale) = (quantized(torch.ones(rows, 256)) for rows in (128, 64))
    arguments = x, w, x_scale, w_scale, None
    compiled = torch_mlc.compile(by_tensor, arguments, target=name, library_calls=calls)
    assert any(isinstance(step, LibraryCall) for step in compiled.inference.plan.steps) == calls


def test_a_saved_model_keeps_its_fp8_weights(host, tmp_path):
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(16, 32).to(E4M3))

        def forward(self, x):
            return self.rows.float() * x

    model, x = Table(), torch.randn(32)
    torch_mlc.compile(model, (x,)).save(tmp_path / "table.mlc")
    assert torch.equal(torch_mlc.load(tmp_path / "table.mlc")(x), model(x))
