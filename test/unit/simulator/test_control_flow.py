"""Divergence, shuffles and atomics give what each thread would get by itself."""

import numpy as np
import pytest
from handwritten import aligned, run

RESULT = "\n memref.store %v, %m0[%g] : !m"


def test_nested_branches():
    body = """
        %low = arith.cmpi ult, %t, %c4 : index
        %v = scf.if %low -> i32 {
          %lower = arith.cmpi ult, %t, %c2 : index
          %inner = scf.if %lower -> i32 {
            %seven = arith.constant 7 : i32
            scf.yield %seven : i32
          } else {
            scf.yield %n : i32
          }
          scf.yield %inner : i32
        } else {
          %square = arith.muli %n, %n : i32
          scf.yield %square : i32
        }"""
    assert run(body + RESULT, aligned(6), threads=6).tolist() == [7, 7, 2, 3, 16, 25]


def test_loop_whose_bounds_differ_between_threads():
    body = """
        %v = scf.for %i = %b to %t step %c2 iter_args(%sum = %n) -> i32 {
          %term = arith.index_cast %i : index to i32
          %next = arith.addi %sum, %term : i32
          scf.yield %next : i32
        }"""
    expected = [t + sum(range(b, t, 2)) for b in range(3) for t in range(32)]
    assert run(body + RESULT, aligned(96), blocks=3).tolist() == expected


def test_while_loop():
    body = """
        %zero = arith.constant 0 : i32
        %one = arith.constant 1 : i32
        %rest, %v = scf.while (%x = %n, %count = %zero) : (i32, i32) -> (i32, i32) {
          %more = arith.cmpi ne, %x, %zero : i32
          scf.condition(%more) %x, %count : i32, i32
        } do {
        ^body(%x: i32, %count: i32):
          %half = arith.shrui %x, %one : i32
          %next = arith.addi %count, %one : i32
          scf.yield %half, %next : i32, i32
        }"""
    assert run(body + RESULT, aligned(32)).tolist() == [t.bit_length() for t in range(32)]


@pytest.mark.parametrize(
    ("mode", "source"),
    [("xor", lambda n: n ^ 5), ("up", lambda n: n - 5), ("down", lambda n: n + 5), ("idx", None)],
)
def test_shuffle_stays_within_a_warp(mode, source):
    body = f"""
        %five = arith.constant 5 : i32
        %width = arith.constant 32 : i32
        %none = arith.constant -1 : i32
        %own = arith.index_cast %g : index to i32
        %moved, %valid = gpu.shuffle {mode} %own, %five, %width : i32
        %v = arith.select %valid, %moved, %none : i32"""
    lanes = [source(lane) if source else 5 for lane in range(32)]
    expected = [warp + lane if 0 <= lane < 32 else -1 for warp in (0, 32, 64, 96) for lane in lanes]
    assert run(body + RESULT, aligned(128), blocks=2, threads=64).tolist() == expected


def test_atomic_counter_gives_each_thread_its_own_ticket():
    counters, tickets = aligned(4), aligned(96)
    body = """
        %one = arith.constant 1 : i32
        %i = arith.remui %t, %c4 : index
        %v = memref.atomic_rmw addi %one, %m1[%i] : (i32, !m) -> i32"""
    run(body + RESULT, tickets, counters, blocks=3)
    assert counters.tolist() == [24] * 4
    assert all(sorted(tickets[i::4]) == list(range(24)) for i in range(4))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("maxs", 3), ("maxu", -6), ("mins", -6), ("minu", 0), ("ori", -5), ("muli", 0), ("assign", 3)],
)
def test_atomic_kinds(kind, expected):
    body = f"%old = memref.atomic_rmw {kind} %n, %m0[%c0] : (i32, !m) -> i32"
    assert run(body, np.array([-6], np.int32), threads=4)[0] == expected


def test_atomic_with_a_body():
    body = """
        %old = memref.generic_atomic_rmw %m0[%b] : !m {
        ^body(%current: i32):
          %square = arith.muli %n, %n : i32
          %sum = arith.addi %current, %square : i32
          memref.atomic_yield %sum : i32
        }"""
    assert run(body, aligned(2), blocks=2, threads=5).tolist() == [30, 30]


def test_vectors_are_rearranged_within_each_thread():
    body = """
        %i = arith.muli %t, %c4 : index
        %a = vector.load %m0[%i] : !m, vector<4xi32>
        %k = arith.constant dense<[100, 200]> : vector<2xi32>
        %mixed = vector.shuffle %a, %k [3, 5, 0, 1] : vector<4xi32>, vector<2xi32>
        %wide = vector.bitcast %mixed : vector<4xi32> to vector<2xi64>
        %high = vector.extract %wide[1] : i64 from vector<2xi64>
        %twice = vector.from_elements %high, %high : vector<2xi64>
        %words = vector.bitcast %twice : vector<2xi64> to vector<4xi32>
        %head = vector.extract_strided_slice %mixed {offsets = [0], sizes = [2], strides = [1]}
            : vector<4xi32> to vector<2xi32>
        %joined = vector.insert_strided_slice %head, %words {offsets = [1], strides = [1]}
            : vector<2xi32> into vector<4xi32>
        %sum = vector.reduction <add>, %a, %n : vector<4xi32> into i32
        %v = vector.insert %sum, %joined[0] : i32 into vector<4xi32>
        vector.store %v, %m0[%i] : !m, vector<4xi32>"""
    result = run(body, np.arange(8, dtype=np.int32), threads=2)
    assert result.tolist() == [6, 3, 200, 1, 23, 7, 200, 5]
