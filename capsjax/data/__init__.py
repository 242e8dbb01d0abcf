"""Named datasets, your own pictures, batches and augmentation."""

from capsjax.data.arrays import as_pictures
from capsjax.data.batches import BatchOrder, padded_batches
from capsjax.data.dataset import Dataset, Split
from capsjax.data.decoding import read_pictures
from capsjax.data.files import find_pictures
from capsjax.data.formats import PictureFormat
from capsjax.data.loading import load_dataset, load_labelled
from capsjax.data.preprocessing import Preprocessing

__all__ = [
    "BatchOrder",
    "Dataset",
    "PictureFormat",
    "Preprocessing",
    "Split",
    "as_pictures",
    "find_pictures",
    "load_dataset",
    "load_labelled",
    "padded_batches",
    "read_pictures",
]
