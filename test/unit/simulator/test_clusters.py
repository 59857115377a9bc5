"""Blocks of a cluster write to each other's shared memory, between split barriers."""

import pytest
from handwritten import aligned, run

from torch_mlc.simulator.threads import KernelFault

STEPS = {
    "relaxed": "nvvm.cluster.arrive.relaxed",
    "arrive": "nvvm.cluster.arrive",
    "wait": "nvvm.cluster.wait",
    "barrier": "gpu.barrier",
    "send": '"mlc.cluster_store"(%own, %s, %t, %next) : (vector<1xi32>, !s, index, index) -> ()',
    "stray": '"mlc.cluster_store"(%own, %s, %t, %c4) : (vector<1xi32>, !s, index, index) -> ()',
    "receive": "%v = memref.load %s[%t] : !s\n memref.store %v, %m0[%g] : !m",
    "peek": "%first_of_all = memref.load %m0[%c0] : !m",
    "some": "%low = arith.cmpi ult, %b, %c2 : index\n scf.if %low { nvvm.cluster.arrive }",
}


def pass_around(steps, blocks=8):
    """Each thread sends its number in the grid to the next block of a cluster of four."""
    start = """
        %number = arith.index_cast %g : index to i32
        %own = vector.broadcast %number : i32 to vector<1xi32>
        %following = arith.addi %b, %c1 : index
        %next = arith.remui %following, %c4 : index"""
    body = "\n".join([start, *map(STEPS.get, steps.split())])
    return run(body, aligned(2 * blocks), blocks=blocks, threads=2, cluster=4).tolist()


def test_values_go_round_each_cluster():
    first = [6, 7, 0, 1, 2, 3, 4, 5]
    assert pass_around("relaxed wait send arrive wait receive") == first + [n + 8 for n in first]


def test_a_cluster_barrier_orders_global_memory_only_within_the_cluster():
    steps = "relaxed wait send arrive wait receive arrive wait peek"
    pass_around(steps, blocks=4)
    with pytest.raises(KernelFault, match="block 4, thread 0: racing read"):
        pass_around(steps)


@pytest.mark.parametrize(
    ("steps", "report"),
    [
        ("send arrive wait receive", "may not have started"),
        ("relaxed send wait arrive wait receive", "may not have started"),
        ("relaxed wait send", "may have exited"),
        ("relaxed wait send barrier receive", "racing read .* write by block 3, thread 0"),
        ("relaxed wait send relaxed wait receive", "racing read"),
        ("relaxed wait send arrive receive wait", "racing read"),
        ("relaxed wait arrive send wait receive", "racing read"),
        ("relaxed wait send arrive wait receive barrier send", "racing write .* read by block 1"),
        ("relaxed wait stray", "outside its cluster"),
        ("wait", "without arriving"),
        ("arrive arrive", "arrives twice"),
        ("some", "misses a barrier that others of its cluster reach"),
    ],
)
def test_planted_fault(steps, report):
    with pytest.raises(KernelFault, match=f"k, block [02], thread 0: .*{report}"):
        pass_around(steps)


def test_grid_must_be_whole_clusters():
    with pytest.raises(KernelFault, match="6 blocks do not form clusters of 4"):
        pass_around("", blocks=6)
