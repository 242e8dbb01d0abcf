"""Chooses the format that holds all of a source's examples, by looking at them."""

from collections import Counter
from dataclasses import replace
from typing import Any

from capsjax.data.images.conforming import form_of
from capsjax.data.images.decoding import attempt
from capsjax.data.images.formats import Form, FormatRequest, PictureFormat, Resizing, choose_format
from capsjax.data.images.portable import File, conform, decoded, is_stack
from capsjax.data.images.stacks import OneImage
from capsjax.data.questions import Unclear
from capsjax.errors import CapsjaxError


class Survey:
    """Converts inputs to the current format, and records their forms to choose a better one."""

    def __init__(self, wanted: FormatRequest, *, are_files: bool) -> None:
        self.format = wanted.applied_to(PictureFormat(64, 64, 3, "pad"))
        self._wanted, self._are_files = wanted, are_files
        self._trained, self._examples = Counter[Form](), dict[Form, tuple[Any, str]]()

    def read(self, item: Any, place: str) -> tuple[Form | None, OneImage | CapsjaxError]:
        """An input's form and converted image. The form is known even if the conversion fails."""
        to, exact = self.format, self._wanted.values is None
        if isinstance(image := attempt(lambda: decoded(item, to, exact=exact), place), Exception):
            return None, image
        form, may_be_pages = form_of(image), isinstance(item, File) and hasattr(image, "shape")
        if form.is_pixels and may_be_pages and is_stack(item):  # three pages are no colours
            form = form._replace(is_pixels=False, is_paged=True)
        return form, attempt(lambda: conform(image, to), place)

    def note(self, form: Form | None, split: str, item: Any, place: str, count: int = 1) -> None:
        if form is not None:
            self._trained[form] += count * (split == "train")
            self._examples.setdefault(form, (item, place))

    def has_settled(self) -> bool:
        """Chooses the format again, and returns whether it stayed the same.

        The training split sets the size, and all splits decide between pixels and raw values.
        """
        wanted, forms, before = self._wanted, self._examples, self.format
        if isinstance(wanted, Resizing) and wanted.values is None:
            # If other images lack a fourth channel, take one image's fourth channel for alpha.
            depths = {form: (form.channels, form.numbers, form.is_paged) for form in forms}
            is_mixed = len(set(depths.values())) > 1
            raw = [x for x in forms if not (x.is_pixels or (is_mixed and x.is_translucent))]
            if raw and is_mixed:
                raise self._question(raw[0], next(x for x in forms if depths[x] != depths[raw[0]]))
            # A volume of three slices is no colour image.
            wanted = wanted._replace(values="raw" if raw or before.is_volume else "pixels")
        self.format = choose_format(wanted, +self._trained, are_files=self._are_files)
        if self._wanted.values is None:
            self.format = self._guarded(self.format)
        self._trained.clear()
        return vars(self.format) == vars(before)

    def _guarded(self, to: PictureFormat) -> PictureFormat:
        """Makes the format refuse later images that would have raised a question in training."""
        if not to.is_raw:
            return replace(to, refuses_pages=True)
        numbers = min(self._examples).numbers  # which all have in common
        are_deep_images = self._are_files and not to.is_signal and numbers != "8-bit"
        return replace(to, numbers=numbers) if are_deep_images else to

    def _question(self, *forms: Form) -> Unclear:
        examples, readings = [self._examples[form] for form in forms], {}
        as_pixels = Survey(Resizing(values="pixels"), are_files=True)
        as_pixels.format = choose_format(as_pixels._wanted, Counter(forms), are_files=True)
        if not any(isinstance(as_pixels.read(*x)[1], CapsjaxError) for x in examples):
            readings["8-bit pixels of the first page"] = {"values": "pixels"}
        if forms[0].channels == forms[1].channels:
            readings["every value as it is stored, all on one scale"] = {"values": "raw"}
        one, other = (
            f"{place} has {form.numbers} values in {form.channels} "
            + ("pages" if form.is_paged else "channels")
            for form, (_, place) in zip(forms, examples, strict=True)
        )
        return Unclear(f"{one}, but {other}.", readings)
