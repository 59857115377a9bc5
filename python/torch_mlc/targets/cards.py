"""NVIDIA's architectures, each with a card that stands for it where no real one is at hand."""

from typing import NamedTuple

OLDEST = 80


class Card(NamedTuple):
    """What a driver tells of a GPU."""

    capability: int
    """90 for `sm_90`."""
    processors: int
    shared_memory_bytes: int
    """The most that one block can have."""
    cache_bytes: int
    memory_bytes: int
    """The peak bandwidth, for each cycle of an SM."""
    cuda: int | None = None
    """The newest major release whose cubins the driver loads, if there is a driver."""


class Architecture(NamedTuple):
    chip: str
    """The "a" suffix unlocks instructions, such as `wgmma`, that no other architecture has."""
    ptx: int
    mma_macs: int
    typical: Card


def _row(
    chip: str, ptx: int, mma_macs: int, processors: int, shared_kib: int, l2_mib: int, memory: int
) -> Architecture:
    card = Card(int(chip.strip("sm_a")), processors, shared_kib << 10, l2_mib << 20, memory)
    return Architecture(chip, ptx, mma_macs, card)


ARCHITECTURES = {
    row.typical.capability: row
    for row in (
        _row("sm_80", 86, 512, 108, 163, 40, 1446),  # A100
        _row("sm_86", 86, 192, 82, 99, 6, 552),  # RTX 3090
        _row("sm_87", 86, 512, 16, 163, 4, 158),  # Jetson AGX Orin
        _row("sm_89", 86, 192, 128, 99, 72, 400),  # RTX 4090
        _row("sm_90a", 86, 512, 132, 227, 50, 2424),  # H200, with an H100's cache
        _row("sm_100a", 86, 512, 148, 227, 126, 4070),  # B200
        _row("sm_103a", 88, 512, 148, 227, 126, 4070),  # B300
        _row("sm_110a", 90, 512, 20, 227, 32, 173),  # Jetson Thor
        _row("sm_120a", 87, 192, 170, 99, 96, 744),  # RTX 5090
        _row("sm_121a", 88, 192, 48, 99, 24, 110),  # DGX Spark
    )
}

PORTABLE = ARCHITECTURES[86]._replace(chip="sm_80")
"""For any other: the oldest instructions, within the least shared memory."""
