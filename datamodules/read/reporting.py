"""What a user is told about how a set was read, and the sets that are refused."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from datamodules.read.cutting import shown_width
from datamodules.read.decoded import Decoded
from datamodules.read.depth import darkness_fault
from datamodules.read.greys import CT
from datamodules.read.image import ImageReader
from datamodules.read.planes import ACQUIRED, frame_widths
from datamodules.read.showing import Evidence
from datamodules.remarks import Remarks

_OBLONG = 1.05


def refuse_unused(reader: ImageReader, evidence: Sequence[Evidence] = (), has_deep_pictures: bool = False) -> None:
    for name, reason in reader.unused(evidence, has_deep_pictures).items():
        raise ValueError(f"Leave out data.{name}: {reason}.")


def _check_depth(decoded: Decoded, remarks: Remarks) -> None:
    needed, guessed = decoded.facts["needed_bits"].tolist(), decoded.reader.guessed_depth
    if guessed and any(needed):
        remarks.note(f"{np.count_nonzero(needed):,} images state no depth, and are read as {guessed}-bit images.")
        if fault := darkness_fault(needed, guessed):
            decoded.reader.report_darkness(fault, remarks)


def _alternatives(asked: ImageReader, decided: ImageReader) -> str:
    """Names the options that change what was decided."""
    options = []
    if decided.planes and not (asked.planes or asked.plane):
        options += ["data.planes", *(["data.plane"] if decided.plane else [])]
    if (decided.grey_scale or decided.sequence_scales) and not asked.grey_scale:
        options += ["data.grey_scale", "data.window"]
    text = f" To decide otherwise, see {', '.join(options)}." if options else ""
    if decided.grey_scale == CT and decided.grey_range and not asked.grey_scale:
        text += " With data.grey_scale=ct, lung, soft tissue and bone all show."
    return text


def warn_of_stretching(reader: ImageReader, shapes: Iterable[Sequence[int]], remarks: Remarks) -> None:
    """Nothing tells squashed squares from cropped ones, so the user must hear of it when it first matters."""
    if (
        reader.guessed_resize
        and reader.resize == "stretch"
        and any(max(shape) > _OBLONG * min(shape) for shape in shapes)
    ):
        remarks.warn(
            "Oblong images are stretched to a square, because the training images were squares without black margins. "
            "If those kept their true proportions, crop the new images to squares alike, or pass data.resize=pad."
        )


def _report_sizes(asked: ImageReader, decoded: Decoded, remarks: Remarks) -> None:
    reader, volumes = decoded.reader, [scan.geometry for scan in decoded.evidence if scan.geometry]
    if reader.resize != asked.resize:
        remarks.note("All images are square and few have black margins, so new images will be stretched to a square.")
    warn_of_stretching(asked, decoded.facts[["width", "height"]].tolist(), remarks)
    field, widths = reader.field_of_view, frame_widths(volumes, reader.plane)
    if field and (count := sum(shown_width(width, field) != field for width in widths)):
        remarks.warn(
            f"{count:,} of {len(widths):,} volumes are far from the set's width of {field:g} mm, and are not shown to "
            "scale. Check the voxel sizes in their headers."
        )


def report_reading(asked: ImageReader, decoded: Decoded, remarks: Remarks, name_of: Callable[[int], object]) -> None:
    """Notes what was decided for a set that the reader was `asked` to read, or stops if no one way suits it."""
    evidence, reader = decoded.evidence, decoded.reader
    if mixed := asked.conflict(evidence):
        ct, others = mixed
        raise ValueError(
            f"The set mixes grey scales. {len(ct):,} scans are CT in Hounsfield units, such as {name_of(ct[0])}, and "
            f"{len(others):,} seem not to be, such as {name_of(others[0])}. Keep one kind, or pass "
            "data.grey_scale=percentiles to show each scan from its darkest to its brightest values. "
            "If all are CT, pass data.grey_scale=ct."
        )
    is_deep = (decoded.facts["bits"] > 8) & (decoded.facts["frames"] == 0)
    if len(evidence):
        refuse_unused(asked, evidence, bool(is_deep.any()))
    _check_depth(decoded, remarks)
    _report_sizes(asked, decoded, remarks)
    if reader.description and not asked.settled:
        remarks.note(reader.description + _alternatives(asked, reader))
        plain = sum(not (deep or scan.values) for deep, scan in zip(is_deep, evidence, strict=True))
        if reader.window and plain:
            remarks.warn(f"data.window does not apply to the {plain:,} pictures of 8 bits.")
    volumes = [scan.geometry for scan in evidence if scan.geometry]
    if reader.plane == ACQUIRED:
        counts = Counter(volume.plane or "axial" for volume in volumes if volume.plane is not None)
        remarks.note(f"The volumes' planes are {', '.join(f'{name} ({n:,})' for name, n in counts.most_common())}.")
    if unoriented := sum(not volume.is_oriented for volume in volumes):
        say = remarks.note if unoriented == len(volumes) else remarks.warn
        say(f"{unoriented:,} of {len(volumes):,} volumes state no orientation, so they may be mirrored or turned.")
