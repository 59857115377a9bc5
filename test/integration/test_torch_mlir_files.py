"""`mlc-run` on what torch-mlir's own exporter writes, against eager."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_mlir import fx

from torch_mlc.errors import CompileError


class Attention(nn.Module):
    def forward(self, x):
        scores = torch.softmax(x @ x.transpose(-1, -2) / 2, -1)
        return (scores @ x)[:, :, 1:].pow(3)


def classifier():
    layers = [nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


def language_model():
    layers = [nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 10), nn.GELU()]
    return nn.Sequential(*layers, nn.LogSoftmax(-1))


def tokens(*shape):
    return torch.randint(10, shape)


def exported(model, example, dynamic_axes=(), output_type="linalg-on-tensors"):
    dynamic = [dict.fromkeys(dynamic_axes, Dim.AUTO)]
    return str(
        fx.export_and_import(model, example, output_type=output_type, dynamic_shapes=dynamic)
    )


@pytest.mark.parametrize(
    ("build", "make_input", "traced_shape", "shape"),
    [
        (classifier, torch.randn, (2, 3, 8, 8), (2, 3, 8, 8)),
        (language_model, tokens, (2, 5), (3, 5)),
        (Attention, torch.randn, (2, 3, 5, 8), (4, 3, 6, 8)),
    ],
)
def test_models(mlc_run, build, make_input, traced_shape, shape):
    torch.manual_seed(0)
    model, x = build().eval(), make_input(*shape)
    dynamic_axes = [axis for axis, size in enumerate(shape) if size != traced_shape[axis]]
    (result,) = mlc_run(exported(model, make_input(*traced_shape), dynamic_axes), x.numpy())
    np.testing.assert_allclose(result, model(x).detach(), rtol=1e-4, atol=1e-5)


def test_torch_types_in_the_signature_are_refused_with_the_remedy(mlc_opt, mlc_run):
    text, x = exported(nn.ReLU(), torch.ones(2), output_type="torch"), np.float32([-1, 2])
    remedy = "--torch-backend-to-linalg-on-tensors-backend-pipeline"
    with pytest.raises(CompileError, match=f"mlir:2:3: .*{remedy}"):
        mlc_run(text, x)
    assert mlc_run(mlc_opt(text, remedy), x)[0].tolist() == [0, 2]
