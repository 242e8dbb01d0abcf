"""`image_hashes.npz`: the images that a run and its ancestors trained on, and those it held out."""

import dataclasses
import io
import json
import logging
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data import Dataset, PictureFormat
from capsjax.data.assembling import Drawn
from capsjax.data.loading import read_splits
from capsjax.data.seen import Seen
from capsjax.data.source import Request
from capsjax.errors import CapsjaxError
from capsjax.runs.record import RECORD, Record
from capsjax.runs.rereading import is_stored_path, reread, reread_format_1
from capsjax.runs.storage import check_ours, replace_files

logger = logging.getLogger(__name__)

EXAMPLES = "image_hashes.npz"


class Examples(NamedTuple):
    """A run's images. `inherited` are those that its ancestors (`init_from`) were trained on."""

    inherited: Seen
    train: Seen
    test: Seen
    validation: Seen = Seen()  # which not every stored run has listed
    earlier_validation: Seen = Seen()  # its ancestors'

    @classmethod
    def of(cls, dataset: Dataset, inherited: Seen, validated: Seen) -> Self:
        splits = dataset.train, dataset.test, dataset.validation
        train, test, validation = (Seen.of(x, dataset.picture_format) for x in splits)
        return cls(inherited, train, test, validation, validated)

    @property
    def validated(self) -> Seen:
        return self.earlier_validation | self.validation

    @property
    def trained(self) -> Seen:
        return self.inherited | self.train

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {}
        for name, seen in self._asdict().items():
            formats = sorted(json.dumps(dataclasses.asdict(each)) for each in seen.formats)
            arrays |= {name: seen.hashes, f"{name}_formats": np.array(formats, str)}
        check_ours(folder / EXAMPLES, lambda old: b"inherited_formats" in old, "--workdir")
        np.savez(content := io.BytesIO(), **arrays)
        replace_files({folder / EXAMPLES: content.getvalue()})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / EXAMPLES).exists():
            return None

        def seen(file: Any, name: str) -> Seen:
            formats = (PictureFormat(**json.loads(each)) for each in file[f"{name}_formats"])
            return Seen(file[name], frozenset(formats))

        try:
            with np.load(path) as file:
                return cls(**{name: seen(file, name) for name in cls._fields if name in file})
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise CapsjaxError(
                f"{path} is damaged ({error!r}). Delete it, and the run's data stands in for it."
            ) from error


def run_dataset(folder: Path, record: Record, config: DataConfig, arrays: Any) -> Dataset | None:
    """The run's splits, read from `config` or `arrays`; None if that data has changed."""
    to, config = record.preprocessing.picture_format, record.request(config)
    if record.first_format == 1:
        return reread_format_1(config, arrays, record.fingerprint, to)
    drawn = (stored := Examples.read(folder)) and Drawn(stored.train.hashes, stored.test.hashes)
    seen, validated = inherited_by(folder, record)
    return reread(config, arrays, record.fingerprint, to, seen, drawn, validated)


def inherited_by(folder: Path, record: Record) -> tuple[Seen, Seen]:
    """The images that the run's ancestors were trained on, and those they were validated on."""
    if stored := Examples.read(folder):
        return stored.inherited, stored.earlier_validation
    if not record.config.train.init_from:
        return Seen(), Seen()
    parent = Path(record.config.train.init_from).expanduser()
    if (parent / RECORD).exists() and not parent.samefile(folder):
        known = examples_of(parent, Record.read(parent))
        return known.trained, known.validated
    logger.warning(
        "%s started from %s, which is gone, so its images are not known.", folder, parent
    )
    return Seen(), Seen()


def examples_of(folder: Path, record: Record, source: str = "", arrays: Any = None) -> Examples:
    """A run's stored image hashes. Format 1 stored none, so its data is reread if available.

    `source` and `arrays` are the data of a run that starts from this one, which may be the same.
    """
    if stored := Examples.read(folder):
        return stored
    config, (inherited, validated) = record.config.data, inherited_by(folder, record)
    arrays, picture_format = None if config.source else arrays, record.preprocessing.picture_format
    is_path = is_stored_path(config.source) and Path(config.source).exists()
    if is_path or arrays is not None or (source and source == config.source):
        try:
            if dataset := run_dataset(folder, record, config, arrays):
                return Examples.of(dataset, inherited, validated)
            if is_path:
                logger.warning(
                    "%s has changed, and %s has no list of its training images, so all of its "
                    "training split counts as trained on. Put new images in another folder.",
                    config.source,
                    folder,
                )
                request = Request.of(config, record.task_name)
                train = read_splits(request, None, picture_format).splits["train"]
                return Examples(inherited, Seen.of(train, picture_format), Seen())
        except CapsjaxError as error:
            logger.info("%s", error)
    logger.warning(
        "%s has no list of its training images, and its data is not at hand to make one. Repeat "
        "its train command once, with its data, and held-out figures will leave them out.",
        folder,
    )
    return Examples(inherited, Seen(), Seen())
