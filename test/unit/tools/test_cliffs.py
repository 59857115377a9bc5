import pytest
import torch
from tools.cliffs import kernels
from tools.cliffs.programs import Op, Program, Residual, draw
from torch import nn

from torch_mlc.passes.scheduling import choose_schedule, search

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(1, 12))
def test_no_large_kernel_is_uncoalesced_or_leaves_the_card_idle(seed):
    assert [each for each in kernels.findings_of(draw(seed), CPU) if each.fault] == []


def test_a_transpose_with_a_poor_schedule_is_found(monkeypatch):
    def flat(kernel, target):
        return next(search.all_choices(kernel, target))

    layers = nn.Sequential(Op("x.transpose(1, 2).contiguous()"))
    program = Program(0, layers, (4, 2048, 2048), torch.bfloat16, False, False)
    assert [each.fault for each in kernels.findings_of(program, CPU)] == [""]
    monkeypatch.setattr(choose_schedule, "best_choice", flat)
    assert [each.fault for each in kernels.findings_of(program, CPU)] == ["uncoalesced"]


def test_of_two_stored_copies_a_reduction_reads_the_one_that_it_was_split_for():
    """The result's gradient is stored channels-last for our kernel, and as it is for a library."""
    layers = nn.Sequential(Residual(nn.Conv1d(384, 384, 1), nn.ReLU())).bfloat16()
    program = Program(0, layers, (1123, 384, 49), torch.bfloat16, False, True)
    assert [each for each in kernels.findings_of(program, CPU) if each.fault] == []


def test_a_result_passes_if_it_is_near_eager_or_nearer_the_truth():
    program = Program(0, nn.Sequential(Op("x + 4096 - 4096")), (99,), torch.bfloat16, False, False)
    x = torch.randn(99).bfloat16()
    kernels.check_results(program, x, [program.layers(x)])
    kernels.check_results(program, x, [x])
    with pytest.raises(AssertionError, match="200% off, and eager's 100%"):
        kernels.check_results(program, x, [-x])


def test_a_window_is_not_computed_by_the_copy_that_changes_its_layout():
    windows = (nn.Conv2d(96, 96, n, padding=n // 2, groups=96) for n in (7, 3))
    layers = nn.Sequential(*windows, nn.Conv2d(96, 16, 1))
    program = Program(0, layers, (55, 96, 75, 75), torch.float32, False, False)
    assert min(each.share for each in kernels.findings_of(program, CPU)) > 0.3


def test_a_split_reduction_follows_its_largest_operand():
    """In parts of 197, the small operand too depends on every axis."""
    layers = nn.Sequential(Op("((x - x.mean(1, keepdim=True)) * x).sum((0, 1))"))
    program = Program(0, layers, (2035, 197, 48), torch.float32, False, False)
    assert [each.fault for each in kernels.findings_of(program, CPU)] == ["", ""]
