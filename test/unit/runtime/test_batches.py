"""Launches run in batches, from native code, and mean what they mean one by one."""

import sys
from dataclasses import replace
from importlib import resources

import pytest
import torch
from tools import build_dispatch

import torch_mlc
from torch_mlc.indexing import ONE, ZERO, as_expr
from torch_mlc.plan import Alias, Kernel, Launch, LibraryCall, Place, Plan, TensorSpec
from torch_mlc.runtime import dispatch
from torch_mlc.runtime.addresses import ARENA, Addresses
from torch_mlc.runtime.arguments import Conformer
from torch_mlc.runtime.batches import Outline
from torch_mlc.runtime.tensors import TensorLayout

SPEC = TensorSpec("float32", (as_expr(64),), (ONE,))
KERNEL = Kernel("k", b"", ONE, 1)


def launch(operands, *outputs):
    return Launch(KERNEL, operands, tuple((slot, SPEC) for slot in outputs), (), ())


def outline(steps, results, arguments=1, **settings):
    plan = Plan("cpu", 0, (SPEC,) * arguments, (), tuple(steps), results, **settings)
    return Outline(plan, Addresses(plan))


@pytest.mark.parametrize("machine", build_dispatch.MACHINES)
def test_the_objects_are_those_of_the_source(machine):
    kept = resources.files(dispatch).joinpath(f"loop.{machine}.o").read_bytes()
    assert kept == build_dispatch.compiled(machine), "run python -m tools.build_dispatch"
    assert b".rela" not in kept


def test_an_arena_makes_one_batch():
    places = Place(1, 0), Place(2, over=1), Place(3, 256)
    (batch,) = outline([launch((n,), n + 1) for n in range(4)], (4,), places=places).stages
    assert (batch.allocated, [*batch.roots]) == ([4], [0, ARENA, 4])


def test_a_batch_ends_before_it_would_raise_the_peak():
    steps = [launch((n, n + 3), n + 4) for n in range(3)]
    assert [batch.allocated for batch in outline(steps, (4, 5, 6), 4).stages] == [[4, 5, 6]]
    freeing = outline(steps, (4, 5, 6), 4, released=(0, 1, 2))
    assert [(b.allocated, b.dead[:1]) for b in freeing.stages] == [([n + 4], [n]) for n in range(3)]


def test_memory_outlives_its_views():
    call = LibraryCall("aten.sin.default", [], {}, (0,), ((3, SPEC),), "", ())
    steps = [launch((0,), 1), Alias((1,), ((2, SPEC),), ZERO), call, launch((2, 3), 4)]
    assert [sorted(stage.dead) for stage in outline(steps, (4,)).stages] == [[], [0], [1, 3]]


def test_an_argument_is_conformed_whatever_came_before():
    conform = Conformer([0], {0: TensorLayout.of(replace(SPEC, shape=(as_expr(4),)), ())})
    memory = torch.arange(16.0)
    plain = memory[:4]
    for odd in (memory[1:5], memory[:8:2], torch._neg_view(plain)):
        for given in (plain, plain, odd, odd, plain):
            values = [given]
            conform(values)
            assert (values[0] is given) == (given is plain)
            assert torch.equal(values[0], given)
    with pytest.raises(RuntimeError, match=r"argument 0 is a torch\.float64 tensor"):
        conform([plain.double()])


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_python_does_not_run_for_each_kernel(device):
    def calls_with(layers):
        def chain(x):
            for _ in range(layers):
                x = x.softmax(0).softmax(1)
            return x

        shapes = [{0: torch.export.Dim("rows", min=2, max=512)}]
        compiled = torch_mlc.compile(
            chain, (torch.ones(9, 8, device=device),), dynamic_shapes=shapes
        )
        compiled(torch.ones(9, 8, device=device))
        x, events = torch.randn(11, 8, device=device), []
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            result = compiled(x)  # With a size that is new to it.
        finally:
            sys.setprofile(None)
        torch.testing.assert_close(result, chain(x))
        return events.count("call")

    calls_with(4)  # Fills the caches of size expressions.
    assert calls_with(40) < calls_with(8) + 32
