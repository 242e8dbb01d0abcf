"""The conversions of `portable`, with its refusals as capsjax's errors."""

import contextlib
from collections.abc import Iterator

from capsjax.data.images import portable
from capsjax.data.images.formats import NotPixels
from capsjax.errors import CapsjaxError


@contextlib.contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except portable.OnlyRaw as error:
        raise NotPixels(*error.args) from None
    except portable.BadValues as error:
        raise CapsjaxError(str(error)) from None


to_bytes = _our_errors()(portable.to_bytes)
to_floats = _our_errors()(portable.to_floats)
conform = _our_errors()(portable.conform)
conform_raw = _our_errors()(portable.conform_raw)
check_scale = _our_errors()(portable.check_scale)
