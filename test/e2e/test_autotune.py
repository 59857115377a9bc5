"""Autotuning times real candidates, and changes neither results nor the caller's state."""

import logging

import pytest
import torch
import torch.nn.functional as F

import torch_mlc


def step(table, tokens, total):
    rows = F.layer_norm(table[tokens - 1000], (96,)).softmax(-1)
    total.add_(rows.sum(0))
    return rows


def test_max_autotune(target, tmp_path, monkeypatch, caplog):
    if target.name == "sim":
        pytest.skip("the simulator cannot be timed")
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "torch_mlc.autotune")
    # Only these very tokens are in range, so the trials' own are not.
    arguments = target.randn(50, 96), target.randint(1000, 1050, 40), target.randn(96)
    compiled, state = torch.compile(step, backend="mlc", mode="max-autotune"), torch.get_rng_state()
    target.check(step, *arguments, compiled=compiled)
    assert torch.equal(state, torch.get_rng_state())
    notes = [record.message for record in caplog.records if record.name == "torch_mlc.autotune"]
    assert len(notes) >= 4 and all(" us with " in note for note in notes)


@pytest.mark.parametrize("name", ["sim", "sm_90"])
def test_a_target_that_cannot_be_timed_keeps_its_defaults(name):
    with pytest.warns(UserWarning, match=f"kernels for {name} cannot be timed"):
        report = torch_mlc.explain(torch.sin, (torch.randn(64),), target=name, autotune=True)
    assert len(report.kernels) == 1


@pytest.mark.parametrize("option", ["autotune", "verify"])
def test_a_switch_takes_only_a_bool(option):
    with pytest.raises(torch_mlc.CompileError, match=f"{option} must be True or False, not 'yes'"):
        torch_mlc.compile(torch.sin, (torch.randn(4),), **{option: "yes"})
