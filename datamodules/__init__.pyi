from .load.module import ImageDataModule as ImageDataModule
from .options import Augmentation as Augmentation
from .options import DataOptions as DataOptions
from .read.image import UnreadableImage as UnreadableImage
from .read.image import read_image as read_image
from .sets import register_set as register_set
from .source import Source as Source
from .source import source_from_arrays as source_from_arrays
