"""A small Llama and a small ResNet train under autocast with no library call."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from test_training import train
from torch import nn

from torch_mlc.plan import LibraryCall

pytestmark = pytest.mark.usually_on("cpu")

WIDTH, HEAD, WORDS, LENGTH = 32, 16, 23, 16


def rotated(x):
    place, pair = (torch.arange(n, device=x.device) for n in (LENGTH, HEAD // 2))
    angle = (place[:, None] * 100 ** (-2 * pair / HEAD)).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()


class Llama(nn.Module):
    optimizer = partial(torch.optim.AdamW, lr=1e-3)

    def __init__(self):
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), linear(WIDTH, WORDS)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in range(3))
        self.qkv, self.out = linear(WIDTH, WIDTH + 2 * HEAD), linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = linear(WIDTH, 64), linear(WIDTH, 64), linear(64, WIDTH)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([WIDTH // HEAD, 1, 1], 1)
        mixed = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        x = x + self.down(F.silu(self.gate(h)) * self.up(h))
        return F.cross_entropy(self.head(self.norms[2](x)).flatten(0, 1), labels.flatten())

    @staticmethod
    def batch(target):
        tokens = target.randint(0, WORDS, 4, LENGTH)
        return tokens, (5 * tokens + 3) % WORDS


def normed_convolution(inputs, outputs, window, stride=1):
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    optimizer = partial(torch.optim.SGD, lr=3e-3, momentum=0.9)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normed_convolution(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            normed_convolution(8, 16, 3, 2), nn.ReLU(), normed_convolution(16, 16, 3)
        )
        self.shortcut, self.head = normed_convolution(8, 16, 1, 2), nn.Linear(16, 3)

    def forward(self, images, labels):
        x = self.stem(images)
        x = (self.block(x) + self.shortcut(x)).relu()
        return F.cross_entropy(self.head(x.mean((2, 3))), labels)

    @staticmethod
    def batch(target):
        labels = target.randint(0, 3, 16)
        return target.randn(16, 3, 8, 8) + F.one_hot(labels, 3)[..., None, None], labels


@pytest.mark.parametrize("kind", [Llama, ResNet])
def test_200_steps_follow_eager(target, plans, kind):
    model = target.module(kind()).train()
    reference, batches = copy.deepcopy(model), [kind.batch(target) for _ in range(200)]
    in_half = torch.autocast(target.device.type, torch.bfloat16)
    expected = train(reference, in_half(reference), batches)
    losses = train(model, in_half(target.compile(model, generated=True)), batches)
    assert expected[-10:].mean() < expected[:10].mean() / 5
    torch.testing.assert_close(losses, expected, rtol=0.05, atol=0.01)
    assert len(plans) == 2
    assert not any(isinstance(step, LibraryCall) for plan in plans for step in plan.steps)
