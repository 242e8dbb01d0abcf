"""A trained model that predicts masks."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from tqdm.auto import tqdm

from capsjax import data
from capsjax.config.schema import NONE
from capsjax.data.images.decoding import attempt
from capsjax.data.images.finding import absolute, stem_of
from capsjax.data.images.portable import listed
from capsjax.data.segmentation.cases import CASES, middles
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.masks import mask_ending, mask_file
from capsjax.data.segmentation.modalities import by_case, case_and_modality, complete
from capsjax.data.segmentation.scans import (
    Gridded,
    Scan,
    as_stored,
    gridded,
    is_nifti,
    oriented,
    read_scan,
)
from capsjax.data.segmentation.windows import segmented, windows_of
from capsjax.errors import CapsjaxError, first_few
from capsjax.paths import PathLike, is_path, local_path
from capsjax.runs.classifier import Classifier, Predictions
from capsjax.runs.storage import (
    LEDGER,
    check_ours,
    check_writable,
    checksum,
    read_ledger,
    replace_files,
    writing,
)
from capsjax.tasks.evaluation import Figures
from capsjax.tasks.segmentation import overlaps

logger = logging.getLogger(__name__)


class Segmenter(Classifier):
    """What `capsjax.load` gives for a run whose task is segmentation."""

    @property
    def format(self) -> CaseFormat:
        return cast(CaseFormat, self.preprocessing.picture_format)

    def predict(self, images: Any) -> Predictions:
        """Predicts `masks` of class indices. `scores` holds each class's share of a mask."""
        items, paths = self._items(images)
        masks = [mask for _, mask in self._each(items)]
        classes = range(len(self.class_names))
        shares = [[np.count_nonzero(x == label) / x.size for label in classes] for x in masks]
        return Predictions(None, np.array(shares), None, None, paths, masks=masks)

    def evaluate(self, labelled: Any = None, *, source: Any = None) -> Figures:
        figures = cast(Figures, super().evaluate(labelled, source=source))
        if not figures.metrics:
            ignored = self.config.data.ignore_label
            cause = f" The run ignores their value {ignored}." * (ignored not in ("", NONE))
            raise CapsjaxError(f"These masks have no foreground, so Dice is undefined.{cause}")
        return figures

    def write_masks(self, images: Any, folder: PathLike) -> Iterator[tuple[Path, Path]]:
        """Writes each file's mask, and yields both paths. It replaces only its earlier masks."""
        folder = local_path(folder, "The output")
        check_writable(ledger := folder / LEDGER)
        ours, paths = read_ledger(folder), [*dict.fromkeys(data.find_pictures(images))]
        inside = (x for x in paths if ours and absolute(folder) in absolute(x).parents)
        masks = {x for x in inside if checksum(x.read_bytes()) in ours}
        paths = [path for path in paths if path not in masks] or paths
        items, paths = self._by_case(paths)
        whole = [absolute(path) for path in paths]
        root, sources = os.path.commonpath([path.parent for path in whole]), {}
        claimed = {entry.partition(b":")[0] for entry in ours if b":" in entry}
        for item, path, place in zip(items, paths, whole, strict=True):
            case = case_and_modality(path)[0] if isinstance(item, dict) else stem_of(path)
            name = (case or "mask") + mask_ending(path.name, self.format)
            target = folder / place.parent.relative_to(root) / name
            if (other := sources.setdefault(str(target).lower(), (path, target))[0]) != path:
                raise CapsjaxError(f"{other} and {path} would both get {target}. Rename one.")
            check_ours(target, lambda content: checksum(content) in ours)
            old = target.read_bytes() if target.exists() else None
            if old and checksum(old) in claimed and _claim(old, path) not in ours:
                raise CapsjaxError(
                    f"{target} is the mask of another input than {path}. Give both inputs in one "
                    "call, or choose another --output."
                )
        for (path, target), (scan, mask) in zip(sources.values(), self._each(items), strict=True):
            content = mask_file(mask, scan, self.format)
            with writing(ledger):
                folder.mkdir(parents=True, exist_ok=True)
                with ledger.open("ab") as file:
                    file.write(b"%s %s\n" % (checksum(content), _claim(content, path)))
            replace_files({target: content})
            yield path, target

    def masks(self, scans: Iterable[Gridded]) -> Iterator[np.ndarray]:
        size = self.config.train.batch_size // self.config.train.accumulate

        def score(tiles: Any) -> Any:
            return jax.device_get(
                self._results(self.weights, windows_of(tiles, self.format, size))[0]
            )

        return segmented(score, scans, self.format, size)

    def scores_and_poses(self, split: data.Split) -> tuple[Any, Any]:
        """Each case's `overlaps`, in place of scores."""
        cases = split.attributes[CASES]
        masks = self.masks(case.scan for case in _with_bar(cases))
        pairs = zip(cases, masks, strict=True)
        return np.stack([overlaps(x.mask, y, len(self.class_names)) for x, y in pairs]), None

    def _each(self, items: list[Any]) -> Iterator[tuple[Scan, np.ndarray]]:
        """Each input's header, and its mask with the axes that the input is stored in."""
        headers = {}

        def scans() -> Iterator[Gridded]:
            for number, item in enumerate(_with_bar(items)):
                headers[number], scan = self._scan(item, number)
                yield scan

        for number, mask in enumerate(self.masks(scans())):
            yield (header := headers.pop(number)), as_stored(mask, header)

    def _scan(self, item: Any, number: int) -> tuple[Scan, Gridded]:
        if isinstance(item, Gridded):
            return Scan(item.values), item

        def read() -> tuple[Scan, Gridded]:
            to = self.format
            scan = oriented(read_scan(item, len(to.window), to.fills_markers), to)
            return scan, gridded(scan, to)

        first = item[min(item)] if isinstance(item, dict) and item else item
        name = first if is_path(first) else f"image {number}"
        if isinstance(result := attempt(read, name), CapsjaxError):
            raise CapsjaxError(f"Cannot segment {result}.")
        return result

    def _items(self, images: Any) -> tuple[list[Any], list[Path] | None]:
        """The inputs as a list, and their paths. An array without a batch axis is one input."""
        if isinstance(images, data.Split):  # only a file tells how a volume's axes are stored
            items = [case.files or case.scan for case in images.attributes[CASES]]
            return items, [*map(Path, images.paths)] if images.paths else None
        if is_nifti(images) or isinstance(images, Mapping):
            images = [images]
        elif hasattr(images, "shape"):
            further = len(images.shape) - len(self.format.window)
            depths = (1, 2, 3, 4, self.format.channels)
            is_one = further < 1 or (further == 1 and images.shape[-1] in depths)
            if further == 1 and not is_one and 1 < images.shape[0] == self.format.channels:
                raise CapsjaxError(
                    f"The array {images.shape} may be one input, or {images.shape[0]} grey ones. "
                    "Put the channels last."
                )
            images = [images] if is_one else images
        items = list(listed(images))
        return (
            self._by_case(data.find_pictures(items)) if all(map(is_path, items)) else (items, None)
        )

    def _by_case(self, paths: list[Path]) -> tuple[list[Any], list[Path]]:
        """Each input's file or files, and the first of them."""
        modalities = self.format.modalities
        cases, others = by_case([*map(str, paths)], modalities)
        items: dict[str, Any] = {x: Path(x) for x in others if not cases or self._is_stacked(x)}
        if extras := [x for x in others if x not in items]:
            logger.warning("Not among the run's modalities, so passed over: %s.", first_few(extras))
        items |= {x: complete(files, modalities) for x, files in cases.items()}
        firsts = [x for x in paths if str(x) in items]
        return [items[str(x)] for x in firsts], firsts

    def _is_stacked(self, file: str) -> bool:
        """Whether it holds every modality, unlike a case's mask or an atlas."""
        scan = attempt(lambda: read_scan(file, len(self.format.window)), file)
        return isinstance(scan, Scan) and scan.values.shape[-1] == self.format.channels

    def _read(self, images: Any) -> tuple[Iterable[Any], int, list[Path] | None]:
        """The window at the centre of each input."""
        items, paths = self._items(images)
        chunks = (middles([self._scan(x, at)[1]], self.format) for at, x in enumerate(items))
        return chunks, len(items), paths


def _claim(mask: bytes, source: Path) -> bytes:
    """A ledger's entry for the input that a mask belongs to."""
    return checksum(mask) + b":" + checksum(os.fsencode(source.resolve()))


def _with_bar(items: Any) -> Iterable[Any]:
    return tqdm(items, unit="image", leave=False, delay=2, disable=None)
