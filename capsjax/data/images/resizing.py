"""What bringing an image to a format's size costs it."""

from capsjax.data.images.formats import PictureFormat


def cropped_share(height: int, width: int, to: PictureFormat) -> float:
    """How much of a picture of that size is cut off."""
    ratio = (height * to.width) / (width * to.height)
    return 1 - min(ratio, 1 / ratio) if to.resize == "crop" else 0
