"""The DICOM pixels that models of format 1 were trained on, and that their splits follow from."""

import numpy as np
from pydicom import Dataset, pixels, uid

from datamodules.read.depth import Scaler, UnreadableImage
from datamodules.read.dicom import decoding_plugins, samples_of
from datamodules.read.dicom_codecs import PLUGIN
from datamodules.read.dicom_display import rescale_of, window_of


def _display(data: Dataset, stored: np.ndarray, stated: int | None, scale: Scaler) -> np.ndarray:
    slope, intercept = rescale_of(data)
    has_table = bool(data.get("ModalityLUTSequence"))
    values = pixels.apply_modality_lut(stored, data) if has_table else stored * slope + intercept
    plain = type(scale)()
    if window := window_of(data):
        grey = window(values)
    elif data.get("VOILUTSequence"):
        bits = data.VOILUTSequence[0].LUTDescriptor[2]
        grey = plain(pixels.apply_voi(np.rint(values).astype(np.int32), data), bits if bits < 16 else None)
    elif has_table:
        grey = plain(values)
    else:
        grey = scale(stored, stated) if slope > 0 else 255 - scale(stored, stated)
    return 255 - grey if data.PhotometricInterpretation == "MONOCHROME1" else grey


def samples(data: Dataset, scale: Scaler) -> np.ndarray:
    plugins, syntax = decoding_plugins(data), data.file_meta.TransferSyntaxUID
    if syntax in uid.JPEG2000TransferSyntaxes:  # A file that the run skipped stays out of it.
        others = [plugin for plugin in plugins if plugin != PLUGIN]
        if not others:
            raise UnreadableImage(f"its encoding ({syntax.name}) was not read when this model was trained; train anew")
        data.pixel_array_options(decoding_plugin=others[0])
    return samples_of(data, scale, _display)
