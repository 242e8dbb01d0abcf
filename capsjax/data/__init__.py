"""Named datasets, your own images, batches and augmentation."""

from capsjax.data.batches import BatchOrder, padded_batches
from capsjax.data.dataset import Dataset, Split
from capsjax.data.images.conforming import as_pictures
from capsjax.data.images.decoding import read_pictures
from capsjax.data.images.finding import find_pictures
from capsjax.data.images.formats import PictureFormat
from capsjax.data.labelled import load_labelled
from capsjax.data.loading import load_dataset
from capsjax.data.transforms.preprocessing import Preprocessing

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
