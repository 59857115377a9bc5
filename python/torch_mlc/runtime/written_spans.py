"""Whether a call's written arguments overlap any other, told from the few addresses that move."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from operator import not_


class WrittenSpans:
    """`lengths` has the bytes of each tensor argument, by its slot, and `fixed` the addresses of
    those that stay put. Written ones that move, such as a cache, seldom do so at every call."""

    def __init__(
        self, lengths: Mapping[int, int], fixed: Mapping[int, int], written: Collection[int]
    ) -> None:
        moving = [slot for slot in lengths if slot not in fixed]
        self._is_written = [slot in written for slot in moving]
        self._is_read = [*map(not_, self._is_written)]
        self._written_lengths = [lengths[slot] for slot in moving if slot in written]
        self._read_lengths = [lengths[slot] for slot in moving if slot not in written]
        self._fixed_written = [(at, lengths[slot]) for slot, at in fixed.items() if slot in written]
        self._fixed_read = [
            (at, lengths[slot]) for slot, at in fixed.items() if slot not in written
        ]
        self._written_at: list[int] = []
        self._bounds: list[int] = []
        self._are_others_apart: bool | None = None

    def are_apart(self, moving: Sequence[int]) -> bool:
        """Given the other addresses, in order. False too if a written one has just moved."""
        written_at = [*compress(moving, self._is_written)]
        if written_at != self._written_at:
            self._written_at, self._are_others_apart = written_at, None
            return False
        if self._are_others_apart is None:
            spans = [*self._fixed_written, *zip(written_at, self._written_lengths, strict=True)]
            self._bounds = [end for at, length in sorted(spans) for end in (at, at + length)]
            self._are_others_apart = self._bounds == sorted(self._bounds) and all(
                self._is_clear(*span) for span in self._fixed_read
            )
        read_at = compress(moving, self._is_read)
        return self._are_others_apart and all(map(self._is_clear, read_at, self._read_lengths))

    def _is_clear(self, address: int, length: int) -> bool:
        passed = bisect_right(self._bounds, address)
        return passed % 2 == 0 and bisect_left(self._bounds, address + length) <= passed
