"""Cases that keep each channel in a file of its own, as BraTS and nnU-Net do."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from capsjax.data.images.finding import stem_of
from capsjax.data.segmentation.scans import Files
from capsjax.errors import CapsjaxError, first_few

# Only known words count, since a file such as 07_overlay.png would show the network its mask.
_WORD = r"000\d|t[12](?:ce|gd|[cfnw])?|flair|pdw?|adc|dwi|hbv|swi|ct|ctres|pe?t|suv"
_NAME = re.compile(rf"(?:(.*)[ _.-])?({_WORD})", re.IGNORECASE).fullmatch


def case_and_modality(file: str) -> tuple[str, str]:
    """("07", "t1") for 07_T1.nii.gz. The modality is empty if the name ends in none."""
    found = _NAME(stem := stem_of(file))
    return (found[1] or "", found[2].lower()) if found else (stem, "")


def modalities_of(files: Iterable[str]) -> tuple[str, ...]:
    """The modalities that end the files' names, in order, or () if no case has several."""
    named = {(Path(x).parent, *case_and_modality(x)) for x in files}
    counts = Counter((folder, case) for folder, case, modality in named if modality)
    return tuple(sorted({x for *_, x in named} - {""})) if max([0, *counts.values()]) > 1 else ()


def by_case(files: Iterable[str], modalities: Sequence[str]) -> dict[str, str | Files]:
    """Each case's files by the first of them. A file of no such modality stands for itself."""
    cases: dict[object, dict[str, str]] = defaultdict(dict)
    for file in files:
        case, modality = case_and_modality(file)
        key, modality = (
            ((Path(file).parent, case), modality) if modality in modalities else (file, "")
        )
        if (other := cases[key].setdefault(modality, file)) != file:
            raise CapsjaxError(f"{other} and {file} are one modality of one case. Keep one.")
    found: dict[str, str | Files] = {}
    for own in cases.values():
        if "" in own:
            found[own[""]] = own[""]
        elif lacking := [x for x in modalities if x not in own]:
            raise CapsjaxError(
                f"The case of {min(own.values())} has no file for {first_few(lacking)}. Each case "
                f"needs all of {first_few(modalities, 12)}, in one folder."
            )
        else:
            found[own[modalities[0]]] = Files(own[x] for x in modalities)
    return found
