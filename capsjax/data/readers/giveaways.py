"""Columns of a table's inputs that may give the answer away: an ID, or a target in any form."""

import itertools
import re
from collections.abc import Hashable, Iterable, Sequence

from capsjax.data.frames import family_of
from capsjax.data.groups import is_person_heading
from capsjax.data.readers.cells import key_of

_ID = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$")
_ROWS_A_CLASS = 10  # with fewer, a column may follow the label by chance
_ROWS_OF_A_COUNTER = 20  # with fewer, measurements may all differ by chance


def giveaways(
    columns: Iterable[tuple[str, Sequence[str]]], labels: Sequence[Hashable], targets: Iterable[str]
) -> list[str]:
    """The headings of such `columns`. `targets` are the labels' own headings."""
    families, classes = {family_of(x) for x in targets if family_of(x) != x}, len({*labels})

    def tells(heading: str, cells: Sequence[str]) -> bool:
        is_named = _ID.search(heading) or is_person_heading(key_of(heading))
        if is_named or family_of(heading) in families or _counts_rows(cells):
            return True
        if len({*cells}) < 2 or len(labels) < _ROWS_A_CLASS * classes:
            return len({*cells}) > _ROWS_A_CLASS and [*cells] == [*labels]
        return len({*zip(labels, cells, strict=False)}) == classes

    return [heading for heading, cells in columns if tells(heading, cells)]


def _counts_rows(cells: Sequence[str]) -> bool:
    """Whether they are distinct whole numbers that rise, or leave few gaps, as IDs do."""
    if len({*cells}) < max(len(cells), _ROWS_OF_A_COUNTER) or not all(map(str.isdecimal, cells)):
        return False
    numbers = [*map(int, cells)]
    is_dense = max(numbers) - min(numbers) < 1.5 * len(numbers)
    return is_dense or all(x < y for x, y in itertools.pairwise(numbers))
