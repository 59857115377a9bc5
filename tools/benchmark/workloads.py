"""The programs that are timed. Full sizes fill an H100; small ones only exercise the harness."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .decoder import Decoder, DecoderSizes, quantize

Arguments = tuple[Tensor, ...]

_SMALL_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclass(frozen=True)
class Workload:
    program: Callable[..., Tensor]
    make_arguments: Callable[[], Arguments]
    memory_bound: bool = True
    """Whether reading each input and writing the result, once each, is the least time possible."""
    weight_bytes: int = 0
    trains: bool = False
    """Whether the program gives a loss, and a step also finds its parameters' gradients."""

    def step(self, run: Callable[..., Tensor]) -> Callable[..., Any]:
        """What is timed, given the program or a compiled form of it."""
        if not self.trains:
            return run
        assert isinstance(self.program, nn.Module)
        parameters = list(self.program.parameters())
        return lambda *arguments: torch.autograd.grad(run(*arguments), parameters)


def _normal(
    *shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16
) -> Callable[[], Arguments]:
    return lambda: tuple(torch.randn(shape, dtype=dtype) for shape in shapes)


def _matrix(small: bool) -> tuple[int, int]:
    return (48, 256) if small else (16384, 4096)


def sin_cos_chain(small: bool) -> Workload:
    shape = (5000 if small else 20 << 20,)
    arguments = _normal(shape, shape, dtype=torch.float32)
    return Workload(lambda x, y: ((x.sin() * y.cos() + x) * y).relu(), arguments)


def relu_scale_shift(small: bool) -> Workload:
    shape = (64, 64) if small else (4096, 4096)
    return Workload(lambda x: x.relu() * 0.5 + 1.0, _normal(shape, dtype=torch.float32))


def bias_gelu_residual(small: bool) -> Workload:
    shape = _matrix(small)
    arguments = _normal(shape, shape[1:], shape)
    return Workload(lambda x, bias, residual: functional.gelu(x + bias) + residual, arguments)


def swiglu(small: bool) -> Workload:
    rows, width = _matrix(small)
    arguments = _normal((rows, 2 * width))
    return Workload(lambda x: functional.silu(x[:, :width]) * x[:, width:], arguments)


def transpose_add(small: bool) -> Workload:
    shape = _matrix(small)
    return Workload(lambda x, y: x + y.T, _normal(shape, shape[::-1]))


def softmax(small: bool) -> Workload:
    return Workload(lambda x: torch.softmax(x, -1), _normal(_matrix(small)))


def softmax_wide(small: bool) -> Workload:
    return Workload(lambda x: torch.softmax(x, -1), _normal((4, 8192) if small else (2048, 131072)))


def residual_layer_norm(small: bool) -> Workload:
    def program(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x + residual, weight.shape, weight, bias)

    shape = _matrix(small)
    return Workload(program, _normal(shape, shape, shape[1:], shape[1:]))


def cross_entropy(small: bool) -> Workload:
    def program(logits: Tensor, labels: Tensor) -> Tensor:
        # Not `.float()`, which would narrow the float64 reference.
        wide = torch.promote_types(logits.dtype, torch.float32)
        return functional.cross_entropy(logits.to(wide), labels)

    rows, classes = (16, 1001) if small else (8192, 50257)
    logits = _normal((rows, classes))
    return Workload(program, lambda: (*logits(), torch.randint(classes, (rows,))))


def column_sum(small: bool) -> Workload:
    return Workload(lambda x, y: torch.sum(x * y, 0), _normal(_matrix(small), _matrix(small)))


def _for_inference(model: nn.Module) -> nn.Module:
    # New biases and norms are all zeros or ones, so a kernel that ignored them would pass.
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor += torch.empty_like(tensor).uniform_(-0.15, 0.15)
    return model.to(torch.bfloat16).eval()


def linear_768(small: bool) -> Workload:
    arguments = _normal((32, 768), dtype=torch.float32)
    return Workload(nn.Linear(768, 768), arguments, memory_bound=False)


def small_mlp_stack(small: bool) -> Workload:
    blocks = (
        nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU())
        for _ in range(2 if small else 16)
    )
    return Workload(_for_inference(nn.Sequential(*blocks)), _normal((16, 256)), memory_bound=False)


def matmul_4096(small: bool) -> Workload:
    shape = (64, 64) if small else (4096, 4096)
    return Workload(lambda x, w: functional.linear(x, w), _normal(shape, shape), memory_bound=False)


def norm_linear_gelu(small: bool) -> Workload:
    rows, width = (48, 64) if small else (8192, 1024)
    model = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU())
    return Workload(_for_inference(model), _normal((rows, width)), memory_bound=False)


def gated_linear(small: bool) -> Workload:
    def program(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    rows, width, hidden = (48, 64, 176) if small else (8192, 2048, 5632)
    arguments = _normal((rows, width), (hidden, width), (hidden, width))
    return Workload(program, arguments, memory_bound=False)


def conv_bias_relu(small: bool) -> Workload:
    batch, channels, side = (2, 16, 8) if small else (64, 128, 56)
    layer = nn.Conv2d(channels, channels, 3, padding=1)
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    images = _normal((batch, side, side, channels))
    model = _for_inference(nn.Sequential(layer, nn.ReLU()))
    return Workload(model, lambda: (images()[0].permute(0, 3, 1, 2),), memory_bound=False)


def _attention(program: Callable[..., Tensor], small: bool) -> Workload:
    shape = (1, 2, 48, 16) if small else (2, 16, 4096, 128)
    return Workload(program, _normal(shape, shape, shape), memory_bound=False)


def attention_sdpa_causal(small: bool) -> Workload:
    return _attention(
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True), small
    )


def attention_written_out(small: bool) -> Workload:
    return _attention(lambda q, k, v: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v, small)


def attention_softcap_window(small: bool) -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        places = torch.arange(q.shape[2], device=q.device)
        gaps = places[:, None] - places
        capped = 30 * (q @ k.mT / q.shape[-1] ** 0.5 / 30).tanh()
        hidden = (gaps < 0) | (gaps >= len(places) // 4)
        return capped.masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return _attention(program, small)


class _Transformers(nn.Module):
    """A model of the transformers package, with random weights, that returns one tensor."""

    def __init__(self, architecture: str, **settings: Any) -> None:
        import transformers  # Only these workloads need it.

        super().__init__()
        model_class = getattr(transformers, architecture)
        self.model = model_class(model_class.config_class(**settings))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def _language_model(
    architecture: str, small: bool, shape: tuple[int, int] = (1, 128), **settings: Any
) -> Workload:
    if small:
        settings, shape = settings | _SMALL_TRANSFORMER, (min(shape[0], 2), 8)
    model = _for_inference(_Transformers(architecture, **settings))
    return Workload(model, lambda: (torch.randint(30000, shape),), memory_bound=False)


def gpt2_b1(small: bool) -> Workload:
    return _language_model("GPT2LMHeadModel", small, use_cache=False)


class _NextTokenLoss(_Transformers):
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, labels=x)[0]


def gpt2_train(small: bool) -> Workload:
    settings = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    settings |= _SMALL_TRANSFORMER | {"vocab_size": 1001} if small else {}
    model = _for_inference(_NextTokenLoss("GPT2LMHeadModel", use_cache=False, **settings)).train()
    words, shape = (1001, (2, 8)) if small else (30000, (8, 1024))
    return Workload(model, lambda: (torch.randint(words, shape),), memory_bound=False, trains=True)


def bert_b1(small: bool) -> Workload:
    return _language_model("BertModel", small)


def bert_b32(small: bool) -> Workload:
    return _language_model("BertModel", small, (32, 512))


def vit_b16(small: bool) -> Workload:
    sizes = _SMALL_TRANSFORMER | {"image_size": 32} if small else {}
    shape = (2, 3, 32, 32) if small else (16, 3, 224, 224)
    model = _for_inference(_Transformers("ViTModel", **sizes))
    return Workload(model, _normal(shape), memory_bound=False)


def resnet50_b64(small: bool) -> Workload:
    return resnet50_b1(small, batch=2 if small else 64)


def resnet50_b1(small: bool, batch: int = 1) -> Workload:
    sizes = {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8} if small else {}
    model = _for_inference(_Transformers("ResNetForImageClassification", num_labels=1000, **sizes))
    side = 32 if small else 224
    return Workload(model, _normal((batch, 3, side, side)), memory_bound=False)


_LLAMA_1B = DecoderSizes(16, 2048, 32, 8, hidden=8192, vocabulary=128256, context=1024)
_LLAMA_7B = DecoderSizes(32, 4096, 32, 32, hidden=11008, vocabulary=32000, context=1024)
_SMALL_LLAMA = DecoderSizes(1, 64, 4, 2, hidden=128, vocabulary=256, context=32)


def _decode(sizes: DecoderSizes, *, in_bytes: bool = False) -> Workload:
    def make_arguments() -> Arguments:
        position = torch.randint(sizes.context - 16, sizes.context, (1,))
        return torch.randint(sizes.vocabulary, (1, 1)), position

    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)  # In f32, 7B parameters would take 27 GB.
    try:
        model = _for_inference(Decoder(sizes))
    finally:
        torch.set_default_dtype(usual)
    if in_bytes:
        quantize(model)
    # A step reads one row of the embedding, and all of everything else.
    read = [tensor for name, tensor in model.state_dict().items() if name != "embedding.weight"]
    return Workload(model, make_arguments, weight_bytes=sum(tensor.nbytes for tensor in read))


def llama_1b_decode(small: bool) -> Workload:
    return _decode(_SMALL_LLAMA if small else _LLAMA_1B)


def llama_7b_decode(small: bool) -> Workload:
    return _decode(_SMALL_LLAMA if small else _LLAMA_7B)


def llama_7b_int8_decode(small: bool) -> Workload:
    return _decode(_SMALL_LLAMA if small else _LLAMA_7B, in_bytes=True)


GROUPS: dict[str, list[Callable[[bool], Workload]]] = {
    "pointwise": [sin_cos_chain, relu_scale_shift, bias_gelu_residual, swiglu, transpose_add],
    "reduction": [softmax, softmax_wide, residual_layer_norm, cross_entropy, column_sum],
    "matmul": [matmul_4096, norm_linear_gelu, gated_linear, conv_bias_relu],
    "attention": [attention_sdpa_causal, attention_written_out, attention_softcap_window],
    "launch": [linear_768, small_mlp_stack],
    "model": [gpt2_b1, bert_b1, bert_b32, vit_b16, resnet50_b1, resnet50_b64],
    "decode": [llama_1b_decode, llama_7b_decode, llama_7b_int8_decode],
    "training": [gpt2_train],
}
WORKLOADS = {build.__name__: build for group in GROUPS.values() for build in group}
