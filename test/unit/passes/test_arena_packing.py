import itertools
import random

from torch_mlc.passes.fusion.arena_packing import Lifetime, pack


def test_buffers_that_are_alive_together_never_overlap():
    rng = random.Random(0)
    starts = [rng.randrange(100) for _ in range(400)]
    buffers = [Lifetime(rng.choice((4, 999, 70_000)), n, n + rng.randrange(80)) for n in starts]
    offsets = pack(buffers)
    for a, b in itertools.combinations(buffers, 2):
        meet = a.first <= b.last and b.first <= a.last
        assert not (meet and offsets[a] < offsets[b] + b.size and offsets[b] < offsets[a] + a.size)
