"""Whole training steps: loss curves, what is saved and for how long, and autograd's features."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

from torch_mlc.frontend.training import memory, statistics
from torch_mlc.plan import Launch, LibraryCall

pytestmark = pytest.mark.usually_on("cpu")


class Block(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.RMSNorm(width, 1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def perceptron():
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))


class Transformer(nn.Module):
    def __init__(self, words=23, width=32):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(width, words)

    def forward(self, tokens, labels):
        logits = self.head(self.blocks(self.embedding(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    @staticmethod
    def batch(target):
        tokens = target.randint(0, 23, 8, 12)
        return tokens, (5 * tokens + 3) % 23

    optimizer = partial(torch.optim.AdamW, lr=1e-3)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()),
            *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 4)),
        )

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)

    @staticmethod
    def batch(target):
        labels, images = target.randint(0, 4, 16), target.randn(16, 2, 8, 8)
        quarters = F.one_hot(labels, 4).view(16, 1, 2, 2).float()
        return images + F.interpolate(quarters, scale_factor=4), labels

    optimizer = partial(torch.optim.SGD, lr=3e-3, momentum=0.9)


def train(model, run, batches):
    optimizer, losses = type(model).optimizer(model.parameters()), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(run(*batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def called(plan):
    return {step.function.split(".")[1] for step in plan.steps if isinstance(step, LibraryCall)}


def calls_only_products(plan):
    kinds = "mm", "convolution", "attention"
    return all(any(kind in name for kind in kinds) for name in called(plan))


def saved_by(function, *arguments):
    """The result, and the tensors saved for its gradient that are not arguments."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = function(*arguments)
    given = {t.untyped_storage().data_ptr() for t in arguments}
    own = {t.untyped_storage().data_ptr(): t for t in saved if not isinstance(t, nn.Parameter)}
    return result, [t for address, t in own.items() if address not in given]


def gradients(function, *arguments, parameters=()):
    leaves = [x for x in (*arguments, *parameters) if x.requires_grad]
    return torch.autograd.grad(function(*arguments).square().sum(), leaves)


def check_gradients(compiled, function, *arguments):
    __tracebackhide__ = True
    assert not compare_runs(partial(gradients, compiled), partial(gradients, function), arguments)


@pytest.mark.parametrize("kind", [Transformer, ConvNet])
def test_200_steps_follow_eager(target, plans, kind):
    model = target.module(kind()).train()
    reference, batches = copy.deepcopy(model), [kind.batch(target) for _ in range(200)]
    expected = train(reference, reference, batches)
    losses = train(model, target.compile(model), batches)
    assert expected[-10:].mean() < expected[:10].mean() / 5
    torch.testing.assert_close(losses, expected, rtol=5e-3, atol=0)
    assert len(plans) == 2
    assert all(map(calls_only_products, plans))


def test_changing_sizes_compile_once(target, plans):
    def function(tokens, table, weight):
        rows = F.layer_norm(F.embedding(tokens, table), (8,), weight).relu()
        return F.cross_entropy(F.max_pool2d(rows, (1, 2)).flatten(0, 1), tokens.flatten() % 4)

    table, weight = target.randn(23, 8).requires_grad_(), target.randn(8).requires_grad_()
    compiled = target.compile(function, generated=True, dynamic=True)
    for shape in ((7, 11), (3, 9), (5, 6)):
        check_gradients(compiled, function, target.randint(0, 23, *shape), table, weight)
    assert len(plans) == 2


def test_a_chain_of_pointwise_ops_saves_nothing(target):
    def function(x, y):
        return (x.sin() * y).tanh().exp() * F.gelu(x + y)

    x, y = (target.randn(40, 24).requires_grad_() for _ in range(2))
    compiled = target.compile(function, generated=True)
    assert saved_by(compiled, x, y)[1] == []
    check_gradients(compiled, function, x, y)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_saves_only_numbers_for_each_row(target, plans, smoothing):
    def function(x, labels):
        return F.cross_entropy(x.float(), labels, label_smoothing=smoothing)

    x, labels = target.randn(16, 300, dtype=torch.bfloat16), target.randint(0, 300, 16)
    labels[3] = -100
    compiled = target.compile(function, generated=True)
    assert max(t.numel() for t in saved_by(compiled, x.requires_grad_(), labels)[1]) == 16
    check_gradients(compiled, function, x, labels)
    assert smoothing or len(plans[1].steps) == 1


@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)],
    ids=lambda norm: type(norm).__name__,
)
def test_a_norm_before_an_activation_is_computed_again(target, norm):
    norm = target.module(copy.deepcopy(norm)).train()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model, x = nn.Sequential(norm, nn.SiLU()), target.randn(3, 4, 5, 6).requires_grad_()
    compiled = target.compile(model, generated=True)
    assert all(t.numel() < x.numel() for t in saved_by(compiled, x)[1])
    ours, eager = (gradients(run, x, parameters=norm.parameters()) for run in (compiled, model))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_layer_norm_before_a_product_is_computed_again(target, monkeypatch, dtype):
    monkeypatch.setattr(statistics, "_MIN_IN_FACTOR", 24 * 32)

    def function(x, scale, shift, w):
        return F.layer_norm(x, (32,), scale, shift).to(w.dtype) @ w

    for rows, sizes in (24, [24, 24]), (16, [16, 16, 16 * 32]):
        arguments = target.randn(2, rows // 2, 32), target.randn(32), target.randn(32)
        arguments = [t.requires_grad_() for t in (*arguments, target.randn(32, 16, dtype=dtype))]
        compiled = target.compile(function)
        assert sorted(t.numel() for t in saved_by(compiled, *arguments)[1]) == sizes
        check_gradients(compiled, function, *arguments)


def test_a_relu_saves_bools_and_a_pool_short_indices(target):
    def function(x, w):
        return F.max_pool2d((x @ w).relu(), 2)

    x, w = target.randn(2, 8, 8).requires_grad_(), target.randn(8, 8)
    _, saved = saved_by(target.compile(function), x, w)
    assert {(t.dtype, t.numel()) for t in saved} == {(torch.bool, 128), (torch.int16, 32)}


def test_the_sums_of_a_residual_stream_are_saved_though_their_terms_are_narrower(target, plans):
    def function(x, w):
        for _ in range(4):
            x = x + F.layer_norm(x, (16,)).bfloat16() @ w
        return x

    x, w = target.randn(8, 16).requires_grad_(), target.randn(16, 16, dtype=torch.bfloat16)
    _, saved = saved_by(target.compile(function), x, w)
    assert [t.dtype for t in saved if t.shape == x.shape] == [torch.float32] * 3


@pytest.mark.parametrize("is_differentiated", [False, True])
def test_nothing_is_computed_again_from_a_mutated_argument(target, is_differentiated):
    def function(x, state):
        result = (x * (state + 1)).sin()
        state.mul_(3)
        return result

    def on_a_copy(run):
        return lambda x, state: run(x, state * 1)

    x, state = target.randn(9).requires_grad_(), target.randn(9).requires_grad_(is_differentiated)
    check_gradients(on_a_copy(target.compile(function)), on_a_copy(function), x, state)


@pytest.mark.usually_on("cpu")
@pytest.mark.parametrize("view", [torch.t, lambda y: y[1:], torch.flatten])
def test_a_write_to_a_view_of_what_is_saved_is_an_error(target, view):
    def saves_it(x):
        return view((x @ x).softmax(-1))

    def does_not(x):
        return view(x.sin() @ x)

    x = target.randn(4, 4).requires_grad_()
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        for _ in range(3):  # The last is a replay.
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                target.compile(saves_it)(x).mul_(2).sum().backward()
        results = (function(x).mul_(2).sum() for function in (target.compile(does_not), does_not))
        torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))


def test_saved_activations_are_freed_during_the_backward_pass(target):
    alive = []

    @torch.library.custom_op("mlc_test::count_alive", mutates_args=())
    def count_alive(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(not storage.expired() for storage in storages))
        return x.clone()

    count_alive.register_fake(torch.empty_like)

    class Watched(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: count_alive(grad))

    def function(x, *weights):
        for w in weights:
            x = (Watched.apply(x) @ w).sin()
        return x.sum()

    x, *weights = (target.randn(16, 16).requires_grad_() for _ in range(5))
    compiled = target.compile(function)
    for _ in range(4):  # The later ones are replayed on a GPU.
        loss, storages = compiled(x, *weights), []
        storages += (StorageWeakRef(t.untyped_storage()) for t in loss.grad_fn.saved_tensors)
        alive.clear()
        loss.backward()
        assert [count - alive[-1] for count in alive] == [6, 4, 2, 0]


def test_a_large_arena_is_given_up(target, plans, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_ARENA", -1)
    block, x = target.module(perceptron()), target.randn(2, 5, 32).requires_grad_()
    compiled = target.compile(block)
    for _ in range(4):
        torch.testing.assert_close(gradients(compiled, x), gradients(block, x))
    assert [(plan.arena_bytes, plan.may_replay) for plan in plans] == [(0, False)] * 2


def test_steps_may_overlap_and_repeat_their_backward_pass(target, monkeypatch):
    """On a GPU, the later rounds replay CUDA graphs, which must leave saved activations alone."""
    replayed, expected = set(), set()
    if target.name == "cuda":
        from torch_mlc.runtime.cuda.capture import has_pools
        from torch_mlc.runtime.cuda.recording import Recording

        def replay(recording, *arguments, original=Recording.replay):
            replayed.add("backward" if recording.released else "forward")
            return original(recording, *arguments)

        monkeypatch.setattr(Recording, "replay", replay)
        expected = {"forward", "backward"} if has_pools() else set()
    block = target.module(Block())
    compiled, reference = target.compile(block), copy.deepcopy(block)
    for turn in range(5):
        inputs = [target.randn(2, 5, 32) for _ in range(3)]
        for run in (compiled, reference):
            first, second, third = (run(x).square().mean() for x in inputs)
            second.backward()
            for _ in range(turn % 3):
                first.backward(retain_graph=True)
            (third + first).backward()
        for ours, eager in zip(block.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, eager.grad, rtol=1e-4, atol=1e-5)
    assert replayed == expected
    with pytest.raises(RuntimeError, match="a second time"):
        loss = compiled(inputs[0]).sum()
        loss.backward()
        loss.backward()


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
def test_autocast(target, inside):
    block, x = target.module(perceptron() if inside else Block()), target.randn(4, 8, 32)
    autocast = torch.autocast(target.device.type, torch.bfloat16)
    compiled = target.compile(autocast(lambda x: block(x))) if inside else None
    compiled = compiled or autocast(target.compile(block))

    def flat(run, owner, x):
        return torch.cat([g.flatten() for g in gradients(run, x, parameters=owner.parameters())])

    wide = copy.deepcopy(block).double()
    exact = flat(wide, wide, x.double())
    ours, eager = flat(compiled, block, x), flat(autocast(lambda x: block(x)), block, x)
    assert ours.dtype == torch.float32
    assert (eager - exact).norm() / 10 < (ours - exact).norm() < 2 * (eager - exact).norm()


def save_products(context, op, *arguments, **keywords):
    is_matmul = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if is_matmul else policy.PREFER_RECOMPUTE


SELECTIVE = partial(checkpoint.create_selective_checkpoint_contexts, save_products)


@pytest.mark.parametrize(
    "make, settings, widths",
    [
        (perceptron, {"use_reentrant": True}, [32]),
        (Block, {"use_reentrant": False}, [32]),
        (perceptron, {"use_reentrant": False, "context_fn": SELECTIVE}, [32, 48, 48]),
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(target, make, settings, widths):
    block, x = target.module(make()), target.randn(2, 5, 32).requires_grad_()

    def function(x):
        once = checkpoint.checkpoint(block, x, **settings)
        return checkpoint.checkpoint(block, once, **settings)

    result, saved = saved_by(target.compile(function), x)
    assert sorted(t.shape[-1] for t in saved if t.is_floating_point()) == widths
    leaves = [x, *block.parameters()]
    ours, eager = (
        torch.autograd.grad(y.square().mean(), leaves) for y in (result, block(block(x)))
    )
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_a_compiled_model(target, reentrant):
    block, x = target.module(perceptron()), target.randn(2, 5, 32).requires_grad_()
    checkpoint.checkpoint(
        target.compile(block), x, use_reentrant=reentrant
    ).square().sum().backward()
    torch.testing.assert_close(x.grad, gradients(block, x)[0])


def causal(size, device):
    return torch.arange(size, device=device)[:, None] >= torch.arange(size, device=device)


def written_through_data(size, device):
    mask = causal(size, device)
    mask.data[:, :4] = True
    return mask


def written_to(size, device):
    mask = causal(size, device)
    mask[0].fill_(True)
    return mask


@pytest.mark.parametrize(
    "make_mask, is_dropped",
    [
        (causal, True),
        (
            lambda n, device: torch.where(causal(n, device), 0.0, -torch.inf).expand(2, 1, n, n),
            True,
        ),
        (lambda n, device: torch.ones(1, n, dtype=torch.bool, device=device), True),
        (lambda n, device: causal(n, device).T.contiguous(), False),
        (lambda n, device: causal(n, device).float(), False),
        (written_to, False),
        (written_through_data, False),
        (lambda n, device: torch.ones(n, n, dtype=torch.bool, device=device).tril_(), True),
    ],
    ids=["causal", "additive", "full", "transposed", "bias", "written_to", "data", "in_place"],
)
def test_attention_is_fused_and_loses_a_needless_mask(target, plans, make_mask, is_dropped):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, make_mask(16, q.device))

    q, k, v = (target.randn(2, 3, 16, 8).requires_grad_() for _ in range(3))
    compiled = target.compile(function)
    result, saved = saved_by(compiled, q, k, v)
    assert result.stride() == function(q, k, v).stride()
    assert any(t.shape[-2:] == (16, 16) for t in saved) != is_dropped
    check_gradients(compiled, function, q, k, v)
    assert all(name.startswith("_scaled_dot_product") for name in called(plans[1]))


def test_a_causal_mask_is_dropped_in_half_precision_too(target):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, causal(128, q.device).expand(2, 1, 128, 128))

    q, k, v = (target.randn(2, 3, 128, 64, dtype=torch.bfloat16).requires_grad_() for _ in range(3))
    result, saved = saved_by(target.compile(function), q, k, v)
    assert not any(t.shape[-2:] == (128, 128) for t in saved)
    torch.testing.assert_close(result, function(q, k, v), rtol=0.02, atol=0.02)


@pytest.mark.usually_on("sim")
def test_images_are_saved_channels_last_on_a_gpu(target):
    model, batch = target.module(ConvNet()).train(), ConvNet.batch(target)
    compiled, reference = target.compile(model), copy.deepcopy(model)
    images = [t for t in saved_by(compiled, *batch)[1] if t.ndim == 4 and t.shape[-1] > 1]
    assert images and all(t.is_contiguous() == (target.name == "cpu") for t in images)
    ours = gradients(compiled, *batch, parameters=model.parameters())
    eager = gradients(reference, *batch, parameters=reference.parameters())
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5, check_stride=True)


@pytest.mark.usually_on("sim")
def test_the_gradient_of_cross_entropy_over_long_odd_rows(target, plans):
    x, labels = target.randn(256, 1027, dtype=torch.bfloat16), target.randint(0, 1027, 256)
    compiled = target.compile(F.cross_entropy, generated=True)
    check_gradients(compiled, F.cross_entropy, x.requires_grad_(), labels)
    (step,) = plans[1].steps
    assert isinstance(step, Launch)


def test_an_unused_step_function_gives_no_gradient(target):
    def function(weight, x):
        return weight * 2, (x @ weight).floor()

    weight, x = target.randn(3, 3).requires_grad_(), target.randn(4, 3) * torch.nan
    (gradient,) = torch.autograd.grad(target.compile(function)(weight, x)[0].sum(), weight)
    assert torch.equal(gradient, torch.full_like(weight, 2))


def test_the_gradient_of_a_convolutions_bias(target):
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ConvTranspose2d(8, 4, 2))
    layers, x = target.module(layers, torch.float32), target.randn(2, 3, 9, 9)
    layers[0].weight.requires_grad_(False)
    biases = [layer.bias for layer in layers]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        runs = (run(x).square().mean() for run in (target.compile(layers), layers))
        found, expected = (torch.autograd.grad(loss, biases) for loss in runs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("returns_capped", [False, True])
def test_logits_that_are_computed_again_fit_the_saved_statistics(target, returns_capped):
    """Only the forward pass stores, and so would round, the value that it returns."""

    def function(x, scale):
        inner = x.tanh() * 30
        logits = (inner * scale).masked_fill(x < -0.9, -100)
        return logits.log_softmax(-1), inner if returns_capped else x.sum()

    def gradient(run, x, scale):
        leaf = x.detach().requires_grad_()
        with torch.enable_grad():
            logs, _ = run(leaf, scale)
        return torch.autograd.grad(logs, leaf, torch.ones_like(logs))[0].float()

    x = target.randn(8, 16, dtype=torch.bfloat16) / 2
    arguments = x, torch.full_like(x, 3)
    expected = gradient(function, *arguments)
    error = gradient(target.compile(function), *arguments) - expected
    assert error.norm() < 0.01 * expected.norm()
