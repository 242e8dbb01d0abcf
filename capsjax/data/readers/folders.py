"""Images whose paths give their classes, and perhaps their splits and groups."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from capsjax.data.classes import ordered
from capsjax.data.images.finding import entries, is_folder, plain_name
from capsjax.data.questions import Unclear
from capsjax.data.readers.layouts import check_one_reading, folders_of, pattern_of, suggested_roles
from capsjax.data.readers.patterns import matcher
from capsjax.data.source import Listing, Source, name_splits, split_of
from capsjax.errors import CapsjaxError, first_few

_WRAPPER = re.compile("(?i)images?|imgs?|data|files|all")


def relative(root: Path, files: Sequence[str]) -> list[str]:
    start = len(str(root).rstrip("/")) + 1
    return [plain_name(file[start:]) for file in files]


def read_layout(root: Path, files: list[str], layout: str) -> Listing:
    """Lists the files that match the pattern `layout`. The others are left out."""
    regex, paths = matcher(layout), relative(root, files)
    found = {
        x: m.groupdict()
        for x, path in zip(files, paths, strict=True)
        if (m := regex.fullmatch(path))
    }
    if not found:
        raise CapsjaxError(
            f"No image of {root} matches data.pattern {layout!r}. One is {paths[0]}."
        )
    splits, notes = name_splits(Counter(x.get("split", "train") for x in found.values()))
    # test/images beside train/cat has no labels: some loaders insist on a folder there.
    pairs = {(x.get("split", "train"), x["class"]) for x in found.values()}
    for name, label in (x for x in pairs if _WRAPPER.fullmatch(x[1])):
        classes = {y for x, y in pairs if x == name}
        trained = {y for x, y in pairs if splits.get(x) == "train"}
        if trained and classes == {label} - trained:
            splits.pop(name, None)
    rows: dict[str, list[str]] = {}
    for file in files:
        split = file in found and splits.get(found[file].get("split", "train"))
        rows.setdefault(split or "", []).append(file)
    if left_out := rows.pop("", []):
        notes.append(
            f"Left out {len(left_out):,} images outside {layout}: {first_few(left_out, 3)}."
        )
    sources = []
    for split, own in rows.items():
        labels = ["/".join(filter(None, map(found[x].get, ("class", "subclass")))) for x in own]
        groups = [found[x].get("group") for x in own]
        sources.append(Source(str(root), split, own, labels, groups))
    return Listing(sources, (), tuple(notes), len(left_out), are_folders=True)


def read_folders(root: Path, files: list[str], banned: str) -> Listing:
    """Lists images by the one pattern that fits their folders. `banned` has the `!` terms."""
    paths = relative(root, files)
    roles = suggested_roles(folders := folders_of(paths))
    if "{class}" not in roles:
        cause = f"The images in {root} have no labels. Use class folders or a table."
        names = (re.match(r"\D*?[^\W\d_]([\W_]*)\d", x.rpartition("/")[2]) for x in paths)
        name = next(filter(None, names), None)
        pattern = pattern_of(roles)[:-2] + f"{{class}}{name[1] if name else '_'}[0-9]*{banned}"
        raise Unclear(cause, {"classes in the files' names": {"pattern": pattern}})
    layout, at = pattern_of(roles), roles.index("{class}")
    if "{split}" in roles:
        level = roles.index("{split}")
        for folder in sorted(folders):
            if len(folder) > at and not (len(folder) > level and split_of(folder[level])):
                readings = {"leaving out what is in none": {"pattern": layout + banned}}
                raise Unclear(f"{root.joinpath(*folder)} lies beside the split folders.", readings)
    listing = read_layout(root, files, layout)
    used = [path for source in listing.sources for path in source.inputs]
    check_one_reading(root, relative(root, used), roles, banned)
    trained = next((x for x in listing.sources if x.split == "train"), None)
    if trained is None or banned or roles[-1] != "{class}":
        return listing
    # Include class folders without images, so that `check_classes` reports them.
    home = next(
        x for x in Path(trained.inputs[0]).parents if plain_name(x.name) == trained.labels[0]
    )
    beside = [plain_name(x.name) for x in entries(home.parent) if is_folder(x)]
    return listing._replace(
        class_names=ordered([*beside, *(y for x in listing.sources for y in x.labels)])
    )
