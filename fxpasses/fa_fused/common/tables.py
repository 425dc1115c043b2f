"""Prints rows as a table, with equal rows of numbered layers folded into one."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Sequence

Row = tuple[str, ...]


def table(rows: Sequence[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def folded(rows: Iterable[Row]) -> list[Row]:
    """The first cell is a layer's name. ``layers.0`` to ``layers.29`` become ``layers.0-29``."""
    counts = collections.Counter(rows)
    rows = [(name if n == 1 else f"{name} (x{n})", *rest) for (name, *rest), n in counts.items()]
    most_numbers = max(len(re.findall(r"\d+", name)) for name, *_ in counts)
    return min((_folded_at(rows, index) for index in range(most_numbers + 1)), key=len)


def _folded_at(rows: list[Row], index: int) -> list[Row]:
    """Folds the rows that differ only in the ``index``-th number of their name."""
    groups = collections.defaultdict(list)
    for name, *rest in rows:
        numbers = list(re.finditer(r"(?<![\dx])\d+", name))
        start, stop = numbers[index].span() if index < len(numbers) else (0, 0)
        groups[(name[:start], name[stop:], *rest)].append(name[start:stop])
    return [
        (before + _ranges(numbers) + after, *rest)
        for (before, after, *rest), numbers in groups.items()
    ]


def _ranges(texts: list[str]) -> str:
    if len(texts) == 1:
        return texts[0]
    numbers = sorted(map(int, texts))
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{numbers[0]},{numbers[1]},..,{numbers[-1]}"
    starts = [n for n in numbers if n - 1 not in numbers]
    stops = [n for n in numbers if n + 1 not in numbers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))
