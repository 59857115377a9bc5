"""In inference, `nn.LSTM` and its kin are one library call. Otherwise they are eager."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence

from torch_mlc.capture_rules import reasons_not_captured
from torch_mlc.plan import LibraryCall

pytestmark = [
    pytest.mark.usually_on("cpu"),
    pytest.mark.filterwarnings("ignore:RNN module weights"),  # Those of the reference's copy.
    pytest.mark.filterwarnings("error:torch-mlc launches step by step"),
]

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, 2, batch_first=True, dropout=0.5),
    "projected": lambda: nn.LSTM(5, 7, proj_size=3, bidirectional=True),
    "gru": lambda: nn.GRU(5, 7, bias=False, bidirectional=True, batch_first=True),
    "rnn_tanh": lambda: nn.RNN(5, 7, 2),
    "rnn_relu": lambda: nn.RNN(5, 7, nonlinearity="relu"),
}


class Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, state=None):
        y, state = self.layer(x * 2, state)
        return y.relu(), y, state


def calls_in(plans):
    return [s.function for plan in plans for s in plan.steps if isinstance(s, LibraryCall)]


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_one_call_that_a_graph_can_hold(target, plans, kind):
    model = target.module(Network(LAYERS[kind]()))
    compiled = target.compile(model)
    for _ in range(4):
        target.check(model, target.randn(3, 4, 5), compiled=compiled)
    assert calls_in(plans) == [f"aten.{kind.replace('projected', 'lstm')}.input"]
    assert not reasons_not_captured(plans[0])


def test_a_call_whose_result_is_only_returned_can_be_held_too(host, plans):
    layer = host.module(LAYERS["lstm"]())
    with torch.no_grad():
        host.compile(lambda x: layer(x)[0])(host.randn(3, 4, 5))
    assert calls_in(plans) and not reasons_not_captured(plans[0])


def test_a_default_device_does_not_hide_the_call(target, plans):
    model, x = target.module(Network(LAYERS["lstm"]())), target.randn(3, 4, 5)
    with torch.device(x.device):
        target.check(model, x)
    assert calls_in(plans) == ["aten.lstm.input"]


def test_a_state_is_carried_without_a_batch(target):
    model = target.module(Network(LAYERS["lstm"]()))
    target.check(model, target.randn(4, 5), (target.randn(2, 7), target.randn(2, 7)))


def test_lengths_share_one_compile(target, plans):
    model = target.module(Network(LAYERS["gru"]()))
    compiled = target.compile(model, dynamic=True)
    for length in (4, 9, 30, 9, 9, 9):
        target.check(model, target.randn(3, length, 5), compiled=compiled)
    assert len(plans) == 1


def test_changed_weights_are_seen(target):
    model, x = target.module(Network(LAYERS["lstm"]())), target.randn(3, 4, 5)
    compiled = target.compile(model)
    for _ in range(3):
        target.check(model, x, compiled=compiled)
    model.layer.weight_hh_l0.data.mul_(2)
    target.check(model, x, compiled=compiled)
    model.layer.weight_ih_l1 = nn.Parameter(target.randn(28, 7))
    model.layer.flatten_parameters()
    target.check(model, x, compiled=target.compile(model, fullgraph=False))


def test_weights_that_a_functional_call_swaps_are_seen(host):
    model, x = host.module(Network(LAYERS["gru"]())), host.randn(3, 4, 5)
    compiled = host.compile(model, fullgraph=False)
    host.check(model, x, compiled=compiled)
    other = {"layer.weight_ih_l0": host.randn(21, 5)}
    with torch.no_grad(), torch.nn.utils.stateless._reparametrize_module(model, other):
        torch.testing.assert_close(compiled(x), model(x))
    host.check(model, x, compiled=compiled)


def packed(model, x):
    return model.layer(pack_padded_sequence(x, [4, 2, 1], batch_first=True))[0].data


def with_gradients(model, x):
    with torch.enable_grad():
        y = model(x)[0].sum()
    return torch.autograd.grad(y, [*model.parameters()])


def with_a_tangent(model, x):
    with torch.backends.mkldnn.flags(enabled=False), forward_ad.dual_level():
        return forward_ad.unpack_dual(model.layer(forward_ad.make_dual(x, x))[0]).tangent


def with_autocast(model, x):
    with torch.autocast("cpu"):
        return model.layer(x)[0]


def with_dropout(model, x):
    torch.manual_seed(1)
    return model.train()(x)[1]


@pytest.mark.parametrize(
    "use", [packed, with_gradients, with_a_tangent, with_autocast, with_dropout]
)
def test_what_the_call_cannot_stand_for_is_eager(host, plans, use):
    model = host.module(Network(nn.GRU(5, 7, 2, batch_first=True, dropout=0.5)))
    x = host.randn(3, 4, 5)
    with torch.no_grad():
        torch.testing.assert_close(host.compile(use, fullgraph=False)(model, x), use(model, x))
    assert "aten.gru.input" not in calls_in(plans)


def test_without_library_calls_a_layer_is_eager(host, plans):
    model = host.module(Network(LAYERS["gru"]()))
    compiled = host.compile(model, generated=True, fullgraph=False)
    host.check(model, host.randn(3, 4, 5), compiled=compiled)
    assert not calls_in(plans)


def test_other_backends_are_left_alone(host):
    model = host.module(Network(LAYERS["gru"]()))
    host.check(model, host.randn(3, 4, 5))
    with torch.no_grad(), pytest.raises(Exception, match="RNN, GRU, or LSTM"):
        torch.compile(model, backend="eager", fullgraph=True)(host.randn(3, 4, 5))
