import itertools
import random

from torch_mlc.runtime.written_spans import WrittenSpans


def test_it_agrees_with_comparing_every_pair():
    draw, answers = random.Random(0), []
    for _ in range(1000):
        lengths = {slot: draw.randint(1, 4) for slot in range(5)}
        written, moving = draw.sample(range(5), 2), sorted(draw.sample(range(5), 2))
        fixed = {slot: draw.randrange(24) for slot in lengths if slot not in moving}
        spans = WrittenSpans(lengths, fixed, written)
        for _ in range(3):
            addresses = [draw.randrange(24) for _ in moving]
            starts = fixed | dict(zip(moving, addresses, strict=True))
            held = {slot: {*range(starts[slot], starts[slot] + lengths[slot])} for slot in lengths}
            pairs = itertools.product(written, lengths)
            answers.append(not any(a != b and held[a] & held[b] for a, b in pairs))
            assert spans.are_apart(addresses) <= answers[-1]
            assert spans.are_apart(addresses) == answers[-1]
    assert 300 < sum(answers) < 2700
