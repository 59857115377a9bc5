"""Each fault is planted in a kernel, next to the same kernel without it."""

import numpy as np
import pytest
from handwritten import aligned, run

from torch_mlc.errors import CompileError
from torch_mlc.simulator.threads import KernelFault

STORE = "memref.store %n, %m0[%g] : !m"
LOAD = "%v = memref.load %m0[%g] : !m"


def fault(pattern):
    return pytest.raises(KernelFault, match=pattern)


@pytest.mark.parametrize(("body", "kind"), [(STORE, "write"), (LOAD, "read")])
def test_access_past_the_end(body, kind):
    memory = aligned(64)
    run(body, memory.copy(), blocks=2)
    with fault(f"k, block 1, thread 31: out-of-bounds {kind} of element 63 of argument 0"):
        run(body, memory[:63], blocks=2)
    assert memory[63] == 0


def test_access_before_the_start():
    with fault("thread 0: out-of-bounds read of element -1 "):
        run("%i = arith.subi %t, %c1 : index\n %v = memref.load %m0[%i] : !m", aligned(64))


def test_access_to_an_empty_tensor():
    with fault("out-of-bounds read of element 0 of argument 0, which has 0"):
        run(LOAD, aligned(0))


def test_vector_that_hangs_over_the_end():
    body = "%v = vector.load %m0[%t] : !m, vector<4xi32>"
    run(body, aligned(35))
    with fault("thread 31: out-of-bounds read of element 34"):
        run(body, aligned(34))


def test_only_the_lanes_of_a_mask_count():
    body = """
        %mask = arith.constant dense<[true, false]> : vector<2xi1>
        %other = arith.constant dense<7> : vector<2xi32>
        %v = vector.maskedload %m0[%t], %mask, %other
            : !m, vector<2xi1>, vector<2xi32> into vector<2xi32>
        vector.maskedstore %m0[%t], %mask, %v : !m, vector<2xi1>, vector<2xi32>"""
    run(body, aligned(32))
    with fault("thread 31: out-of-bounds read"):
        run(body, aligned(31))


def test_write_between_the_elements_of_a_strided_tensor():
    run("%i = arith.muli %t, %c2 : index\n memref.store %n, %m0[%i] : !m", aligned(64)[::2])
    with fault("thread 1: out-of-bounds write of element 1 of argument 0, which its strides skip"):
        run(STORE, aligned(64)[::2])


def test_shared_memory_ends_with_the_block():
    body = "%i = arith.addi %t, %c63 : index\n memref.store %n, %s[%i] : !s"
    run(body, blocks=2, threads=1)
    with fault("block 0, thread 1: out-of-bounds write of element 64 of shared memory @s"):
        run(body, blocks=2, threads=2)


def wide_load(step, memory="%m0", type_="!m", alignment=16):
    return f"""
        %i = arith.muli %t, %c{step} : index
        %v = vector.load {memory}[%i] {{alignment = {alignment}}} : {type_}, vector<4xi32>"""


def test_misaligned_access():
    run(wide_load(4), aligned(128))
    with fault("k, block 0, thread 1: misaligned read of element 2 .* claims 16 bytes"):
        run(wide_load(2), aligned(128))
    with fault("thread 0: misaligned read"):
        run(wide_load(4), aligned(128, offset=1))


def test_shared_memory_is_no_more_aligned_than_declared():
    with fault("thread 0: misaligned read of element 0 of shared memory"):
        run(wide_load(4, "%s", "!s"), threads=4)


def exchange(between="gpu.barrier", after=""):
    return f"""
        memref.store %n, %s[%t] : !s
        {between}
        %opposite = arith.subi %c63, %t : index
        %v = memref.load %s[%opposite] : !s
        {after}
        memref.store %v, %m0[%g] : !m"""


def test_read_of_unwritten_shared_memory():
    assert run(exchange(), aligned(64), threads=64).tolist() == list(range(63, -1, -1))
    with fault("k, block 0, thread 0: uninitialized read of element 63 of shared memory @s"):
        run(exchange(), aligned(64), threads=63)


def test_a_block_does_not_see_the_shared_memory_of_another():
    body = """
        %is_first = arith.cmpi eq, %b, %c0 : index
        scf.if %is_first { memref.store %n, %s[%t] : !s }
        %v = memref.load %s[%t] : !s"""
    run(body)
    with fault("block 1, thread 0: uninitialized read"):
        run(body, blocks=2)


def test_shared_read_after_a_write_needs_a_barrier():
    with fault("k, block 0, thread 0: racing read .* shared .* the write by block 0, thread 63"):
        run(exchange(between=""), aligned(64), threads=64)


def test_shared_write_after_a_read_needs_a_barrier():
    again = "memref.store %v, %s[%t] : !s"
    run(exchange(after=f"gpu.barrier\n{again}"), aligned(128), blocks=2, threads=64)
    with fault("thread 0: racing write .* the read by block 0, thread 63"):
        run(exchange(after=again), aligned(64), threads=64)


@pytest.mark.parametrize("writer", [0, 1, 2])
def test_a_writer_races_with_other_readers_wherever_it_lies_among_them(writer):
    body = f"""
        %v = memref.load %m0[%c0] : !m
        %writes = arith.cmpi eq, %g, %c{writer} : index
        scf.if %writes {{ memref.store %n, %m0[%c0] : !m }}"""
    with fault(f"thread {writer}: racing write .* the read by"):
        run(body, aligned(1), threads=3)
    with fault(f"block {writer}, thread 0: racing write .* the read by"):
        run(body, aligned(1), blocks=3, threads=1)


def test_two_writes_in_one_instruction():
    with fault("racing write of element 0 of shared memory"):
        run("memref.store %n, %s[%c0] : !s", threads=2)


def test_a_barrier_orders_global_memory_only_within_a_block():
    body = f"""{STORE}
        gpu.barrier
        %v = memref.load %m0[%c0] : !m"""
    run(body, aligned(32))
    with fault("block 1, thread 0: racing read of element 0 .* the write by block 0, thread 0"):
        run(body, aligned(64), blocks=2)


def test_race_between_blocks_that_run_far_apart():
    body = """
        %count = arith.constant 102400 : index
        %i = arith.remui %g, %count : index
        memref.store %n, %m0[%i] : !m"""
    run(body, aligned(102400), blocks=100, threads=1024)
    with fault("block 100, thread 0: racing write of element 0 .* by block 0, thread 0"):
        run(body, aligned(102400), blocks=101, threads=1024)


def test_atomics_race_only_with_plain_accesses():
    body = "%old = memref.atomic_rmw addi %n, %m0[%c0] : (i32, !m) -> i32"
    run(body, aligned(32))
    with fault("racing read .* the atomic update by"):
        run(f"{body}\n{LOAD}", aligned(32))


def test_a_scatter_may_write_one_element_twice():
    body = "memref.store %n, %m0[%c0] {mlc.unordered} : !m"
    assert run(body, aligned(32) - 1, blocks=2)[0] in range(32)
    with fault("racing read .* the unordered write by"):
        run(f"{body}\n{LOAD}", aligned(32))


def test_race_through_two_arguments_that_overlap():
    body, memory = f"{LOAD}\n memref.store %v, %m1[%g] : !m", aligned(128)
    run(body, memory[:40], memory[32:])
    run(body, memory[:32], memory[:32], outputs=1)
    with fault("thread 0: racing write of element 0 of argument 1.* read by block 0, thread 31"):
        run(body, memory[:40], memory[31:])


def test_race_through_arguments_whose_elements_differ_in_size():
    body, memory = f"%v = memref.load %m1[%t] : memref<4096xi8>\n{STORE}", aligned(64)
    run(body, memory, memory.view(np.int8)[3:], threads=1)
    with fault("thread 0: racing write of element 0 of argument 0.* read by block 0, thread 1"):
        run(body, memory, memory.view(np.int8)[2:], threads=2)


def test_barrier_that_some_threads_skip():
    body = "%low = arith.cmpi ult, {}, %c16 : index\n scf.if %low {{ gpu.barrier }}"
    run(body.format("%b"), blocks=20)
    with fault("k, block 0, thread 16: misses a barrier"):
        run(body.format("%t"))


def test_barrier_in_a_loop_that_some_threads_leave_early():
    body = "scf.for %i = %t to %c63 step %c32 { gpu.barrier }"
    run(body, threads=16)
    with fault("thread 31: misses a barrier"):
        run(body)


def shuffle(active, width, offset=1):
    return f"""
        %offset = arith.constant {offset} : i32
        %width = arith.constant {width} : i32
        %low = arith.cmpi ult, %t, %c{active} : index
        scf.if %low {{ %v, %valid = gpu.shuffle xor %n, %offset, %width : i32 }}"""


def test_shuffle_with_an_inactive_lane():
    run(shuffle(active=32, width=32), threads=64)
    run(shuffle(active=16, width=16), threads=64)
    with fault("k, block 0, thread 16: is inactive in a shuffle"):
        run(shuffle(active=16, width=32))
    with fault("thread 16: executes a shuffle whose width leaves it out"):
        run(shuffle(active=32, width=16))
    with fault("thread 0: shuffles from an inactive lane"):
        run(shuffle(active=32, width=32, offset=16), blocks=2, threads=16)


def test_output_element_never_written():
    run(STORE, aligned(32).reshape(4, 8), outputs=1)
    with fault(r"k: no thread wrote element \[3, 7\] of argument 0, an output \(1 of 32"):
        run(STORE, aligned(32).reshape(4, 8), threads=31, outputs=1)


def test_output_that_the_kernel_forgets():
    with fault("no thread wrote element .* of argument 1"):
        run(STORE, aligned(32), aligned(32), outputs=1)


def test_argument_written_in_place_may_be_written_in_part():
    assert run(STORE, aligned(4), threads=3).tolist() == [0, 1, 2, 0]


def test_read_of_an_output_before_it_is_written():
    run(f"{STORE}\n{LOAD}", aligned(32), outputs=1)
    with fault("thread 0: uninitialized read of element 0 of argument 0"):
        run(f"{LOAD}\n{STORE}", aligned(32), outputs=1)


def test_failed_assertion_is_an_index_error():
    body = '%low = arith.cmpi ult, %g, %c63 : index\n cf.assert %low, "index out of range"'
    run(body)
    with pytest.raises(IndexError, match=r"index out of range \(k, block 1, thread 31\)"):
        run(body, blocks=2)


def test_loop_that_would_never_end():
    with fault("thread 0: a loop's step is not positive"):
        run("scf.for %i = %c0 to %c4 step %t { }")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            '%false = arith.constant false\n scf.if %false { gpu.printf "a" }',
            "op 'gpu.printf' in k",
        ),
        ('%v = llvm.inline_asm "brev.b32 $0, $1;", "=r,r" %n : (i32) -> i32', "op 'brev.b32'"),
        ("%v = arith.trunci %n : i32 to i4", "the type i4"),
        ("cf.br ^next\n ^next:", "structured control flow"),
        ("nonsense", "nonsense"),
    ],
)
def test_what_cannot_be_simulated_is_refused_when_loading(body, message):
    with pytest.raises(CompileError, match=message):
        run(body, np.zeros(1, np.int32), blocks=0)
