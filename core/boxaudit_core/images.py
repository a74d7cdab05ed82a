"""Decoding: any ordinary image file to upright 8-bit RGB, as a person sees it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from boxaudit_core.errors import ImageError
from boxaudit_core.geometry import Size

MAX_PIXELS, MAX_SIDE = 80_000_000, 100_000
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Named, because some of Pillow's other decoders start outside programs.
_DECODERS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")


@dataclass(frozen=True, slots=True)
class Header:
    stored_wh: Size
    orientation: int

    @property
    def size_wh(self) -> Size:
        w, h = self.stored_wh
        return (h, w) if self.orientation >= 5 else (w, h)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"The image cannot be read: {error.strerror}.") from error


def read_header(source: Path | bytes) -> Header:
    with _opened(source) as image:
        # The base method: for a PNG, Pillow's own would decode every pixel to look for a late chunk.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        header = Header(image.size, orientation if orientation in range(1, 9) else 1)
        # Pillow reports the size of a TIFF already turned.
        return Header(header.size_wh, header.orientation) if image.format == "TIFF" else header


def decode(source: Path | bytes, at_least: int | None = None) -> Image.Image:
    """The pixels. With `at_least`, a JPEG may come out smaller, but not below that on either side."""
    with _opened(source) as image:
        if at_least:
            image.draft("RGB", (at_least, at_least))
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in range(2, 9)
        image.load()
        return _rgb(ImageOps.exif_transpose(image) if turned else image)


@contextmanager
def _opened(source: Path | bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r", _DECODERS) as image:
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


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Cameras put 10 or 12 bits in a 16-bit file, so white is the top of the bits in use.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(0)
        top = float(values.max())
        white = 1 if image.mode == "F" and top <= 1 else max(2 ** int(top).bit_length() - 1, 255)
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
