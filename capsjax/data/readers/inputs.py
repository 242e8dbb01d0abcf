"""Which of a table's columns of values the network sees, and as which channels."""

import itertools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence

from capsjax.data.classes import NUMBER
from capsjax.data.frames import TRUTHS, are_features, family_of
from capsjax.data.groups import is_person_heading
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import LEAST_VALUES, key_of
from capsjax.data.readers.sheets import Sheet, fits, leaving_out
from capsjax.data.source import Request
from capsjax.data.targets import is_numeric
from capsjax.errors import first_few

Cells = Sequence[Hashable]

ID = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$")
_FORMATTED = re.compile(r"[-−+($€£ ]*\d+([\s,.']\d{3})*([.,]\d*)?[-)%€ ]*")  # as (1 200) or 4%
_LEAST_LENGTH = 4  # the fewest columns that make a channel
_SAMPLE = 1000  # enough rows to rule most columns out quickly
_ROWS_A_CLASS = 10  # with fewer, a column may follow the label by chance
_ROWS_OF_A_COUNTER = 20  # with fewer, measurements may all differ by chance


def channels_of(
    sheet: Sheet, values: list[int], spare: Mapping[int, list[str]], config: Request
) -> list[list[int]]:
    """The input columns, by channel: x1, x2, ..., y1, y2, ... are two, and "age" is dropped.

    `values` and `spare` are the columns of numbers, and all columns, that have no other role.
    """
    headings, families, listed = sheet.headings, {}, _listed(config)
    for at in values:
        families.setdefault(family_of(headings[at]), []).append(at)
    channels = [columns for columns in families.values() if len(columns) >= _LEAST_LENGTH]
    rest = len(values) - (length := sum(map(len, channels)))
    if not rest or not (listed or length <= rest or length < LEAST_VALUES):
        if config.axes and len(channels) > 1:  # it says what the columns' order means
            return [sorted(itertools.chain(*channels))]
        return [_in_order(columns, headings) for columns in channels]
    are_apart = config.allows_features and are_features([headings[at] for at in values])
    if sheet.has_lists or not are_apart:
        return [values]
    others = spare.keys() - sheet.inputs if {*listed} <= {"*"} else ()
    worded = [x for x in others if _is_worded(spare[x]) and not _is_left_out(headings[x], config)]
    return [[at] for at in sorted([*values, *worded])]


def _listed(config: Request) -> list[str]:
    return [x for x in map(str.strip, config.path_column.split(",")) if x and x[0] != "!"]


def _is_left_out(heading: str, config: Request) -> bool:
    terms = map(str.strip, config.path_column.split(","))
    return any(x.startswith("!") and fits(x, heading) for x in terms)


def _is_worded(cells: list[str]) -> bool:
    """Whether it holds yes and no, or numbers of which some need mending."""
    numbers = sum(bool(_FORMATTED.fullmatch(x) or NUMBER.fullmatch(x)) for x in cells)
    is_faulty = 2 * numbers > len(cells) and not is_numeric({*cells})
    return is_faulty or {*map(str.lower, cells)} <= TRUTHS.keys()


def _in_order(columns: list[int], headings: list[str]) -> list[int]:
    """Undoes a sorting of the headings as text, which gives t1, t10, t11, t2."""
    names = [headings[at] for at in columns]
    if names != sorted(names) or not all(re.fullmatch(r"\D*\d+\D*", name) for name in names):
        return columns
    return sorted(columns, key=lambda at: int(re.sub(r"\D", "", headings[at])))


def check_inputs(
    sheet: Sheet,
    channels: list[list[int]],
    unused: Sequence[str],
    labels: Cells,
    targets: Sequence[str],
    config: Request,
) -> None:
    """Asks about inputs that may give the answer away, unless the user has listed the inputs."""
    if _listed(config):
        return
    main = max(channels, key=len)
    kin, *others = {family_of(sheet.headings[at]) for at in main}
    main = main if len(main) > 1 and not others else ()
    ids = [x for x in unused if ID.search(x) and not _is_left_out(x, config)]
    if main and kin and ids and kin in map(family_of, targets):
        raise Unclear(
            f"The numbers in {sheet.path} are named like its target. If {ids[0]} names images, set "
            "data.image_dir to their folder.",
            {"those numbers as the inputs": {"path_column": leaving_out(ids, config.path_column)}},
        )
    apart = sorted({*itertools.chain(*channels)} - {*main})
    if found := giveaways(((sheet.headings[x], sheet.column(x)) for x in apart), labels, targets):
        without = leaving_out(found, config.path_column)
        raise Unclear(
            f"{sheet.path} seems to hold an ID or a target in {first_few(found)}, which the "
            "network should not see.",
            {
                "the other columns as inputs": {"path_column": without},
                "all as inputs": {"path_column": "*"},
            },
        )


def giveaways(
    columns: Iterable[tuple[str, Cells]], labels: Cells, targets: Iterable[str]
) -> list[str]:
    """The headings of those `columns` that hold an ID, or the `targets` in another form."""
    families, classes = {family_of(x) for x in targets if family_of(x) != x}, len({*labels})

    def follows_labels(cells: Cells) -> bool:
        distinct = len({*cells[:_SAMPLE]})
        if len(labels) < _ROWS_A_CLASS * classes:
            return distinct > _ROWS_A_CLASS and cells == labels
        pairs = zip(labels, cells, strict=False)
        return distinct <= classes == len({*pairs}) and len({*cells}) > 1

    def is_named(heading: str) -> bool:
        is_id = ID.search(heading) or is_person_heading(key_of(heading))
        return bool(is_id) or family_of(heading) in families

    return [
        x for x, cells in columns if is_named(x) or _counts_rows(cells) or follows_labels(cells)
    ]


def _counts_rows(cells: Cells) -> bool:
    """Whether they are distinct whole numbers that rise, or leave few gaps, as IDs do."""
    if len(cells) < _ROWS_OF_A_COUNTER or not all(str(x).isdecimal() for x in cells):
        return False
    numbers = [int(str(x)) for x in cells]
    is_dense = max(numbers) - min(numbers) < 1.5 * len(numbers)
    return len({*numbers}) == len(numbers) and (is_dense or numbers == sorted(numbers))
