import dataclasses
import enum
import math
import random
import struct

import pytest
from graphs import CPU, graph

from torch_mlc import plan
from torch_mlc.compiler import compile_plan
from torch_mlc.driver import jobs, serialization
from torch_mlc.driver.serialization import deserialize, serialize
from torch_mlc.indexing import symbol, variable


def round_trip(value):
    return deserialize(serialize(value))


def test_values_that_json_would_confuse():
    value = [1, True, 1.0, "1", b"1", (1,), [1], {1: None}, {"1": ()}, frozenset([1])]
    value += [0.0, -0.0, math.inf, 2**80, "\udc80é", b"", [], ()]
    assert repr(round_trip(value)) == repr(value)


def test_a_nan_keeps_its_bits():
    bits = bytes.fromhex("fff8000000000123")
    assert struct.pack(">d", round_trip(struct.unpack(">d", bits)[0])) == bits


def test_expressions():
    size = (symbol(0) * symbol(1) + 7) // 8 + symbol(1) % 3
    assert round_trip(size).evaluate([5, 7]) == 6
    index = variable("i", size) * 2 + size
    assert (round_trip(index), round_trip(index).high) == (index, index.high)


def test_a_kernel_is_written_once_however_often_it_is_launched():
    original = compile_plan(graph(8), CPU)
    copies = [round_trip(original.steps[0]) for _ in range(3)]
    original = dataclasses.replace(original, steps=tuple(copies))
    data = serialize(original)
    assert deserialize(data) == original
    assert data.count(copies[0].kernel.binary) == 1


def test_every_class_of_the_plan_is_known():
    classes = {kind for kind in vars(plan).values() if dataclasses.is_dataclass(kind)}
    assert plan.Plan in classes and classes <= serialization._classes().keys()


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Paint:
    colours: dict[str, tuple[Colour | None, ...]]


def test_a_class_is_accepted_only_once_a_type_leads_to_it(monkeypatch):
    value = Paint({"wall": (Colour.RED, None)})
    with pytest.raises(TypeError, match="cannot serialize a Paint"):
        serialize(value)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "Message", jobs.Message | Paint)
        for name in ("_classes", "_constructors"):
            patch.setattr(serialization, name, getattr(serialization, name).__wrapped__)
        data = serialize(value)
        assert deserialize(data) == value
    with pytest.raises(ValueError, match="Colour"):
        deserialize(data)


def test_garbled_data_raises_only_value_error():
    data, generator = serialize(compile_plan(graph(8), CPU)), random.Random(0)
    document_end, refused = data.index(b"]]") + 2, 0
    for _ in range(1000):
        garbled = bytearray(data)
        garbled[generator.randrange(document_end)] = generator.choice(b'0123456789[],"-x')
        try:
            deserialize(bytes(garbled))
        except ValueError:
            refused += 1
    assert refused > 500
