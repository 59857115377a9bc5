"""A few of the fuzzer's programs. `python -m tools.fuzz` runs as many as you like."""

import pytest
import torch
from tools.fuzz.campaign import try_seed

TARGETS = ["cpu", "sim", *(["cuda"] if torch.cuda.is_available() else [])]

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.mark.parametrize("seed", range(28))
def test_program_matches_eager(seed):
    finding = try_seed(seed, TARGETS, shrinks=False)
    assert finding is None, finding.report


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "kind",
    [
        "gradients",
        "autocast",
        "trained-attention",
        "views",
        "saving",
        "state",
        "column-sums",
        "biased-scores",
        "stencil",
        "low-precision",
        "block-scales",
        "packed-weights",
        "experts",
        "routing",
        "rotated-batch",
        "trained-convolution",
        "loss",
    ],
)
def test_program_of_each_kind_matches_eager(kind, seed):
    finding = try_seed(seed, TARGETS, shrinks=False, only=kind)
    assert finding is None, finding.report


@pytest.mark.parametrize("seed", range(40, 46))
def test_program_assembles_for_a_gpu(seed):
    finding = try_seed(seed, ["ptx"], shrinks=False)
    assert finding is None, finding.report
