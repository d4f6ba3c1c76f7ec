"""Telling images from other arrays, and decoding, encoding and resizing them."""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from lightning_sac.core import spec
from lightning_sac.data.formats.columns import Column, block_rows
from lightning_sac.data.formats.parsing import check_size, reading
from lightning_sac.errors import UsageError

UINT8 = np.dtype(np.uint8)
CHANNELS = (1, 3, 4)
MIN_SIDE = 5  # anything shorter is taken for a channel axis
# Pillow hands some other formats to external programs.
CODECS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")


def height_axis(shape: tuple[int, ...], dtype: np.dtype) -> int | None:
    """The axis of an image's height, which its width follows, or None if this is no image."""
    axis = len(shape) + (-3 if len(shape) >= 3 and shape[-1] in CHANNELS else spec.height_axis(shape))
    return axis if dtype == UINT8 and axis >= 0 and min(shape[axis : axis + 2]) >= MIN_SIDE else None


def decode(data: bytes, where: str | Path) -> np.ndarray:
    """An image file's pixels, `[H, W, C]`: uint8, unless it is a depth map of more bits."""
    from PIL import Image

    with reading(where), Image.open(io.BytesIO(data), formats=CODECS) as image:
        check_size(where, 1, image.size)
        plain = image.mode in ("L", "RGB", "I", "I;16", "F")
        return np.atleast_3d(np.asarray(image if plain else image.convert("RGB")))


def encode_png(frame: np.ndarray) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, format="PNG", compress_level=1)
    return file.getvalue()


def stacked(frames: Iterable[np.ndarray], shape: tuple[int, ...], where: str | Path) -> Iterator[np.ndarray]:
    """Single frames as blocks."""
    frames = iter(frames)
    while block := list(islice(frames, block_rows(shape, UINT8))):
        if odd := {frame.shape for frame in block} - {shape}:
            raise UsageError(f"{where} has images of shape {odd.pop()} and of {shape}. Give them one size.")
        yield np.stack(block)


def column_of(length: int, frames: Callable[[np.ndarray], Iterable], like: np.ndarray, where: str) -> Column:
    """`frames` decodes the given rows, each into an image `like` this one."""
    shape = like.shape
    return Column(length, shape, like.dtype, lambda rows: stacked(frames(rows), shape, where))


def resized(column: Column, size: tuple[int, int]) -> Column:
    """The column with its images at `size`, in the layout that they had. Other columns are unchanged."""
    from PIL import Image

    axis = height_axis(column.shape, column.dtype)
    if axis is None or column.shape[axis : axis + 2] == size:
        return column
    if column.scaled is not None:
        return column.scaled(size)
    shape = (*column.shape[:axis], *size, *column.shape[axis + 2 :])

    def scale(picture: np.ndarray) -> np.ndarray:
        if picture.shape[2:] not in ((), (3,)):  # Pillow would take a fourth channel for transparency
            return np.dstack([scale(picture[..., channel]) for channel in range(picture.shape[2])])
        return np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BILINEAR))

    def scale_block(block: np.ndarray) -> np.ndarray:
        pictures = block.reshape(-1, *column.shape[axis:])
        return np.stack([scale(picture) for picture in pictures]).reshape(len(block), *shape)

    return column.map(scale_block, shape)
