"""Runs each block of docs/recipes.md twice: as it is, and with compiling turned off."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_mlc

PAGE = (Path(__file__).resolve().parents[2] / "docs/recipes.md").read_text()
BLOCKS = {
    f"{section.partition(chr(10))[0]} {number}": code
    for section in PAGE.split("\n## ")[1:]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", section, re.DOTALL), 1)
}


def language_model(target):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=96)
    ids = torch.randint(3, 96, (6, 8))
    return {
        "model": target.module(transformers.LlamaForCausalLM(config)),
        "ids": ids[:1].to(target.device),
        "dataset": [{"input_ids": row, "labels": row} for row in ids],
    }


def blocks(target):
    given = language_model(target)
    (first,) = layers = given["model"].model.layers
    layers.extend(target.module(type(first)(given["model"].config, n)) for n in (1, 2))
    given["model"].config.num_hidden_layers = 3
    return given


def lightning_module(target):
    class Regression(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

        def training_step(self, batch):
            self.log("loss", loss := (self.network(batch) - batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    return {"module": Regression(), "loader": torch.utils.data.DataLoader(torch.randn(12, 8), 4)}


def images(target):
    pytest.importorskip("timm")
    return {"images": target.randn(2, 3, 32, 32)}


def diffusion(target):
    diffusers = pytest.importorskip("diffusers")
    kinds = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [16], "layers_per_block": 1, "norm_num_groups": 4}
    unet = target.module(diffusers.UNet2DModel(8, **kinds, **sizes))
    return {"pipeline": diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())}


# What each block is given, the packages that it also needs, and the graphs that it compiles.
RECIPES = {
    "transformers: generating 1": (language_model, [], 1),
    "transformers: generating 2": (language_model, [], 1),
    "transformers: Trainer 1": (language_model, ["accelerate"], 2),
    "PEFT 1": (language_model, ["peft"], 2),
    "Lightning 1": (lightning_module, [], 2),
    "timm 1": (images, [], 1),
    "diffusers 1": (diffusion, [], 1),
    "torchao 1": (language_model, ["torchao"], 1),
    "One block at a time 1": (blocks, [], 1),
    "Copies 1": (language_model, [], 2),
}


@pytest.mark.usually_on("cpu")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_recipe_gives_eagers_result(target, name, plans, tmp_path, monkeypatch):
    def run(context):
        torch.manual_seed(0)
        scope = {"folder": str(tmp_path), **make(target)}
        with context:
            exec(compile(BLOCKS[name], "recipes.md", "exec"), scope)
        return scope["result"]

    @contextlib.contextmanager
    def in_eager():
        with monkeypatch.context() as patch:
            patch.setattr(torch, "compile", lambda model, **_: model)
            patch.setattr(torch_mlc, "compile", lambda model, *_: model)
            yield

    make, packages, graphs = RECIPES[name]
    for package in packages:
        pytest.importorskip(package)
    if make is language_model:
        monkeypatch.setattr(
            pytest.importorskip("transformers").CompileConfig, "_compile_all_devices", True
        )
    expected = run(in_eager())
    assert not plans
    torch.testing.assert_close(run(contextlib.nullcontext()), expected, rtol=1e-4, atol=1e-4)
    assert len(plans) == graphs
