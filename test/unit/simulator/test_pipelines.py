"""A matmul whose roles meet at a ring of stages. It runs clean, and then with one fault planted.

A fault must show whichever role comes first in the kernel, which is the one that runs first.
"""

import re
from dataclasses import dataclass, replace

import pytest
import torch
from matrix_kernels import Writer, from_fragments, tensor_map
from test_matrix_instructions import PROXY_FENCE

from torch_mlc.runtime.simulated import load_on_simulator
from torch_mlc.simulator.threads import KernelFault

TILES, STEPS, STAGES, CLUSTERS = 5, 3, 2, 2
STAGE = 128 * 16  # 64 rows of the left operand, then the right one's, of which 8 are used.
FULL, EMPTY, TURN = 0, STAGES, 2 * STAGES
MATRICES = dict.fromkeys(("lhs_matrix", "rhs_matrix"), "#mlc.matrix<32, 16, 256, false>")


@dataclass(frozen=True)
class Pipeline:
    """Each cluster takes every other tile, so they differ in trips. Its blocks share the copying,
    and all compute the whole tile."""

    fill: str = "box"
    multiply: str = "wgmma"
    teams: int = 1
    cluster: int = 1
    producer_first: bool = True
    fault: str = ""

    def run(self):
        torch.manual_seed(0)
        data = torch.randint(-4, 5, (TILES, STEPS, 128, 16)).bfloat16()
        k = Roles(self, data, torch.zeros(self.cluster, TILES, 512)).k
        load_on_simulator(k.build("sim"), torch.device("cpu"))(())(k.tensors)
        expected = (data[:, :, :64].float() @ data[:, :, 64:72].float().mT).sum(1).view(-1, 8)
        assert from_fragments(k.tensors[-1], 8).equal(expected.repeat(self.cluster, 1))


class Roles:
    def __init__(self, shape, data, out):
        self.shape, self.fault, consumers = shape, shape.fault, 128 * shape.teams
        blocks, cluster = CLUSTERS * shape.cluster, shape.cluster
        k = self.k = Writer(data, out, threads=consumers + 128, blocks=blocks, cluster=cluster)
        fillers = 1 if shape.fill == "box" else 128
        releases = 4 * cluster + {"counts too many": 1, "counts too few": -1}.get(self.fault, 0)
        self.barriers = k.barriers(*[fillers] * STAGES, *[releases] * STAGES, 4, 4)
        self.ring, self.rank = k.shared(STAGES * STAGE, "bf16"), k.block % cluster
        self.first, self.own, self.lane = k.block // cluster, k.thread % 128, k.thread % 32
        self.tiles = (k.index(TILES + CLUSTERS - 1) - self.first) // CLUSTERS
        roles = [(k.thread > consumers - 1, self.produce), (k.thread < consumers, self.consume)]
        for condition, role in roles if shape.producer_first else roles[::-1]:
            with k.when(condition):
                role()
        if cluster > 1 and self.fault != "no last meeting":
            k.meet()

    def wait(self, barrier, parity, *, unless):
        if self.fault != unless:
            self.k.mlc("barrier_wait", self.barriers, barrier, parity % 2)

    def emit(self, line, *, unless):
        if self.fault != unless:
            self.k.emit(line)

    def meet_in_warp(self):
        self.emit(f"nvvm.bar.warp.sync {self.k.constant(-1, 'i32')} : i32", unless="no warp sync")

    def produce(self):
        k = self.k
        self.emit("nvvm.setmaxregister decrease 40", unless="keeps registers")
        extra = {"fills one more": 1, "fills one less": -1}.get(self.fault, 0)
        with k.when(self.own < (1 if self.shape.fill == "box" else 128)):
            k.loop(self.tiles * STEPS + extra, self.fill)

    def fill(self, trip):
        k, stage, source = self.k, trip % STAGES, self.k.arguments[0]
        row = ((trip // STEPS * CLUSTERS + self.first) % TILES * STEPS + trip % STEPS) * 128
        parity = trip // STAGES + int(self.fault != "wrong parity")
        self.wait(stage + EMPTY, parity, unless="no wait for room")
        if self.shape.fill == "box":
            return self.fill_by_box(stage, row)
        if self.fault == "arrives before storing":
            k.arrive(self.barriers, stage)
        for half in range(2):
            origin, index = (row + self.own) * 16 + 8 * half, self.place(stage, self.own, half)
            if self.shape.fill == "async":
                k.mlc("copy_async", source, origin, self.ring, index, self.own < 128)
            else:
                k.store(k.load(source, origin, 8), self.ring, index)
        if self.shape.fill == "store" or self.fault == "fences too soon":
            self.emit(PROXY_FENCE, unless="no proxy fence")
        if self.shape.fill == "async" and self.fault != "arrives before landing":
            k.mlc("barrier_arrive_after_copies", self.barriers, stage)
        elif self.fault != "arrives before storing":
            k.arrive(self.barriers, stage)

    def fill_by_box(self, stage, row):
        k, share = self.k, 128 // self.shape.cluster
        if self.fault == "fences in the producer":
            k.emit(PROXY_FENCE)
        error = {"announces more": 16, "announces less": -16}.get(self.fault, 0)
        k.arrive(self.barriers, stage, expecting=2 * STAGE + error)
        place = self.ring, stage * STAGE + self.rank * share * 16, self.barriers, stage
        tensor, both = tensor_map(k.tensors[0].view(-1, 16), (share, 16)), 3 * (share < 128)
        origin = [0, row + self.rank * share]
        k.mlc("copy_box", k.arguments[0], *place, origin, tensor=tensor, multicast=both)

    def place(self, stage, row, half):
        return stage * STAGE + row * 16 + (row // 4 + half) % 2 * 8

    def consume(self):
        k, teams = self.k, self.shape.teams
        team = k.thread // 128
        k.emit(f"nvvm.setmaxregister increase {232 if teams == 2 else 256}")
        k.loop((self.tiles + (teams - 1) - team) // teams, lambda turn: self.tile(team, turn))

    def tile(self, team, turn):
        k, teams = self.k, self.shape.teams
        number = turn * teams + team
        if teams == 2:
            self.wait(team + TURN, turn + team + 1, unless="no turns")
        sums = k.loop(STEPS, lambda step, sums: self.step(number * STEPS, step, sums), k.zeros(4))
        if teams == 2 and self.fault != "no turns":
            with k.when(self.lane.equals(0)):
                k.arrive(self.barriers, k.index(TURN + 1) - team)
        if self.shape.multiply == "wgmma":
            if self.fault != "no last wait":
                sums = k.mlc("warpgroup_wait", sums, result=sums.type)
            self.release(number * STEPS + (STEPS - 1))
        tile = self.rank * TILES + number * CLUSTERS + self.first
        k.store(sums, k.arguments[1], tile * 512 + self.own * 4)

    def step(self, first, step, sums):
        k, trip = self.k, first + step
        stage = trip % STAGES
        self.wait(stage + FULL, trip // STAGES, unless="no wait for data")
        if self.shape.multiply == "mma":
            if self.fault == "fences before reading":
                k.emit(PROXY_FENCE)
            sums = self.warp_product(stage, sums)
            if self.shape.fill == "box" and not self.fault.startswith("fences "):
                self.emit(PROXY_FENCE, unless="no proxy fence")
            self.meet_in_warp()
            self.release(trip)
            return sums
        if self.shape.fill == "async" and self.fault != "fences too soon":
            self.emit(PROXY_FENCE, unless="no proxy fence")
        sums = self.warpgroup_product(stage, sums)
        self.meet_in_warp()
        with k.when(step > 0):
            self.release(trip - 1)
        return sums

    def warp_product(self, stage, sums):
        k, lane = self.k, self.lane
        rows = (self.own // 32 * 16 + lane % 16, lane // 16), (lane % 8 + 64, lane // 8 % 2)
        left, right = (
            k.mlc("load_matrices", self.ring, self.place(stage, *row), result="vector<8xbf16>")
            for row in rows
        )
        return k.mlc("warp_mma", left, k.pick(right, right, range(4)), sums, result=sums.type)

    def warpgroup_product(self, stage, sums):
        k = self.k
        self.emit("nvvm.wgmma.fence.aligned", unless="no wgmma fence")
        operands = self.ring, stage * STAGE, self.ring, stage * STAGE + 1024, sums
        sums = k.mlc("warpgroup_mma", *operands, result=sums.type, **MATRICES)
        self.emit("nvvm.wgmma.commit.group.sync.aligned", unless="no commit")
        k.emit(f"nvvm.wgmma.wait.group.sync.aligned {1 + (self.fault == 'two in flight')}")
        return sums

    def release(self, trip):
        k, cluster = self.k, self.shape.cluster
        with k.when(self.lane < (32 if self.fault == "every lane arrives" else cluster)):
            rank = self.rank if self.fault == "releases only its own" else self.lane
            k.arrive(self.barriers, trip % STAGES + EMPTY, *[rank] * (cluster > 1))


BOXES, CHUNKS, STORES = Pipeline(), Pipeline("async"), Pipeline("store")
WARPS, TEAMS, CLUSTER = Pipeline("async", "mma"), Pipeline(teams=2), Pipeline(cluster=2)
READ_BOXES, SHARED_BOXES = Pipeline("box", "mma"), Pipeline("box", "mma", cluster=2)

either_order = pytest.mark.parametrize("producer_first", [True, False])


@either_order
@pytest.mark.parametrize(
    "shape",
    [BOXES, CHUNKS, STORES, WARPS, TEAMS, CLUSTER, Pipeline("box", "mma", teams=2, cluster=2)],
    ids=lambda shape: f"{shape.fill}-{shape.multiply}-{shape.teams}-{shape.cluster}",
)
def test_the_product_is_right_and_raises_no_alarm(shape, producer_first):
    replace(shape, producer_first=producer_first).run()


# An early read finds either nothing or an unordered write, depending on who ran first.
EARLY_READ = "(uninitialized|racing) read of element"
FAULTS = [
    (BOXES, "wrong parity", r"thread 128: deadlock: waits for phase 0 of .*\[2\].* 4 of 4 arr"),
    (BOXES, "counts too many", "deadlock: .* lacks 1 of 5 arrivals"),
    (BOXES, "fills one less", "deadlock: .* lacks 1 of 1 arrivals and 0 bytes"),
    (BOXES, "announces more", "deadlock: .* lacks 0 of 1 arrivals and 16 bytes"),
    (BOXES, "announces less", "thread 128: 16 more bytes than were announced"),
    (BOXES, "counts too few", "thread 96: too many arrivals at .*, which counts 3"),
    (BOXES, "every lane arrives", "thread 4: too many arrivals"),
    (BOXES, "no wait for room", "thread 128: too many arrivals .* end of its last phase"),
    (CHUNKS, "no wait for room", "racing write .* the copy_async by block 0, thread 128"),
    (BOXES, "no wait for data", EARLY_READ),
    (WARPS, "no wait for data", EARLY_READ),
    (WARPS, "arrives before landing", "racing read .* the copy_async by block 0, thread 128"),
    (STORES, "arrives before storing", "racing read .* the write by block 0, thread 128"),
    (BOXES, "two in flight", "thread 128: racing write .* the wgmma of block 0, warp 0"),
    (WARPS, "no warp sync", "racing write .* the read by block 0, thread 1$"),
    (BOXES, "no warp sync", "thread 1: may miss a phase"),
    (TEAMS, "no turns", "thread 128: (may take an earlier phase|(uninitialized|racing) read)"),
    (STORES, "no proxy fence", "racing read .* no fence.proxy.async orders it with the write"),
    (CHUNKS, "no proxy fence", "no fence.proxy.async orders it with the copy_async"),
    (CHUNKS, "fences too soon", "no fence.proxy.async orders it with the copy_async"),
    (READ_BOXES, "no proxy fence", "racing write .* no fence.proxy.async orders it with the read"),
    (READ_BOXES, "fences before reading", "no fence.proxy.async orders it with the read"),
    # A fence covers its own block's memory, and a multicast box lands in the other's too.
    (SHARED_BOXES, "fences in the producer", "no fence.proxy.async orders it with the read"),
    (BOXES, "no wgmma fence", "thread 0: no wgmma.fence"),
    (BOXES, "no commit", "racing write .* the wgmma of block 0"),
    (BOXES, "no last wait", "thread 0: 'vector.store' uses an accumulator that is in flight"),
    (BOXES, "fills one more", "thread 128: a block exits with a copy in flight"),
    (CHUNKS, "fills one more", "thread 128: its block exits with a copy in flight"),
    (CLUSTER, "no last meeting", "arrives at .* of block ., which may have exited"),
    (CLUSTER, "releases only its own", "more bytes than were announced at .* of block"),
    (TEAMS, "keeps registers", "thread 0: deadlock: setmaxregister 232 exceeds the register file"),
]


@either_order
@pytest.mark.parametrize(
    ("shape", "fault", "report"), FAULTS, ids=[f"{s.fill}, {fault}" for s, fault, _ in FAULTS]
)
def test_planted_fault(shape, fault, report, producer_first):
    with pytest.raises(KernelFault, match=report) as caught:
        replace(shape, fault=fault, producer_first=producer_first).run()
    assert re.match(r"k, block \d, thread \d+: ", str(caught.value))
