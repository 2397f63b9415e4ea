"""The cells of a workload's table, and its printing."""

from collections.abc import Sequence

Row = Sequence[str]


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(peer: float, ours: float) -> str:
    return f"{peer / ours:.2f}x"


def of_limit(limit_ms: float, ms: float) -> str:
    return f"{100 * limit_ms / ms:.0f}% reached"


def aim(title: str, found: str, is_met: bool) -> Row:
    return (f"aim: {title}", found, "met" if is_met else "missed", "", "", "")


def print_table(table: list[Row]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print(name.ljust(widths[0]), *padded, sep="   ")
