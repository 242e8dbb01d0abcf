"""Cases that keep each channel in a file of its own, as BraTS and nnU-Net do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from capsjax.data.images.finding import stem_of
from capsjax.errors import CapsjaxError, first_few

Files = dict[str, str]  # one case's, by modality, in alphabetical order

# Only known words count, since a file such as 07_overlay.png would show the network its mask.
_WORD = r"00\d\d|t[12](?:ce|gd|[cfnw])?|flair|pdw?|adc|dwi|hbv|swi|ct|ctres|pe?t|suv"
_NAME = re.compile(rf"(?:(.*?)[ _.-]+)??({_WORD})", re.IGNORECASE).fullmatch


def case_and_modality(file: str | Path) -> tuple[str, str]:
    """("07", "t1") for 07_T1.nii.gz. The modality is empty if the name ends in none."""
    found = _NAME(stem := stem_of(file))
    return (found[1] or "", found[2].lower()) if found else (stem, "")


def modalities_of(files: Iterable[str]) -> tuple[str, ...]:
    """The modalities that end the files' names, in order, or () if no case has several."""
    cases = defaultdict(set)
    for file in files:
        case, modality = case_and_modality(file)
        cases[Path(file).parent, case] |= {modality} - {""}
    has_several = any(len(own) > 1 for own in cases.values())
    return tuple(sorted(set().union(*cases.values()))) if has_several else ()


def by_case(files: Sequence[str], modalities: Sequence[str]) -> tuple[dict[str, Files], list[str]]:
    """Each case's files of those modalities, by the first of them; and the other files."""
    if not modalities:
        return {}, [*files]
    if (found := modalities_of(files)) and not {*modalities} <= {*found}:
        raise CapsjaxError(
            f"Files such as {files[0]} have the modalities {', '.join(found)}, and the run needs "
            f"{', '.join(modalities)}. Add or rename them."
        )
    cases, others = defaultdict[object, Files](dict), []
    for file in files:
        case, modality = case_and_modality(file)
        if modality not in modalities:
            others.append(file)
        elif (other := cases[Path(file).parent, case].setdefault(modality, file)) != file:
            raise CapsjaxError(f"{other} and {file} are one modality of one case. Keep one.")
    return {own[min(own)]: dict(sorted(own.items())) for own in cases.values()}, others


def complete(files: Files, modalities: Sequence[str]) -> Files:
    if lacking := [x for x in modalities if x not in files]:
        raise CapsjaxError(
            f"The case of {min(files.values())} has no file for {first_few(lacking)}. Each case "
            f"needs all of {first_few(modalities, 12)}, in one folder."
        )
    return files
