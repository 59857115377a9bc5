"""The rules of single matrix, copy and barrier instructions, and of threads that wait."""

from contextlib import nullcontext

import pytest
import torch
from matrix_kernels import Writer
from test_matrix_instructions import PROXY_FENCE

from torch_mlc.runtime.simulated import load_on_simulator
from torch_mlc.simulator.threads import KernelFault

FENCE, COMMIT = "nvvm.wgmma.fence.aligned", "nvvm.wgmma.commit.group.sync.aligned"


def kernel(threads=32, *, outputs=0, start=0, **launch):
    """Its first argument counts up, in bf16."""
    numbers = torch.arange(4096).bfloat16()[start:]
    return Writer(numbers, torch.zeros(outputs, dtype=torch.bfloat16), threads=threads, **launch)


def run(k, report=None):
    with pytest.raises(KernelFault, match=report) if report else nullcontext():
        load_on_simulator(k.build("sim"), torch.device("cpu"))(())(k.tensors)
    return k.tensors[-1].tolist()


def meet_in_warp(k):
    k.emit(f"nvvm.bar.warp.sync {k.constant(-1, 'i32')} : i32")


@pytest.mark.parametrize(
    ("span", "before", "after", "report"),
    [
        (32, True, True, None),
        (32, False, True, "thread 0: racing read .* the write by block 0, thread 31"),
        (32, True, False, "racing write .* the read by block 0, thread"),
        (64, True, True, "thread 0: racing read .* the write by block 0, thread 63"),
    ],
)
def test_a_warps_barrier_orders_only_its_lanes(span, before, after, report):
    k = kernel(64, outputs=64)
    buffer, own = k.shared(64, "bf16"), k.load(k.arguments[0], k.thread, 1)
    k.store(own, buffer, k.thread)
    if before:
        meet_in_warp(k)
    opposite = k.thread // span * span + (span - 1) - k.thread % span
    k.store(k.load(buffer, opposite, 1), k.arguments[1], k.thread)
    if after:
        meet_in_warp(k)
    k.store(own, buffer, k.thread)
    result = run(k, report)
    assert report or result == [*range(31, -1, -1), *range(63, 31, -1)]


def test_lanes_that_wait_apart_meet_again_with_their_own_values():
    """In block b, lane 0 waits b + 1 times for lane 1, which comes later in the program."""
    k = kernel(outputs=96, blocks=3)
    barriers = k.barriers(1, 1)

    def lead(trip, value):
        with k.when(k.thread.equals(0)):
            k.mlc("barrier_wait", barriers, 0, trip % 2)
            k.arrive(barriers, 1)
        with k.when(k.thread.equals(1)):
            k.arrive(barriers, 0)
            k.mlc("barrier_wait", barriers, 1, trip % 2)
        meet_in_warp(k)
        return k.value(f"arith.addf {value}, {value} : {value.type}", value.type)

    last = k.loop(k.block + 1, lead, k.load(k.arguments[0], k.thread, 1))
    k.store(last, k.arguments[1], k.block * 32 + k.thread)
    assert run(k) == [lane << block + 1 for block in range(3) for lane in range(32)]


def test_waiting_in_a_while_loop_and_in_both_branches():
    k = kernel(64, outputs=64)
    zero, limit, low = k.index(0), k.thread // 32 + 2, k.thread < 32
    k.emit(f"%last = scf.while (%i = {zero}) : (index) -> index {{")
    k.emit(f"%goes = arith.cmpi ult, %i, {limit} : index", "scf.condition(%goes) %i : index")
    k.emit("} do { ^body(%j: index):", f"%next = scf.if {low} -> index {{")
    for step, end in ((1, "} else {"), (5, "}")):
        meet_in_warp(k)
        k.emit(f"scf.yield {k.value(f'arith.addi %j, {k.index(step)} : index')} : index", end)
    k.emit("scf.yield %next : index }")
    last = k.value(f"arith.addi %last, {zero} : index")
    k.store(k.load(k.arguments[0], last, 1), k.arguments[1], k.thread)
    assert run(k) == [2] * 32 + [5] * 32


def product(k, buffer, sums, index=0):
    matrices = dict.fromkeys(("lhs_matrix", "rhs_matrix"), "#mlc.matrix<32, 16, 256, false>")
    return k.mlc("warpgroup_mma", buffer, index, buffer, 0, sums, result=sums.type, **matrices)


def filled(k):
    buffer = k.shared(2048, "bf16")
    k.copy(k.arguments[0], buffer, 2048)
    k.emit(PROXY_FENCE, "gpu.barrier")
    return buffer


@pytest.mark.parametrize(
    ("write", "reaching", "missing"),
    [
        (lambda k, _: meet_in_warp(k), 48, "nvvm.bar.warp.sync' .* its warp "),
        (lambda k, _: k.value("nvvm.elect.sync -> i1"), 1, "nvvm.elect.sync"),
        (lambda k, b: k.mlc("load_matrices", b, 0, result="vector<8xbf16>"), 31, "mlc.load_matr"),
        (lambda k, _: k.emit(FENCE), 96, "nvvm.wgmma.fence.aligned' .* its warpgroup"),
        (lambda k, b: product(k, b, k.zeros(4)), 64, "mlc.warpgroup_mma"),
        (lambda k, _: k.emit("nvvm.setmaxregister decrease 40"), 32, "nvvm.setmaxregister"),
        (lambda k, _: k.emit("gpu.barrier"), 64, "gpu.barrier' .* its block"),
    ],
)
def test_an_op_that_not_all_of_its_group_reach(write, reaching, missing):
    k = kernel(128)
    buffer = filled(k)
    with k.when(k.thread < reaching):
        write(k, buffer)
    run(k, f"k, block 0, thread {reaching}: misses a '{missing}")


@pytest.mark.parametrize(
    ("steps", "report"),
    [
        ("fence start shuffle start commit wait negate fence start commit wait", None),
        ("fence start commit wait start commit wait", "no wgmma.fence"),
        ("fence negate start commit wait", "no wgmma.fence"),
        ("fence start wait", "waits for a wgmma that it has not committed"),
        ("fence start commit early", "takes a sum that is still pending"),
        ("fence start commit commit early negate", None),
        ("fence start commit", "exits with a wgmma in flight"),
        ("fence start commit shuffle negate", "'arith.negf' uses an accumulator that is in flight"),
        ("fence start commit overwrite", "racing write .* the wgmma of block 0, warp 0"),
        ("fence start commit barrier overwrite", "racing write .* the wgmma of"),
        ("fence start commit wait overwrite", "racing write .* the wgmma of"),
        ("fence start commit wait barrier overwrite", None),
    ],
)
def test_the_order_of_a_warpgroups_steps(steps, report):
    k = kernel(128)
    buffer, sums = filled(k), k.zeros(4)
    actions = {
        "fence": lambda: k.emit(FENCE),
        "start": lambda: product(k, buffer, sums),
        "shuffle": lambda: k.pick(sums, sums, [3, 2, 1, 0]),
        "negate": lambda: k.value(f"arith.negf {sums} : {sums.type}", sums.type),
        "commit": lambda: k.emit(COMMIT),
        "wait": lambda: k.mlc("warpgroup_wait", sums, result=sums.type),
        "early": lambda: k.mlc("warpgroup_wait", sums, result=sums.type, pending=1),
        "barrier": k.meet,
        "overwrite": lambda: k.copy(k.arguments[0], buffer, 2048),
    }
    for step in steps.split():
        sums = actions[step]() or sums
    run(k, report)


@pytest.mark.parametrize(
    ("index", "report"),
    [
        (lambda k: 4, "misaligned wgmma at element 4"),
        (lambda k: 16, "must start in the first of 8 rows"),
        (lambda k: k.thread // 32 * 128, "thread 32: its wgmma descriptor differs"),
        (lambda k: 1152, "thread 96: out-of-bounds read of element 2048"),
    ],
)
def test_a_bad_descriptor(index, report):
    k = kernel(128)
    buffer = filled(k)
    k.emit(FENCE)
    product(k, buffer, k.zeros(4), index(k))
    run(k, report)


GOOD_BOX = {
    "address": 0,
    "sizes": [64, 64],
    "origin": [8, 3],
    "alignment": 256,
    "multicast": 0,
    "copies": 1,
}


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({}, None),
        ({"address": 4}, "misaligned tensor map"),
        ({"sizes": [64, 65], "origin": [0, 60]}, "out-of-bounds read of element 4096 of argument"),
        ({"origin": [4, 0]}, "misaligned box"),
        ({"origin": [0, 1 << 31]}, "does not fit 32 bits"),
        ({"index": 64}, "misaligned copy_box at element 64 .* needs 256 bytes"),
        ({"alignment": 128, "index": 64}, "misaligned copy_box"),
        ({"index": 256}, "out-of-bounds write of element 256 of shared"),
        ({"multicast": 3}, "outside its cluster"),
        ({"copies": 2}, "more bytes than were announced"),
    ],
)
def test_the_rules_of_a_box(change, report):
    given = GOOD_BOX | change
    k = kernel(start=given["address"])
    tensor = f"#mlc.tensor_map<0, {given['sizes']}, [1, 64], [16, 8]>"
    buffer, barriers = k.shared(256, "bf16", given["alignment"]), k.barriers(1)
    with k.when(k.value("nvvm.elect.sync -> i1")):
        k.arrive(barriers, 0, expecting=256)
        for i in range(given["copies"]):
            place = buffer, given.get("index", 128 * i), barriers, 0, given["origin"]
            k.mlc("copy_box", k.arguments[0], *place, tensor=tensor, multicast=given["multicast"])
    k.mlc("barrier_wait", barriers, 0, 0)
    run(k, report)


@pytest.mark.parametrize(
    ("source", "target", "report"),
    [(4, 0, "misaligned read"), (0, 4, "misaligned copy_async"), (4096, 0, "out-of-bounds read")],
)
def test_a_bad_copy_async(source, target, report):
    k = kernel(1)
    k.mlc("copy_async", k.arguments[0], source, k.shared(16, "bf16"), target, k.thread < 1)
    run(k, report)


@pytest.mark.parametrize(
    ("cluster", "steps", "report"),
    [
        (1, ["gpu.barrier"], None),
        (1, [], "block 0, thread 1: uses .* which may not be initialized"),
        (2, ["nvvm.cluster.arrive", "nvvm.cluster.wait"], None),
        (2, ["nvvm.fence.mbarrier.init", "nvvm.cluster.arrive.relaxed", "nvvm.cluster.wait"], None),
        (2, ["nvvm.cluster.arrive.relaxed", "nvvm.cluster.wait"], "may not be initialized"),
        (2, ["nvvm.fence.mbarrier.init", "gpu.barrier"], "block 1, thread 0: .* not be initial"),
    ],
)
def test_a_new_barrier_must_be_published(cluster, steps, report):
    k = kernel(blocks=cluster, cluster=cluster)
    barriers = k.shared(1, "i64", alignment=8)
    with k.when(k.thread.equals(0)):
        k.mlc("barrier_init", barriers, 0, arrivals=32 * cluster)
    k.emit(*steps)
    k.arrive(barriers, 0, *[0] * (cluster > 1))
    # The block that is arrived at stays until all have arrived.
    with k.when(k.block.equals(0)):
        k.mlc("barrier_wait", barriers, 0, 0)
    run(k, report)


def test_a_wait_that_could_come_two_phases_early():
    k = kernel(2)
    barriers = k.barriers(1)
    with k.when(k.thread.equals(0)):
        for phase in range(3):
            k.arrive(barriers, 0)
            k.mlc("barrier_wait", barriers, 0, phase % 2)
    with k.when(k.thread.equals(1)):
        k.mlc("barrier_wait", barriers, 0, 0)
    run(k, "thread 1: may take an earlier phase")


@pytest.mark.parametrize(
    ("misuse", "report"),
    [
        (lambda k, b: k.arrive(b, 1), "out-of-bounds mbarrier"),
        (lambda k, b: k.arrive(b, 0, 1), "outside its cluster"),
        (lambda k, b: k.mlc("barrier_wait", b, 0, 2), "a parity other than 0 or 1"),
        (lambda k, b: k.mlc("barrier_init", b, 0, arrivals=1), "a second time"),
    ],
)
def test_misuse_of_a_barrier(misuse, report):
    k = kernel(1)
    misuse(k, k.barriers(1))
    run(k, report)


@pytest.mark.parametrize(
    ("threads", "fewer", "more", "report"),
    [
        (384, 24, 240, None),
        (384, 32, 240, "setmaxregister 240 exceeds the register file"),
        (384, 176, 168, "cannot decrease its registers to 176, having started with 168"),
        (384, 168, 160, "cannot decrease its registers to 168, having started with 160"),
        (512, 40, 216, None),
        (512, 40, 224, "which allows a mean of 128"),
        (288, 40, 232, "thread 256: 'nvvm.setmaxregister' needs a whole warpgroup"),
    ],
)
def test_warpgroups_share_the_registers(threads, fewer, more, report):
    k = kernel(threads)
    with k.when(k.thread < 256):
        k.emit(f"nvvm.setmaxregister increase {more}")
    with k.when(k.thread > 255):
        k.emit(f"nvvm.setmaxregister decrease {fewer}")
    run(k, report)
