"""Weights of 4 and 8 bits, which are unpacked in the registers that feed the tensor cores."""

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.plan import Launch

BF16, F16 = torch.bfloat16, torch.float16
U8, I8, I32 = torch.uint8, torch.int8, torch.int32
GROUP = 32


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.usually_on())


def on_sim(*values):
    return pytest.param(*values, marks=pytest.mark.usually_on("sim"))


def grouped(levels):
    return levels.reshape(len(levels), -1, GROUP)


def low_first(q, s):
    return (grouped(torch.stack([q & 15, q >> 4], -1)).to(s.dtype) - 7.5) * s


def high_first(q, s):
    return grouped(torch.stack([q // 16, q % 16], -1)).to(I8).sub(8) * s


def halves(q, s):
    return (grouped(torch.cat([(q & 15).to(s.dtype), (q >> 4).to(s.dtype)], -1)) - 8) * s + s / 4


def signed(q, s):
    return grouped(torch.stack([q << 4 >> 4, q >> 4], -1)) * s


def words(q, s):
    levels = grouped(q[..., None] >> torch.arange(0, 32, 4, device=q.device) & 15)
    return (levels - (s * 64).int()) * s


def listed_shifts(q, s):
    shifts = torch.tensor([4, 0], dtype=U8, device=q.device)
    return (grouped(q[..., None] >> shifts & 15).to(s.dtype) - 8) * s


def looked_up(q, s):
    levels = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    table = torch.tensor([*levels, *(-each for each in levels)], dtype=s.dtype, device=q.device)
    return table[grouped(torch.stack([q & 15, q >> 4], -1)).long()] * s


def looked_up_apart(q, s):
    """As MXFP4 is, whose scales are exponents."""
    table = (torch.arange(16, device=q.device) * 5 % 13 - 6).to(s.dtype)
    levels = q.new_empty(len(q), 2 * q.shape[1], dtype=s.dtype)
    levels[:, ::2], levels[:, 1::2] = table[(q & 15).long()], table[(q >> 4).long()]
    return torch.ldexp(grouped(levels), s.log2().int())


def scaled_along_k(q, s):
    return low_first(q, s) * (1 + torch.arange(GROUP, device=q.device) % 2)


def codebook(q, s):
    table = (torch.arange(256, device=q.device) * 37 % 29 - 14).float()
    return (table[grouped(q).int()] * s).to(s.dtype)


def whole(q, s):
    return (grouped(q).float() * s.float()).to(s.dtype)


# Each with its dtype in memory, and the weights in an element of that.
SPELLINGS = {
    "low first": (low_first, U8, 2),
    "high first": (high_first, U8, 2),
    "halves": (halves, U8, 2),
    "signed": (signed, I8, 2),
    "words": (words, I32, 8),
    "words by column": (words, I32, 8),
    "listed shifts": (listed_shifts, U8, 2),
    "looked up": (looked_up, U8, 2),
    "looked up apart": (looked_up_apart, U8, 2),
    "scaled along K": (scaled_along_k, U8, 2),
    "codebook": (codebook, U8, 1),
    "int8": (whole, I8, 1),
    "uint8": (whole, U8, 1),
    "e4m3": (whole, torch.float8_e4m3fn, 1),
    "e5m2": (whole, torch.float8_e5m2, 1),
}


def layer(target, spelling, tokens, lines, k, dtype=BF16):
    """With small integers, and scales that are powers of two, every sum is exact."""
    dequantize, stored, count = SPELLINGS[spelling]
    if stored.is_floating_point:
        q = target.randint(-7, 8, lines, k).to(stored)
    else:
        q = target.randint(0, 256, lines, k // count * stored.itemsize, dtype=U8).view(stored)
    q = q.T.contiguous().T if spelling == "words by column" else q
    scales = (2.0 ** target.randint(-6, -3, lines, k // GROUP, 1)).to(dtype)
    return (
        lambda x, q, s: F.linear(x, dequantize(q, s).flatten(1)),
        (target.randint(-2, 3, tokens, k).to(dtype), q, scales),
    )


def exactly(spelling, x, q, s):
    return F.linear(x.double(), SPELLINGS[spelling][0](q, s).flatten(1).double()).to(x.dtype)


def largest_stored(compiled):
    launches = [step for step in compiled.inference.plan.steps if isinstance(step, Launch)]
    return max(spec.span.hint for step in launches for _, spec in step.outputs)


def check(target, spelling, *sizes):
    function, arguments = layer(target, spelling, *sizes)
    compiled = target.export(function, *arguments)
    assert torch.equal(compiled(*arguments), exactly(spelling, *arguments))
    assert "mlc.unpack" in compiled.ir("fused") or target.name == "cpu"


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_exact(target, spelling):
    check(target, spelling, 5, 72, 512)


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(
    ("spelling", "k", "shifts"),
    [
        ("words", 1344, [0, 4, 8, 12, 16, 20, 24, 28]),
        ("words by column", 512, [28, 3, 3, 30, 32, -1, 0, 99]),
        ("low first", 512, [4, 0]),
        ("signed", 96, [6, 9]),
    ],
)
def test_shifts_may_be_data(target, spelling, k, shifts):
    def weight(q, s, shifts):
        return ((grouped(q[..., None] >> shifts & 15).to(s.dtype) - 8) * s).flatten(1)

    _, (x, q, s) = layer(target, spelling, 3, 40, k)
    shifts = target.tensor(shifts, q.dtype)
    compiled = target.export(lambda x, *parts: F.linear(x, weight(*parts)), x, q, s, shifts)
    for each in (shifts, shifts.flip(0)):
        expected = F.linear(x.double(), weight(q, s, each).double()).to(BF16)
        assert torch.equal(compiled(x, q, s, each), expected)
    assert "mlc.unpack" in compiled.ir("fused") or target.name == "cpu"


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(
    ("centred", "in_half"),
    [
        (lambda levels, z: levels.to(I8) - ((z >> 4 & 15).to(I8) + 1), True),
        (lambda levels, z: levels.int() - z, True),
        (lambda levels, z: levels.short() + z.to(I8), True),
        (lambda levels, z: levels.to(I8) - z.to(I8), False),
        (lambda levels, z: levels - (z & 15), False),
        (lambda levels, z: levels.int() + z, False),
        (lambda levels, z: levels.int() - z.int() * 3, False),
    ],
    ids=["packed", "bytes", "added", "wrapping", "unsigned", "inexact", "large"],
)
def test_an_integer_zero_point_is_taken_in_half_only_if_exact(target, centred, in_half):
    def weight(q, s, z):
        return (centred(grouped(torch.stack([q & 15, q >> 4], -1)), z) * s).flatten(1)

    _, (x, q, s) = layer(target, "low first", 3, 40, 256)
    z = target.randint(0, 256, *s.shape, dtype=U8)
    compiled = target.export(lambda x, *parts: F.linear(x, weight(*parts)), x, q, s, z)
    assert torch.equal(compiled(x, q, s, z), (x.double() @ weight(q, s, z).double().T).to(BF16))
    unpacks = [line for line in compiled.ir("fused").splitlines() if "mlc.unpack" in line]
    assert ["xbf16>" in line for line in unpacks] == [in_half] * (target.name != "cpu")


def test_a_field_beyond_its_table_raises(host):
    def function(x, q, table):
        return F.linear(x, table[torch.stack([q & 15, q >> 4], -1).flatten(1).long()])

    x, q = torch.ones(2, 256, dtype=BF16), torch.full((16, 128), 15, dtype=U8)
    arguments = x, q, torch.ones(15, dtype=BF16)
    with pytest.raises((IndexError, RuntimeError), match="index out of range"):
        torch_mlc.compile(function, arguments, target="sim")(*arguments)


@pytest.mark.parametrize("numbers", [[3, 5, 7], [2, 1, 0, -1], [0, 0], [1, 2, 4], [100, 127]])
def test_a_list_of_integers_keeps_its_values(target, numbers):
    def function(x):
        return x + torch.tensor(numbers, dtype=I8, device=x.device)

    target.check(function, target.randn(len(numbers)), generated=True)


@pytest.mark.parametrize(
    ("spelling", "tokens", "lines", "k", "dtype"),
    [
        on_sim("looked up", 2, 32, 1280, F16),
        on_sim("low first", 1, 64, 1024, BF16),
        on_sim("signed", 17, 40, 96, F16),
        on_sim("halves", 3, 24, 1344, F16),
        on_sim("int8", 70, 136, 160, F16),
        slow("uint8", 16, 200, 1184, F16),
        slow("words", 1, 4096, 11008, BF16),
        slow("low first", 16, 8192, 8192, BF16),
        slow("low first", 64, 14336, 4096, BF16),
        slow("e4m3", 32, 4096, 14336, BF16),
        slow("int8", 128, 50257, 768, BF16),
    ],
)
def test_sizes(target, spelling, tokens, lines, k, dtype):
    check(target, spelling, tokens, lines, k, dtype)


@pytest.mark.usually_on("sim")
def test_a_changed_weight_is_seen_at_any_batch(target):
    function, (x, q, s) = layer(target, "low first", 40, 64, 256)
    compiled = target.compile(function, dynamic=None)
    for tokens in (3, 3, 3, 9, 40, 2):
        q.add_(17)
        assert torch.equal(
            compiled(x[:tokens].clone(), q, s), exactly("low first", x[:tokens], q, s)
        )


@pytest.mark.usually_on("sim")
def test_every_code_of_fp8_keeps_its_value(target):
    codes = torch.arange(256, dtype=U8, device=target.device).view(torch.float8_e4m3fn)
    weight = F.pad(codes.view(U8)[:, None], (1, 126)).view(codes.dtype)
    x = torch.ones(2, 128, dtype=BF16, device=target.device)
    found = target.compile(lambda x, w: F.linear(x, w.to(x.dtype)))(x, weight)
    torch.testing.assert_close(found[0], codes.to(BF16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(
    "dequantize",
    [
        lambda q, s: grouped(torch.stack([q & 15, q >> 3 & 15], -1)) * s,
        lambda q, s: grouped(torch.stack([q & 15, q >> 4], -1) - 8) * s,
        lambda q, s: grouped(torch.stack([q & 15, q.roll(1, 0) >> 4], -1)) * s,
        lambda q, s: grouped(torch.stack([q & 15, q >> 4], -1)) / s,
        lambda q, s: grouped(torch.stack([q & 7, q >> 4], -1)) * s,
        lambda q, s: s[0, 0].expand(16)[grouped(torch.stack([q & 15, q >> 4], -1)).long()] * s,
        lambda q, s: grouped(
            torch.stack([s[:16, 0, 0][q.int() & 15], s[16:, 0, 0][q.int() >> 4]], -1)
        ),
    ],
    ids=[
        "overlapping",
        "wrapping",
        "two rows",
        "dividing padding",
        "three bits",
        "one level",
        "two tables",
    ],
)
@pytest.mark.parametrize("k", [64, 256])
def test_what_only_looks_packed_is_still_right(target, dequantize, k):
    _, (x, q, s) = layer(target, "low first", 4, 32, k)
    found = target.compile(lambda x, q, s: F.linear(x, dequantize(q, s).flatten(1)))(x, q, s)
    assert torch.equal(found, F.linear(x.double(), dequantize(q, s).flatten(1).double()).to(BF16))


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("tokens", "is_packed"), [(1, True), (64, True), (512, False)])
def test_only_many_rows_have_the_weight_stored(host, name, tokens, is_packed):
    function, arguments = layer(host, "low first", tokens, 2048, 2048)
    compiled = torch_mlc.compile(function, arguments, target=name)
    assert (largest_stored(compiled) < 2048 * 2048) == is_packed


def tinygemm_layout(levels, tiles):
    """That of `_convert_weight_to_int4pack`, which only a GPU has."""
    lines, k = levels.shape
    digits = levels.view(lines // 8, 8, k // (16 * tiles), tiles // 2, 4, 4, 2)
    nibbles = digits.permute(0, 2, 1, 5, 3, 6, 4).reshape(lines // 8, -1, 32, tiles // 2, 8)
    return (nibbles.long() << torch.arange(0, 32, 4, device=levels.device)).sum(-1).int()


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(("tiles", "group", "tokens"), [(8, 128, 1), (2, 32, 9), (4, 64, 50)])
def test_atens_matmul_of_int4(target, tiles, group, tokens):
    levels, x = target.randint(0, 16, 40, 512), target.randint(-2, 3, tokens, 512).to(BF16)
    packed, parameters = (
        tinygemm_layout(levels, tiles),
        target.randint(1, 5, 512 // group, 40, 2) / 8,
    )
    scale, zero = parameters.repeat_interleave(group, 0).unbind(-1)
    arguments = x, packed, group, parameters.to(BF16)
    compiled = target.export(lambda *each: torch._weight_int4pack_mm(*each), *arguments)
    found = compiled(*arguments)
    assert torch.equal(found, (x.double() @ ((levels.T - 8) * scale + zero).double()).to(BF16))
    assert ("mlc.unpack" in compiled.ir("fused")) == (target.name != "cpu" and tokens <= 40)
    if target.name == "cuda":
        pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(U8)
        assert torch.equal(packed, torch._convert_weight_to_int4pack(pairs, tiles))
        assert torch.equal(found, torch._weight_int4pack_mm(*arguments))


def test_atens_matmul_of_int8(target):
    weight, scales = target.randint(-128, 128, 48, 256, dtype=I8), target.randn(48, dtype=BF16)
    x = target.randint(-2, 3, 3, 256).to(BF16)
    found = target.compile(lambda *each: torch._weight_int8pack_mm(*each))(x, weight, scales)
    torch.testing.assert_close(found, (x.double() @ weight.double().T * scales).to(BF16))


@pytest.mark.parametrize(("tokens", "holds"), [(1, False), (32, True)])
def test_the_last_matmul_of_many_sums_holds_the_next_kernel_back(tokens, holds):
    def gated(x, *weights):
        gate, up = (F.linear(x, low_first(q, scales).flatten(1)) for q in weights)
        return gate * up

    scales = torch.empty(4096, 8192 // GROUP, 1, dtype=BF16)
    weights = (torch.empty(4096, 4096, dtype=U8) for _ in range(2))
    compiled = torch_mlc.compile(
        gated, (torch.empty(tokens, 8192, dtype=BF16), *weights), target="sm_90"
    )
    heads = [line for line in compiled.ir("fused").splitlines() if "private @matmul" in line]
    marks = {"mlc.independent" in line: "mlc.holds_back" in line for line in heads}
    assert marks == {False: False, True: holds}
