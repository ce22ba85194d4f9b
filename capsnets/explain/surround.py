"""The black surround of a scan: padding, and the corners outside a round or fan-shaped field of view."""

from torch import Tensor, nn

_BLACK = 12 / 255  # A sensor and JPEG leave a few grey levels in a black area.
_SPECK = 5  # pixels


def _is_between_lit(is_lit: Tensor, axis: int) -> Tensor:
    return (is_lit.cumsum(axis) > 0) & (is_lit.flip(axis).cumsum(axis).flip(axis) > 0)


def field_of_view(images: Tensor) -> Tensor:
    """Returns [batch, height, width], false where black reaches the edge along both the row and the column.

    A black cyst or shadow has tissue on two sides, and so belongs to the field. So does all of a black image.
    """
    brightness = images.amax(1)
    around = nn.functional.avg_pool2d(brightness, _SPECK, 1, _SPECK // 2, count_include_pad=False)
    is_lit = brightness.minimum(around) > _BLACK
    return _is_between_lit(is_lit, 1) | _is_between_lit(is_lit, 2) | ~is_lit.flatten(1).any(1)[:, None, None]
