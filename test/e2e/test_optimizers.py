"""A compiled `optimizer.step()` is a few kernels that work in place."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from torch_mlc.plan import Launch, LibraryCall

pytestmark = pytest.mark.usually_on("cpu")

SHAPES = [(96, 96), (96,), (5, 7), (48, 192), (3,)]
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, weight_decay=0.1),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


def compare(
    target, make, steps=5, shapes=SHAPES, tensor_rate=False, before=lambda parameters: None
):
    """Trains under a falling learning rate."""
    ours = [nn.Parameter(target.randn(*shape)) for shape in shapes]
    theirs, addresses = copy.deepcopy(ours), [p.data_ptr() for p in ours]
    optimizers = make(ours), make(theirs)

    if tensor_rate:
        group = optimizers[0].param_groups[0]
        group.update(lr=target.tensor(group["lr"]), capturable=True)

    def step(parameters, optimizer):
        before(parameters)
        optimizer.step()

    compiled = target.compile(step, fullgraph=False, dynamic=None)
    for _ in range(steps):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = target.randn(*mine.shape)
            other.grad = mine.grad.clone()
        compiled(ours, optimizers[0])
        step(theirs, optimizers[1])
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.8
    assert [p.data_ptr() for p in ours] == addresses
    torch.testing.assert_close(ours, theirs)
    states = [list(optimizer.state.values()) for optimizer in optimizers]
    torch.testing.assert_close(*states, check_device=False)


def launches(plan):
    assert not any(isinstance(step, LibraryCall) for step in plan.steps)
    return sum(isinstance(step, Launch) for step in plan.steps)


@pytest.mark.parametrize("foreach", [True, False], ids=["foreach", "single"])
@pytest.mark.parametrize("rate", ["tensor", "float"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_a_few_kernels_in_place(target, plans, name, rate, foreach):
    compare(
        target, partial(OPTIMIZERS[name], lr=0.01, foreach=foreach), tensor_rate=rate == "tensor"
    )
    assert len(plans) <= 3
    assert launches(plans[-1]) <= 4
    assert plans[-1].arena_bytes <= 4096 and not plans[-1].results


def test_clipping_joins_the_step(target, plans):
    def clip(parameters):
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)

    compare(
        target, lambda p: torch.optim.SGD(p, 0.1, foreach=True), 2, tensor_rate=True, before=clip
    )
    assert sum(map(launches, plans)) <= 10


@pytest.mark.usually_on("sim")
def test_many_parameters_share_their_kernels(target, plans):
    shapes = [(96, 96), (96,), (7,)] * 6
    compare(target, lambda p: torch.optim.Adam(p, foreach=True), steps=1, shapes=shapes)
    assert launches(plans[-1]) <= 4


def test_state_that_only_pytorch_can_update_leaves_the_rest_in_place(target, plans):
    """On a GPU, that is the step counts of an optimizer that has run in eager."""

    def step(parameter, count):
        parameter.mul_(0.5)
        count.add_(1)

    target.check(step, target.randn(4096), target.tensor(1j))
    assert [type(step) for step in plans[0].steps].count(Launch) == 1
    assert plans[0].written == (0,) and not plans[0].arena_bytes
