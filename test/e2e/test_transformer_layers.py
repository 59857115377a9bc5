"""Torch's own transformer layers hide their work from Dynamo, and are generated all the same."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usually_on("cpu")


def masks_for(target, kind):
    padding = target.tensor([[False] * 5, [False, False, False, True, True]])
    causal = target.tensor(torch.ones(5, 5, dtype=torch.bool).triu(1))
    return (causal if "causal" in kind else None), (padding if "padding" in kind else None)


@pytest.mark.parametrize(
    ("kind", "norm_first"), [("none", True), ("padding", False), ("causal padding", True)]
)
def test_an_encoder_layer(target, kind, norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    target.check_generated(target.module(layer), target.randn(2, 5, 16), *masks_for(target, kind))


def test_a_decoder_layer(target):
    layer = target.module(nn.TransformerDecoderLayer(16, 2, 32))
    target.check_generated(layer, target.randn(3, 2, 16), target.randn(5, 2, 16))
