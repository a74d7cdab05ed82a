import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxaudit_core import images
from boxaudit_core.errors import ImageError

GREY = np.tile(np.linspace(0, 255, 64), (32, 1)).astype(np.uint8)


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("image", "format"),
    [
        *((Image.fromarray(GREY).convert(mode), "PNG") for mode in ("L", "P", "LA", "RGBA")),
        *((Image.fromarray(GREY).convert("RGB"), format) for format in ("WEBP", "TIFF", "BMP")),
        (Image.fromarray(GREY).convert("CMYK"), "JPEG"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"),
        (Image.fromarray(GREY.astype(np.uint16) * 16), "TIFF"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    ],
)
def test_every_kind_of_file_looks_the_same(image, format):
    decoded = images.decode(encoded(image, format))
    assert decoded.mode == "RGB"
    assert np.abs(np.asarray(decoded, dtype=float) - GREY[..., None]).mean() < 2


def test_transparent_pixels_are_white():
    assert images.decode(encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_header_and_pixels_agree_on_exif_rotation(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # shown turned a quarter clockwise
    data = encoded(Image.fromarray(GREY).convert("RGB"), format, exif=exif)
    header = images.read_header(data)
    decoded = images.decode(data)
    assert (header.stored_wh, header.size_wh, decoded.size) == ((64, 32), (32, 64), (32, 64))
    assert decoded.getpixel((16, 1))[0] < 30 and decoded.getpixel((16, 62))[0] > 225


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "known format"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:900], "truncated"),
        (encoded(Image.new("1", (9000, 9000)), "PNG"), "80 megapixels"),
    ],
    ids=["empty", "postscript", "truncated", "huge"],
)
def test_a_bad_image_names_its_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        images.decode(data)
