"""TMA's im2col mode, which loads tiles of a patch matrix: where it can, and the coordinates that it takes."""

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import Expr, Patches, binary
from pytile.ir.statements import Im2col

# For a tensor of four axes.
_CORNERS, _LARGEST_OFFSET, _LARGEST_STRIDE = range(-128, 128), 255, 8


def im2col_mode(patches: Patches) -> Im2col:
    """The bounding box holds the first pixel of every patch."""
    return Im2col(-patches.pad, patches.pad - patches.reach, patches.stride)


def against_im2col(patches: Patches, columns: int, facts: Facts) -> str | None:
    """For boxes of this many columns. That the bounding box is not empty is checked at launch."""
    mode, channels = im2col_mode(patches), patches.buffer.shape[-1]
    if mode.lower not in _CORNERS or mode.upper not in _CORNERS:
        return "the padding and the dilated kernel must leave the bounding box's corners -128 to 127 from the image's"
    if patches.reach > _LARGEST_OFFSET:
        return f"the dilated kernel must span at most {_LARGEST_OFFSET + 1} pixels"
    if mode.stride > _LARGEST_STRIDE:
        return f"the stride must be at most {_LARGEST_STRIDE}"
    if facts.multiple(channels) % columns or facts.multiple(patches.origin[1]) % columns:
        return f"the channels must provably be a multiple of {columns}, so that a box's row lies in one pixel"
    return None if all(facts.proves(at >= 0) for at in patches.origin) else "it may start before the patch matrix"


def im2col_coordinates(patches: Patches, row: Expr, column: Expr, facts: Facts) -> tuple[Expr, ...]:
    """Of the box that starts at an element of the matrix: its channel, x, y and image, then its offsets in x and y."""
    _, height, width, channels = patches.buffer.shape
    kernel, stride, pad = patches.kernel, patches.stride, patches.pad
    out_height, out_width = ((it + (2 * pad - patches.reach - 1)) // stride + 1 for it in (height, width))
    line, tap = row // out_width, column // channels
    # A column beyond the matrix becomes a channel beyond the last tap's, which is zero too.
    tap = facts.simplify(binary("min", tap, kernel * kernel - 1))
    x, y = row % out_width * stride - pad, line % out_height * stride - pad
    channel, dx, dy = column - tap * channels, tap % kernel * patches.dilation, tap // kernel * patches.dilation
    return tuple(facts.simplify(it) for it in (channel, x, y, line // out_height, dx, dy))
