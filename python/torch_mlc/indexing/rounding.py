"""Rounding of plain integers."""


def ceil_div(size: int, part: int) -> int:
    return (size + part - 1) // part


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
