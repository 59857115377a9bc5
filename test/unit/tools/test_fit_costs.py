from dataclasses import replace

import pytest
from tools.fit_costs import estimate_of, fit

from torch_mlc.ir.instructions import BF16
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem
from torch_mlc.passes.scheduling.matmul_schedules import ranked_schedules
from torch_mlc.targets.description import find_target


def test_a_fit_finds_the_constant_of_the_card_that_was_timed():
    target = find_target("sm_90")
    card = replace(target, costs=replace(target.costs, tile_cycles=1500))
    problem = MatmulProblem(target, 1, 100_000, 192, 64, BF16)
    estimates = [estimate_of(problem, each, target) for each in ranked_schedules(problem)[:20]]
    fitted = fit([[(estimate, estimate(card)) for estimate in estimates]], ["tile_cycles"], target)
    assert fitted.costs.tile_cycles == pytest.approx(1500, rel=0.05)
