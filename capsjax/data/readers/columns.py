"""What a table's columns say of each row: its label, its split and its group."""

import itertools
import re
from collections import Counter

import numpy as np

from capsjax.config.schema import CLASS_TASKS, NONE, RECONSTRUCTION, REGRESSION
from capsjax.data.classes import NO_VALUE, NUMBER, marked_labels, plain_label
from capsjax.data.frames import family_of
from capsjax.data.groups import (
    FRACTION,
    divides,
    group_column,
    group_name,
    is_group_heading,
    is_owner_heading,
    is_person_heading,
)
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import key_of
from capsjax.data.readers.inputs import ID
from capsjax.data.readers.sheets import HEADINGS, Sheet, is_row_number
from capsjax.data.source import ANY, Label, Request, name_splits, split_of
from capsjax.data.targets import is_numeric
from capsjax.data.viewpoints import View, angle_of
from capsjax.errors import CapsjaxError, first_few

_MOST_SPLITS = 20  # a column of numbers with more values is a measurement, whatever its heading
_WORDS_IN_ID = "acid|paid|valid|fluid|liquid|solid|humid|hybrid|lipid|covid|thyroid|steroid|opioid"
_ENDS_LIKE_AN_ID = re.compile(rf"((?<![A-Za-z])|(?=[A-Z]))(?i:{_WORDS_IN_ID})$")
_WEAK_LABELS = ("category", "target")  # either may be the label, or some other trait
_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), 1),
    **dict.fromkeys(("0", "false", "no", "n", ""), 0),
    **dict.fromkeys(
        ("-1", "?", "u", "uncertain", "unsure", "unknown", "maybe", "na", "n/a", "nan"), -1
    ),
}


class Columns:
    """Gives each column its role. `spare` holds the cells of the columns that have none yet."""

    def __init__(self, sheet: Sheet, config: Request) -> None:
        self._sheet, self._config = sheet, config
        # In a long run of numbered value columns, only the outer ones can have another role.
        values = [at for at in sheet.inputs[2:-1] if re.search(r"\d$", sheet.headings[at])]
        taken = set(values if len(sheet.inputs) > 1 else sheet.inputs)
        columns = {at: sheet.column(at) for at in range(len(sheet.headings)) if at not in taken}
        self.spare = {
            at: cells
            for at, cells in columns.items()
            if any(cells) and (self._is_person(at) or not is_row_number(cells))
        }
        self.values = [at for at in sheet.inputs if at in taken or at in self.spare]
        self.label_heading, self.notes, self.task = config.label_column, [], config.task
        self.target_names: tuple[str, ...] = ()
        self.is_label_guessed, self.group_heading = False, ""
        named = [x for x in (config.split_column, config.group_column) if x not in ("", NONE)]
        self._reserved = {sheet.find(heading) for heading in named}

    def _is_group(self, at: int) -> bool:
        return bool(is_group_heading(key_of(self._sheet.headings[at])))

    def _is_person(self, at: int) -> bool:
        return bool(is_person_heading(key_of(self._sheet.headings[at])))

    def _take(self, at: int) -> list[str]:
        self.spare.pop(at, None)
        self.values = [x for x in self.values if x != at]
        return self._sheet.column(at)

    def splits(self) -> list[str | None] | None:
        """Each row's split, or None for a row left out. None if no column gives splits."""
        sheet, given = self._sheet, self._config.split_column
        label = sheet.find(self._config.label_column, *HEADINGS["label"])
        found = [at for at in self.spare if at != label and self._states_splits(at)]
        if given == NONE or not (given or found):
            for at in found:
                self._take(at)
            return None
        is_plain = bool(found) and key_of(sheet.headings[found[0]]) in HEADINGS["split"]
        if not (given or is_plain or _are_alike([self.spare[at] for at in found])):
            raise Unclear(
                f"Several columns of {sheet.path} state splits. To use them all, join them in one "
                "column of train, val and test.",
                {f"{sheet.headings[x]} alone": {"split_column": sheet.headings[x]} for x in found},
            )
        at = sheet.require(given, "split_column") if given else found[0]
        for other in {*found} & {*self.values} - {at}:  # they are no inputs either
            self._take(other)
        splits, notes = stated_splits(self._take(at), sheet.headings[at], sheet.path, bool(given))
        self.notes += notes
        return splits

    def _states_splits(self, at: int) -> bool:
        heading, names = self._sheet.headings[at], set(self.spare[at])
        if len(names) > _MOST_SPLITS and is_numeric(names):
            return False
        if key_of(heading) in HEADINGS["split"] or (
            _flagged(heading) and _marks(names) is not None
        ):
            return len(names) > 1 or all(map(split_of, names))
        spoken = len(names) <= 6 and {split_of(name) for name in names} - {None}
        return bool(spoken) and len(spoken) > 1

    def labels(self) -> list[Label | None] | None:
        """Each row's label, or None if no column could hold labels."""
        sheet, given = self._sheet, self._config.label_column
        if self.task == RECONSTRUCTION and sheet.names_files:
            return [ANY] * len(sheet.lines)
        if given == NONE:
            return None
        at = sheet.find(given) if given else sheet.find(*HEADINGS["label"])
        if given and at is None:
            return self._several(
                [sheet.require(x.strip(), "label_column") for x in given.split(",")]
            )
        weak = [x for x in map(sheet.find, _WEAK_LABELS) if x in self.spare and x is not None]
        if not given and at in weak and not _are_alike([self.spare[x] for x in weak]):
            raise self._which_label(weak, [])
        if at is None:
            are_numbers = self.task not in ("", RECONSTRUCTION, *CLASS_TASKS)
            spare = self.measurements() if are_numbers else self._candidates()
            marked = [x for x in spare if _marks(self.spare[x]) is not None and not are_numbers]
            named = [x for x in marked if not self._is_group(x)]
            if len(named) < 2 or not all(map(self._is_person, {*marked} - {*named})):
                marked = named  # but beside other classes' columns, "person" is a class too
            if len(spare) > 1 and spare == marked and not self._one_hot(marked):
                self.label_heading = ",".join(sheet.headings[x] for x in marked)
                self.notes.append(f"The classes of {sheet.path} are {self.label_heading}.")
                return self._marked(marked)
            if len(spare) == 1 and self._is_group(spare[0]):
                spare = []
            if len(spare) > 1 or (spare and not self.task and self._has_fractions(but=spare[0])):
                raise self._which_label(spare, marked)
            if not spare:
                return [ANY] * len(sheet.lines) if self.task == RECONSTRUCTION else None
            at, self.is_label_guessed = spare[0], True
            self.notes.append(f"The column {sheet.headings[at]!r} of {sheet.path} is the label.")
        self.label_heading, cells = sheet.headings[at], self._take(at)
        self.target_names = (self.label_heading,)
        is_listed = self._config.label_separator == ","  # then 1,0 is two labels, not a decimal
        plain = {x: x if is_listed else plain_label(x) for x in set(cells)}
        if self._config.unknown_labels in ("negative", "positive"):
            plain |= _settled(plain, int(self._config.unknown_labels == "positive"))
        return [plain[cell] for cell in cells]

    def measurements(self) -> list[int]:
        """Columns of numbers that are not known to be something else."""
        headings = self._sheet.headings
        families = list(map(family_of, headings))
        return [
            at
            for at, cells in self.spare.items()
            if len(set(cells)) > 1
            and _mostly_numbers({*cells})
            and not (at in self._reserved or self._is_group(at))
            and not (at in self.values and families.count(families[at]) > 1)
        ]

    def _has_fractions(self, but: int) -> bool:
        """Whether another column that is no input could be a regression's target."""
        cells = {x for at in {*self.measurements()} - {but, *self.values} for x in self.spare[at]}
        return any(NUMBER.fullmatch(x) and {*plain_label(x)} & {*".,"} for x in cells)

    def _several(self, columns: list[int]) -> list[Label | None]:
        """Labels from several columns, each holding one class's marks or one regression target."""
        cells = [self._sheet.column(at) for at in columns]
        if not self.task and all(len({*x}) > 4 and is_numeric({*x}) for x in cells):
            self.task = REGRESSION
        if self.task in ("", *CLASS_TASKS):
            return self._marked(columns)
        self.target_names = tuple(self._sheet.headings[at] for at in columns)
        return list(zip(*map(self._take, columns), strict=True))

    def _candidates(self) -> list[int]:
        """Columns whose cells recur, as labels do, and that are not known to be something else."""
        found = []
        for at, cells in self.spare.items():
            names = {*map(plain_label, set(cells))}
            # A column "person" may mark a class, and a column "group" may name a diagnosis.
            are_words = len(names) <= 9 and not any(map(str.isdigit, "".join(names)))
            is_other = at in self._reserved or (
                self._is_group(at) and not (are_words or _marks(names))
            )
            is_value = at in self.values and len(self.values) > 1
            if is_value and (len(names) < 2 or not all(re.fullmatch(r"-?\d+", x) for x in names)):
                continue
            if not is_other and len(names) <= max(9, len(cells) * (0.5 if is_value else 0.9)):
                found.append(at)
        if len(self.values) > 1:  # a distinct heading or text cells set a label apart from values
            families = list(map(family_of, self._sheet.headings))
            apart = [x for x in found if x not in self.values or families.count(families[x]) == 1]
            return apart or [x for x in found if x in (self.values[0], self.values[-1])]
        return found

    def _one_hot(self, marked: list[int]) -> list[int]:
        """The one-hot columns, if dropping one column (such as sex) leaves one class per row."""
        ones = np.array([_marks(self.spare[at]) for at in marked]) == 1
        odd = [
            at
            for at, x in zip(marked, ones, strict=True)
            if x.any() and (ones.sum(0) - x == 1).all()
        ]
        return [at for at in marked if at != odd[0]] if odd and len(marked) > 2 else []

    def _which_label(self, spare: list[int], marked: list[int]) -> Unclear:
        headings, readings = self._sheet.headings, {}
        if listed := ",".join(headings[at] for at in self._one_hot(marked)):
            readings[f"{listed} alone"] = {"label_column": listed}
        if len(marked) > 1:
            listed = ",".join(headings[at] for at in marked)
            readings["a class in each column of marks"] = {"label_column": listed}
        if self.task == REGRESSION:
            readings["all those numbers"] = {"label_column": ",".join(headings[x] for x in spare)}
        spare = [at for at in spare if at not in marked or len(marked) < 4]
        # Measurements come last.
        for at in sorted(spare, key=lambda at: bool(re.fullmatch(r"[-\d.]*", self.spare[at][0]))):
            examples = first_few(dict.fromkeys(self.spare[at]), 2)
            readings[f"the column {headings[at]} ({examples})"] = {"label_column": headings[at]}
        for at in () if self.task else sorted({*self.measurements()} - {*spare, *marked}):
            readings[f"predicting {headings[at]}"] = {
                "label_column": headings[at],
                "task": REGRESSION,
            }
        cause = (
            f"{self._sheet.path} has no heading 'label'{self._sheet.listed}. Which is the label?"
        )
        return Unclear(cause, readings)

    def _marked(self, columns: list[int]) -> list[Label | None]:
        sheet, marks = self._sheet, []
        for at in columns:
            if (found := _marks(cells := self._take(at))) is None:
                row = next(row for row, cell in enumerate(cells) if _marks([cell]) is None)
                raise CapsjaxError(
                    f"{sheet.path}, line {sheet.lines[row]} has {cells[row]!r} in a class's "
                    "column, which takes 1 or 0, or yes or no."
                )
            marks.append(found)
        names = [plain_label(sheet.headings[at]) for at in columns]
        return marked_labels(np.array(marks).T, names, self._config, sheet.path)

    def _may_group(self, at: int) -> bool:
        """Rules out measurements such as "uric acid", and a "Group" of yes and no."""
        heading, cells = self._sheet.headings[at], {*self.spare[at]}
        if key_of(heading) == "group" and _marks(cells):
            return False
        if ID.search(heading) or self._is_group(at) or not key_of(heading).endswith("id"):
            return True
        return not (_ENDS_LIKE_AN_ID.search(heading) or any(map(FRACTION.fullmatch, cells)))

    def groups(self, labels: list[Label | None] | None) -> list[str | None]:
        sheet, given = self._sheet, self._config.group_column
        if given in ("", NONE):
            columns = {
                key_of(sheet.headings[x]): self.spare[x] for x in self.spare if self._may_group(x)
            }
            if sheet.names_files:  # with several for one image, they are its annotators
                files = sheet.column(sheet.inputs[0])
                for heading in [*filter(is_owner_heading, columns)]:
                    if divides(columns[heading], files):
                        del columns[heading]
            given = group_column(columns, labels or [None] * len(sheet.lines), may_ask=not given)
        if given is None:
            return []
        self.group_heading, cells = given, self._take(sheet.require(given, "group_column"))
        if is_person_heading(key_of(given)) and _names_once(cells):
            for at in range(1, len(cells)):
                cells[at] = cells[at] or cells[at - 1]
        names = {x: group_name(key_of(given), plain_label(x)) for x in {*cells}}
        return [None if NO_VALUE.fullmatch(cell) else names[cell] for cell in cells]

    def views(self) -> dict[int, View]:
        """Each line's viewpoint. It is empty if no spare column has a viewpoint's heading."""
        angles = {angle_of(key_of(self._sheet.headings[at])): x for at, x in self.spare.items()}
        named = {angle: cells for angle, cells in angles.items() if angle}
        rows = zip(self._sheet.lines, *named.values(), strict=True) if named else ()
        return {line: dict(zip(named, cells, strict=True)) for line, *cells in rows}


def stated_splits(
    cells: list[str], heading: str, source: object, is_given: bool
) -> tuple[list[str | None], list[str]]:
    """Each example's split, or None if it has none, and notes on any split that was guessed."""
    if (marks := _marks(cells)) is not None and (split := _flagged(heading)):
        other = "test" if split == "train" else "train"
        cells = [split if mark == 1 else other for mark in marks]
        is_clear = key_of(heading).startswith("is")
    else:
        is_clear = all(map(split_of, set(cells)))
    if not is_given and not is_clear:
        odd = [f"in example {at}, {x!r}" for at, x in enumerate(cells, 1) if not split_of(x)]
        doubt = f", but {odd[0]} is not train, val or test" if odd else ""
        raise Unclear(
            f"The column {heading!r} of {source} may state splits{doubt}. Other names fill the "
            "lacking splits by size, or are left out.",
            {"its splits": {"split_column": heading}, "no stated splits": {"split_column": NONE}},
        )
    names, notes = name_splits(Counter(cells))
    return [names.get(cell) for cell in cells], notes


def _are_alike(columns: list[list[str]]) -> bool:
    """Whether the columns give the same classes, perhaps under other names."""
    return {len({*cells}) for cells in columns} == {len({*zip(*columns, strict=True)})}


def _marks(cells: list[str] | set[str]) -> list[int] | None:
    known = {cell: _MARKS.get(plain_label(cell).lower()) for cell in set(cells)}
    return None if None in known.values() else [known[cell] or 0 for cell in cells]


def _settled(labels: dict[str, str], unsure: int) -> dict[str, str]:
    """For a column of yes and no, the labels of its blank cells and of its unsure ones."""
    marks = dict(zip(labels, _marks([*labels]) or (), strict=False))
    if not {0, 1} <= {*marks.values()}:  # as in a test table that has no labels
        return {}
    names = {0: "0"} | {mark: labels[cell] for cell, mark in marks.items() if cell}
    return {x: names[unsure if x else 0] for x, mark in marks.items() if mark < 0 or not x}


def _flagged(heading: str) -> str | None:
    """The split of a heading such as is_valid."""
    return split_of(heading) if re.match("(?i)is|[a-z]+$", heading) else None


def _names_once(cells: list[str]) -> bool:
    """Whether each name heads a run of blanks, as merged cells do once they are saved as text."""
    names = [*filter(None, cells)]
    runs = sum(bool(above) and not cell for above, cell in itertools.pairwise(cells))
    return bool(cells[0]) and len({*names}) == len(names) < 2 * runs


def _mostly_numbers(cells: set[str]) -> bool:
    """A bad cell must not hide its column, or another would be taken unasked."""
    return is_numeric(cells) or 2 * sum(is_numeric({cell}) for cell in cells) > len(cells)
