"""Each family of kernels gives the same bits while another stream fights it for the SMs.

A missing wait or fence seldom shows on an idle GPU, where loads finish long before it matters.
"""

import pytest
import torch
import torch.nn.functional as F
from contention import busy_kernels, check_beside
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import torch_mlc
from torch_mlc.frontend.training import memory as training_memory
from torch_mlc.plan import Launch
from torch_mlc.runtime.addresses import Addresses

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")

BF16, F32 = torch.bfloat16, torch.float32


def linear(x, w):
    return F.linear(x, w) - 1


def scaled(x, w):
    x, w, one = (
        x.to(torch.float8_e4m3fn),
        w.to(torch.float8_e4m3fn),
        torch.ones((), device=x.device),
    )
    return torch._scaled_mm(x, w.T, one, one, out_dtype=BF16)


def scaled_by_block(x, w, x_scales, w_scales):
    factors = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn).T
    return torch._scaled_mm(*factors, x_scales, w_scales, out_dtype=BF16)


def convolved(x, w):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).relu()


def upsampled(x, w):
    return F.conv_transpose2d(x.permute(0, 3, 1, 2), w, stride=2, padding=1)


def filters_gradient(x, grad):
    shape = grad.shape[-1], x.shape[-1], 3, 3
    return torch.nn.grad.conv2d_weight(x.permute(0, 3, 1, 2), shape, grad.permute(0, 3, 1, 2))


def first_filters_gradient(x, grad):
    shape = grad.shape[-1], x.shape[1], 7, 7
    return torch.nn.grad.conv2d_weight(x, shape, grad.permute(0, 3, 1, 2), stride=2, padding=3)


def capped_attention(q, k, v):
    scores = 30 * torch.tanh((q @ k.mT).float() / 240)
    return scores.softmax(-1).to(v.dtype) @ v


def written_attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def decoder_mlp(x, scale, gate, up, down):
    for _ in range(2):
        h = F.rms_norm(x, scale.shape, scale)
        x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down) / 64
    return x


def of_4_bits(x, weights, scales):
    """The later matmuls run beside the first."""
    packed = (weights * 50).to(torch.int8).to(torch.uint8)
    levels = (torch.stack([each & 15, each >> 4], -1).flatten(1) for each in stored(packed))
    halves = ((each.view(*scales.shape[:2], -1).to(BF16) - 8) * scales for each in levels)
    return sum(F.linear(x, each.flatten(1)) for each in halves)


def of_words(x, weights, scales):
    """The shifts and the zero points are data."""
    words, zeros = stored((weights * 1e9).int()), stored((scales * 40).to(torch.int8)) & 15
    shifts = stored(scales[0, :8, 0].argsort().int() * 4)
    levels = (words[..., None] >> shifts & 15).view(*scales.shape[:2], -1)
    return F.linear(x, ((levels.to(torch.int8) - zeros) * scales).flatten(1))


def as_fields(weights):
    packed = stored((weights * 50).to(torch.int8).to(torch.uint8))
    return lambda pick: torch.stack([pick(packed) & 15, pick(packed) >> 4], -1).flatten(-2)


def of_levels(x, weights, table):
    return F.linear(x, table[as_fields(weights)(lambda whole: whole).long()])


def picked_experts(x, scores, weights):
    picks = scores.argmax(-1)
    return torch.bmm(as_fields(weights)(lambda whole: whole[picks]).to(BF16) - 8, x[..., None])


def stored(x):
    return x.as_strided(x.shape, x.stride())


def routed(scores):
    (chosen, order), count = scores.argmax(-1).sort(stable=True), scores.shape[-1]
    return order, chosen.float().histc(count, 0, count - 1).cumsum(0, dtype=torch.int32)


def experts(x, scores, weights):
    order, ends = routed(scores)
    results = torch._grouped_mm(x[order], weights.mT, ends)
    return torch._grouped_mm(x.T, results, ends)


def packed_experts(x, scores, weights):
    order, ends = routed(scores)
    return torch._grouped_mm(x[order], stored((weights * 50).to(torch.int8)).to(BF16).mT, ends)


def paged(q, keys, values, scores):
    table = scores.argsort(-1)
    k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
    return F.scaled_dot_product_attention(q, k, v)


def normed(x, w):
    return F.layer_norm(x, x.shape[1:]) @ w.T


def softmax(x):
    return x.softmax(-1)


def padded(q, k, v, marks):
    is_token = torch.arange(k.shape[2], device=k.device) < 1 + (marks > 0).sum(-1, keepdim=True)
    return F.scaled_dot_product_attention(q, k, v, is_token)


def depthwise(x, w):
    return F.conv2d(x.permute(0, 3, 1, 2), w, padding=w.shape[-1] // 2, groups=len(w))


def depthwise_gradients(x, incoming, w):
    x, incoming = (each.permute(0, 3, 1, 2) for each in (x, incoming))
    settings = None, [2, 2], [1, 1], [1, 1], False, [0, 0], len(w), [True, True, False]
    found = torch.ops.aten.convolution_backward(incoming, x, w, *settings)
    return torch.cat([found[0].permute(0, 2, 3, 1).flatten(), found[1].flatten()])


def added_at(x, keys, values):
    """Whole numbers, whose sum has the same bits in any order."""
    return x.round().index_add(0, (keys.abs() * 100).long(), values.round())


def put_at(x, keys, values):
    return x.index_put(((keys.abs() * 100).long(),), values, accumulate=True)


# The function, its arguments' shapes, their dtype, and an op that its `gpu` level must have.
FAMILIES = {
    "mma": (
        lambda x, *ws: linear(x, ws[0]) * linear(x, ws[1]),
        [(16, 4096), *[(2048, 4096)] * 2],
        BF16,
        "mlc.warp_mma",
    ),
    "mma, computed operand": (normed, [(16, 1024), (1024, 1024)], BF16, "mlc.warp_mma"),
    "fma": (linear, [(128, 1024), (256, 1024)], F32, "math.fma"),
    "wgmma": (linear, [(512, 1024), (1024, 1024)], BF16, "mlc.warpgroup_mma"),
    "wgmma, persistent": (linear, [(4096, 1024), (4096, 1024)], BF16, "nvvm.setmaxregister"),
    "wgmma, swapped": (linear, [(3100, 2048), (512, 2048)], BF16, "vector<48xf32>"),
    "wgmma, multicast": (linear, [(16300, 768), (3072, 768)], BF16, "multicast = 3"),
    "reducing epilogue": (
        lambda x, w: F.linear(x, w).unflatten(1, (-1, 128)).softmax(-1),
        [(4096, 1024), (2048, 1024)],
        BF16,
        "mlc.warpgroup_mma",
    ),
    "split f32": (linear, [(2048, 1024), (2048, 1024)], F32, "mlc.warpgroup_mma"),
    "split f32, one warpgroup": (linear, [(512, 768), (768, 768)], F32, "mlc.warpgroup_mma"),
    "fp8": (scaled, [(2048, 1024), (2048, 1024)], BF16, "f8E4M3FN"),
    "fp8 by block": (
        scaled_by_block,
        [(2048, 1024), (2048, 1024), (2048, 8), (8, 16)],
        F32,
        "f8E4M3FN",
    ),
    "realigned along K": (torch.mm, [(16384, 1001), (1001, 64)], BF16, "memref.prefetch"),
    "realigned across K": (
        lambda a, b: a.T @ b,
        [(1024, 20001), (1024, 128)],
        BF16,
        "memref.prefetch",
    ),
    "casts with blocks of their own": (
        lambda x, y: F.linear(x.bfloat16(), y.bfloat16()),
        [(4096, 1024), (768, 1024)],
        F32,
        "arith.truncf",
    ),
    "sines": (lambda x: (x**9 * 100).sin(), [(1 << 22,)], F32, "math.sin"),
    "sums of bands": (
        lambda x, w: F.linear(x, w).float().var(0),
        [(32768, 64), (256, 64)],
        BF16,
        "mlc.synchronize_warpgroup",
    ),
    "convolution": (convolved, [(8, 28, 28, 128), (128, 3, 3, 128)], BF16, "mlc.copy_async"),
    "convolution in NCHW": (
        lambda x, w: x + F.conv2d(x, w),
        [(32, 128, 28, 28), (128, 128, 1, 1)],
        BF16,
        "nvvm.bar.warp.sync",
    ),
    "transposed convolution": (
        upsampled,
        [(8, 28, 28, 128), (128, 64, 4, 4)],
        BF16,
        "mlc.copy_async",
    ),
    "filters' gradient": (
        filters_gradient,
        [(16, 30, 30, 64), (16, 28, 28, 64)],
        BF16,
        "mlc.copy_async",
    ),
    "first filters' gradient": (
        first_filters_gradient,
        [(16, 3, 112, 112), (16, 56, 56, 64)],
        BF16,
        "mlc.warpgroup_mma",
    ),
    "capped attention": (capped_attention, [(2, 8, 1024, 64)] * 3, BF16, "math.exp2"),
    "attention": (causal, [(2, 8, 1024, 64)] * 3, BF16, "mlc.warpgroup_mma_held"),
    "decoding attention": (
        F.scaled_dot_product_attention,
        [(8, 12, 16, 64), *[(8, 12, 1024, 64)] * 2],
        BF16,
        "mlc.warp_mma",
    ),
    "attention with spans": (
        padded,
        [*[(8, 8, 1024, 64)] * 3, (8, 1, 1, 1024)],
        BF16,
        "arith.maxsi",
    ),
    "wide attention": (causal, [(1, 4, 1024, 512)] * 3, BF16, "mlc.warpgroup_mma_held"),
    "f32 attention": (written_attention, [(64, 8, 48, 32)] * 3, F32, "math.fma"),
    "split attention": (causal, [(2, 8, 1024, 64)] * 3, F32, "mlc.warpgroup_mma_held"),
    "wide split attention": (causal, [(2, 8, 1024, 128)] * 3, F32, "mlc.warpgroup_mma_held"),
    "gemv": (
        decoder_mlp,
        [(1, 1024), (1024,), (4096, 1024), (4096, 1024), (1024, 4096)],
        BF16,
        "mlc.early",
    ),
    "pointwise": (lambda x, y: x.T.sin() + y, [(1023, 777), (777, 1023)], F32, "gpu.barrier"),
    "transposition in half": (
        lambda x, y: x.T + y,
        [(4096, 2048), (2048, 4096)],
        BF16,
        "vector.shuffle",
    ),
    "copied bias": (
        lambda q, k, bias: (q @ k.mT + bias.permute(2, 0, 1)).relu(),
        [*[(8, 4, 256, 64)] * 2, (256, 256, 4)],
        BF16,
        "mlc.warpgroup_mma",
    ),
    "rows": (softmax, [(512, 4096)], F32, "gpu.barrier"),
    "rows in shared memory": (softmax, [(160, 50264)], BF16, "gpu.barrier"),
    "rows in a cluster": (softmax, [(64, 262144)], BF16, "mlc.cluster_store"),
    "columns": (lambda x: x.sum(0), [(8192, 512)], F32, "gpu.barrier"),
    "stencil": (depthwise, [(16, 28, 28, 192), (192, 1, 7, 7)], BF16, "math.fma"),
    "stencil in bands": (depthwise, [(4, 28, 28, 96), (96, 1, 13, 13)], BF16, "math.fma"),
    "stencil on shuffled pixels": (
        lambda x, w: F.conv2d(F.pixel_shuffle(x, 2), w, padding=3, groups=len(w)),
        [(8, 256, 28, 28), (64, 1, 7, 7)],
        BF16,
        "math.fma",
    ),
    "depthwise gradients": (
        depthwise_gradients,
        [(32, 56, 56, 96), (32, 28, 28, 96), (96, 1, 3, 3)],
        BF16,
        "gpu.barrier",
    ),
    "atomics": (added_at, [(1024, 64), (20000,), (20000, 64)], F32, "mlc.atomic_add"),
    "segments": (put_at, [(1024, 64), (20000,), (20000, 64)], F32, "scf.for"),
    "4 bits, one token": (
        of_4_bits,
        [(1, 4096), (3, 2048, 2048), (2048, 32, 1)],
        BF16,
        "mlc.load_matrices",
    ),
    "4 bits, 48 tokens": (
        of_4_bits,
        [(48, 4096), (3, 4096, 2048), (4096, 32, 1)],
        BF16,
        "mlc.load_matrices",
    ),
    "4 bits, in words": (
        of_words,
        [(16, 4096), (4096, 512), (4096, 32, 1)],
        BF16,
        "mlc.load_matrices",
    ),
    "4 bits, looked up": (of_levels, [(8, 4096), (4096, 2048), (16,)], BF16, "mlc.load_matrices"),
    "picked experts": (
        picked_experts,
        [(8, 2048), (8, 16), (16, 1536, 1024)],
        BF16,
        "mlc.load_matrices",
    ),
    "experts": (experts, [(4096, 512), (4096, 16), (16, 768, 512)], BF16, "mlc.copy_async"),
    "packed experts": (
        packed_experts,
        [(200, 2048), (200, 16), (16, 1536, 2048)],
        BF16,
        "mlc.load_matrices",
    ),
    "paged attention": (
        paged,
        [(16, 8, 4, 64), *[(64, 16, 8, 64)] * 2, (16, 64)],
        BF16,
        "mlc.copy_async",
    ),
    "scan": (lambda x: x.cumsum(1), [(256, 8192)], F32, "gpu.shuffle"),
}


@pytest.fixture(scope="module")
def neighbours():
    return busy_kernels()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda name: f"cuda-{name}")
def test_neighbours_change_no_bit(family, neighbours):
    function, shapes, dtype, op = FAMILIES[family]
    arguments = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
    compiled = torch_mlc.compile(function, arguments, library_calls=False)
    assert op in compiled.ir("gpu") or torch.cuda.get_device_capability() != (9, 0)
    check_beside(neighbours, lambda: compiled(*arguments))


@pytest.mark.parametrize("taps", [1, 3], ids="cuda-{}".format)
def test_neighbours_change_no_bit_in_tf32(taps, neighbours):
    arguments = [torch.randn(s, device="cuda") for s in ((16, 28, 28, 128), (128, taps, taps, 128))]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        compiled = torch_mlc.compile(convolved, arguments, library_calls=False)
        assert "tf32" in compiled.ir("ptx")
        check_beside(neighbours, lambda: compiled(*arguments))


@pytest.mark.parametrize(("head", "dropout"), [(64, 0), (128, 0), (64, 0.1)], ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_attentions_gradients(head, dropout, neighbours, plans):
    def function(*operands):
        return F.scaled_dot_product_attention(*operands, dropout_p=dropout, is_causal=True)

    def gradients():
        torch.manual_seed(0)
        return torch.cat(torch.autograd.grad(compiled(*leaves), leaves, incoming))

    *leaves, incoming = torch.randn(4, 2, 8, 1024, head, dtype=BF16, device="cuda")
    leaves = [leaf.requires_grad_() for leaf in leaves]
    compiled = torch.compile(
        function, backend="mlc", options={"library_calls": False}, dynamic=False
    )
    check_beside(neighbours, gradients)
    assert len(launches(plans[-1], "chained_matmul")) == 2


@pytest.mark.parametrize("head", [64, 128], ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_split_attentions_gradients(head, neighbours, plans):
    check_gradients_beside(neighbours, causal, [(2, 8, 1024, head)] * 3, F32)
    assert len(launches(plans[-1], "split_chained_matmul")) >= 2


def capped_window(q, k, v):
    places = torch.arange(q.shape[2], device=q.device)
    scores, gap = 30 * torch.tanh(q @ k.mT / 240), places[:, None] - places
    return scores.masked_fill((gap < 0) | (gap >= 300), -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("head", [64, 128], ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_a_capped_windows_gradients(head, neighbours, plans):
    check_gradients_beside(neighbours, capped_window, [(2, 8, 1024, head)] * 3)
    assert len(launches(plans[-1], "chained_matmul")) == 2


@pytest.mark.parametrize("head", [64, 128], ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_flex_attentions_gradients(head, neighbours, plans):
    def shown(batch, head, row, key):
        return (row >= key) & (documents[row] == documents[key])

    def function(q, k, v):
        result, rows = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
        return result * rows.lse[..., None].sigmoid().to(result.dtype)

    documents = torch.arange(1024, device="cuda") // 300
    mask = create_block_mask(shown, None, None, 1024, 1024, device="cuda")
    check_gradients_beside(neighbours, function, [(2, 8, 1024, head)] * 3)
    assert len(launches(plans[-1], "chained_matmul")) == 2


def two_layers(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


def logits_loss(x, w):
    return F.cross_entropy(F.linear(x, w), torch.arange(len(x), device=x.device))


# By the kind of kernel that writes over a saved tensor, which must have 32 MiB or more.
DONORS = {
    "matmul": (two_layers, [(8192, 128), (4096, 128), (128, 4096)]),
    "pointwise": (logits_loss, [(2048, 128), (16384, 128)]),
}


@pytest.mark.parametrize("kind", DONORS, ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_what_overwrites_a_saved_tensor(
    kind, neighbours, plans, monkeypatch
):
    monkeypatch.setattr(training_memory, "_MAX_ARENA", -1)
    check_gradients_beside(neighbours, *DONORS[kind])
    plan, addresses = plans[-1], Addresses(plans[-1])
    written = (slot for step in launches(plan, kind) for slot, _ in step.outputs)
    assert any(addresses.of[slot].root in plan.donated for slot in written)


@pytest.mark.parametrize("dtype", [BF16, F32], ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_a_last_layer_in_chunks(dtype, neighbours, plans):
    @torch.compile(backend="mlc", options={"library_calls": False})
    def loss(x, w):
        with torch.autocast("cuda", BF16):
            return F.cross_entropy(F.linear(x, w), labels)

    x = torch.randn(4096, 256, dtype=dtype, device="cuda")
    w = (torch.randn(32768, 256, dtype=dtype, device="cuda") / 16).requires_grad_()
    labels = torch.randint(len(w), (len(x),), device="cuda")
    check_beside(neighbours, lambda: torch.autograd.grad(loss(x, w), w)[0])
    assert any("mlc.add_product" in getattr(step, "torch_ops", ()) for step in plans[0].steps)


RESAMPLINGS = {
    "interpolation": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 13),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "reflection": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
}


@pytest.mark.parametrize("name", RESAMPLINGS, ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_a_resamplings_gradient(name, neighbours):
    x = torch.randn(8, 32, 40, 40, device="cuda", requires_grad=True)
    result = torch.compile(RESAMPLINGS[name], backend="mlc", options={"library_calls": False})(x)
    incoming = torch.randn_like(result)
    check_beside(neighbours, lambda: torch.autograd.grad(result, x, incoming, retain_graph=True)[0])


def launches(plan, kind):
    return [s for s in plan.steps if isinstance(s, Launch) and s.kernel.name.startswith(kind)]


def check_gradients_beside(neighbours, function, shapes, dtype=BF16):
    """Each call has its own forward pass. Under `retain_graph`, a kernel would get a copy of the
    saved tensor that it writes over."""

    def gradients():
        found = torch.autograd.grad(compiled(*leaves), leaves, incoming)
        return torch.cat([gradient.flatten() for gradient in found])

    leaves = [torch.randn(shape, dtype=dtype, device="cuda").requires_grad_() for shape in shapes]
    options = {"library_calls": False}
    compiled = torch.compile(
        function, backend="mlc", options=options, fullgraph=True, dynamic=False
    )
    incoming = torch.randn_like(compiled(*leaves))
    check_beside(neighbours, gradients)


LAYERS = {
    "shared divisor": lambda x: F.normalize(x.relu()),
    "scan down columns": lambda x: x.flatten(1, 2).cumsum(1),
    "pool and pad": lambda x: F.pad(F.avg_pool2d(x, 5, 1, 2), (1, 1, 1, 1), "reflect"),
    "int8": lambda x: torch._int_mm(y := (x.view(-1, 1120) * 20).to(torch.int8), y[:512].T),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2).softmax(1),
}


@pytest.mark.parametrize("name", LAYERS, ids="cuda-{}".format)
def test_neighbours_change_no_bit_of_a_layer(name, neighbours):
    x = torch.randn(32, 72, 35, 35, dtype=BF16, device="cuda")
    layer = torch.compile(LAYERS[name], backend="mlc", options={"library_calls": False})
    check_beside(neighbours, lambda: layer(x))
