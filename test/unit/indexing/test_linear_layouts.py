"""Layouts as tables of digits."""

import itertools

import pytest

from torch_mlc.indexing import as_expr, bind, variable
from torch_mlc.indexing.linear_layouts import REST, LinearLayout
from torch_mlc.ir.schedule import ThreadLayout

THIRDS = LinearLayout.of(("a", 3, "x"), ("b", 2, "x"), ("b", 2, "y"), ("a", REST, "y"))


def test_digits_move_in_order_of_significance():
    assert THIRDS(a=7, b=3) == {"x": 1 + 1 * 3, "y": 1 + 2 * 2}
    assert THIRDS(b=2) == {"x": 0, "y": 1}


def test_the_inverse_undoes_it():
    for a, b in itertools.product(range(15), range(4)):
        assert THIRDS.inverse(**THIRDS(a=a, b=b)) == {"a": a, "b": b}


def test_expressions_give_what_numbers_do():
    a, b = variable("a", 15), variable("b", 4)
    found = THIRDS(a=a, b=b)
    for point in itertools.product(range(15), range(4)):
        values = bind([a, b], [*map(as_expr, point)])
        numbers = {name: expr.substitute(values).constant for name, expr in found.items()}
        assert numbers == THIRDS(a=point[0], b=point[1])


@pytest.mark.parametrize(
    "layout",
    [
        ThreadLayout((2, 8), (4, 8), (8, 1)),
        ThreadLayout.of_warps(4),
        ThreadLayout.of_warps(2, 8, 8),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_each_place_of_a_tile_has_one_holder(layout, axis):
    holders = [layout.holder(axis, place) for place in range(192)]
    assert set(holders) == {*itertools.product(*map(range, (n := layout.threads[axis], 192 // n)))}
    assert [layout.coordinate(axis, as_expr(t), e) for t, e in holders] == [*range(192)]
