"""Decodes any ordinary image file to upright 8-bit RGB, as an image viewer shows it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from boxaudit_core.errors import ImageError
from boxaudit_core.geometry import Size

MAX_PIXELS = 80_000_000
MAX_SIDE = 100_000
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Only these are allowed, because some of Pillow's other decoders run external programs.
_DECODERS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
# The EXIF orientation of an image that is stored upright. Those from 2 to 8 are flips and rotations.
_UPRIGHT = 1


@dataclass(frozen=True, slots=True)
class Header:
    """An image's size as it is stored, and its EXIF orientation."""

    stored_wh: Size
    orientation: int

    @property
    def size_wh(self) -> Size:
        """The size of the upright image."""
        w, h = self.stored_wh
        is_transposed = self.orientation >= 5
        return (h, w) if is_transposed else (w, h)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"The image cannot be read: {error.strerror}.") from error


def read_header(source: Path | bytes) -> Header:
    """Read the size and orientation without decoding the pixels."""
    with _open_image(source) as image:
        header = Header(stored_wh=image.size, orientation=_exif_orientation(image))
        if image.format == "TIFF":
            # Pillow gives the upright size of a TIFF, so swap the sides back.
            return Header(stored_wh=header.size_wh, orientation=header.orientation)
        return header


def decode(source: Path | bytes, at_least: int | None = None) -> Image.Image:
    """Decode to upright RGB.

    With `at_least`, a JPEG may be decoded at a reduced size, which is faster, but with no side below that many pixels.
    """
    with _open_image(source) as image:
        if at_least:
            image.draft("RGB", (at_least, at_least))
        orientation = _exif_orientation(image)
        image.load()
        upright = image if orientation == _UPRIGHT else ImageOps.exif_transpose(image)
        return _to_rgb(upright)


def _exif_orientation(image: Image.Image) -> int:
    # Call the base class's method: that of a PNG would decode every pixel to look for EXIF data after them.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, _UPRIGHT)
    return orientation if orientation in range(1, 9) else _UPRIGHT


@contextmanager
def _open_image(source: Path | bytes) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors become ImageError, also those raised inside the `with` block."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with Image.open(file, formats=_DECODERS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        limits = f"{MAX_PIXELS // 10**6} megapixels, or of {MAX_SIDE:,} pixels a side"
        raise ImageError(f"The image is over the limit of {limits}.") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"Not an image in a known format ({', '.join(_DECODERS)}).") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ImageError(f"The image cannot be decoded: {error}.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale a greyscale image of floats, or of 16 or 32-bit integers, to 0-255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(0)
    brightest = float(values.max())
    if image.mode == "F" and brightest <= 1:
        white_level = 1
    else:
        # Cameras put 10 or 12 bits in a 16-bit file, so white is the highest value of the bits in use.
        bits_in_use = max(int(brightest).bit_length(), 8)
        white_level = 2**bits_in_use - 1
    return Image.fromarray((values * (255 / white_level)).round().astype(np.uint8))
