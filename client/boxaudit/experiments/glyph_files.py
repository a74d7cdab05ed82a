"""Reads a file of handwritten glyphs: IDX as MNIST and EMNIST ship, CSV or NPZ."""

import gzip
import io
import math
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Array

# The names that an NPZ file may give to its images and their labels.
_NPZ_KEYS = (("images", "labels"), ("x_train", "y_train"), ("x", "y"))
# Two zero bytes, then the code for unsigned bytes. The number of dimensions follows.
_IDX_MAGIC = b"\0\0\x08"
_MID_GREY = 127


@dataclass(frozen=True)
class Glyphs:
    """`ink` is (glyphs, height, width), from 0 for bare paper to 255. `names` (glyphs,) are their classes."""

    ink: Array
    names: Array


def read_glyphs(file: Path) -> Glyphs:
    """Read upright, light-on-dark glyphs, however the file stores them. Blank ones are left out."""
    try:
        pixels, labels = _read_arrays(file)
        ink = _as_grey_images(pixels, labels)
    except (OSError, ValueError, EOFError, struct.error, zipfile.BadZipFile) as error:
        raise DatasetError(f"{file} cannot be read as glyphs: {error}.") from error

    # Most pixels are paper, so the median of the first glyphs is the paper's shade.
    if np.median(ink[:100]) > _MID_GREY:
        ink = 255 - ink
    if "emnist" in file.name.lower():
        # EMNIST stores its images transposed.
        ink = ink.transpose(0, 2, 1)
        labels = _emnist_characters(file, labels)
    has_ink = ink.max((1, 2)) > _MID_GREY
    return Glyphs(ink[has_ink], labels[has_ink].astype(str))


def _read_arrays(file: Path) -> tuple[Array, Array]:
    """The pixels and the labels, as the file has them."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if suffix == ".csv":
        return _read_csv(file)
    if suffix == ".npz":
        return _read_npz(file)
    labels_file = file.with_name(file.name.replace("images", "labels").replace("idx3", "idx1"))
    return _read_idx(file), _read_idx(labels_file)


def _as_grey_images(pixels: Array, labels: Array) -> Array:
    """The pixels as uint8 (glyphs, height, width). A flat row is taken to be a square image."""
    if pixels.ndim == 2:
        side = math.isqrt(pixels.shape[1])
        pixels = pixels.reshape(len(pixels), side, side)
    if pixels.ndim != 3 or labels.shape != (len(pixels),):
        raise ValueError(f"wanted one label for each grey image, got the shapes {labels.shape} and {pixels.shape}")
    if pixels.dtype == np.uint8:
        return pixels
    return (pixels * (255 / pixels.max())).astype(np.uint8)


def _read_bytes(file: Path) -> bytes:
    data = file.read_bytes()
    return gzip.decompress(data) if file.suffix.lower() == ".gz" else data


def _read_idx(file: Path) -> Array:
    data = _read_bytes(file)
    if len(data) < 4 or not data.startswith(_IDX_MAGIC):
        raise ValueError("wanted a .csv, a .npz, or an IDX file of bytes")
    dimensions = data[3]
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    header_size = 4 + 4 * dimensions
    return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape)


def _read_csv(file: Path) -> tuple[Array, Array]:
    """Each row is a glyph, with its class in the first column or the last."""
    rows = _read_bytes(file).decode("utf-8-sig").strip().splitlines()
    if rows and _is_header(rows[0]):
        rows = rows[1:]
    table = np.loadtxt(rows, np.float32, delimiter=",", ndmin=2)
    # The column at the other end is a corner pixel, which varies less than the class does.
    if _share_at_median(table[:, 0]) <= _share_at_median(table[:, -1]):
        return table[:, 1:], table[:, 0].astype(int)
    return table[:, :-1], table[:, -1].astype(int)


def _is_header(row: str) -> bool:
    after_first_column = row.partition(",")[2]
    return any(character.isalpha() for character in after_first_column)


def _share_at_median(column: Array) -> float:
    return float(np.mean(column == np.median(column)))


def _read_npz(file: Path) -> tuple[Array, Array]:
    arrays = np.load(io.BytesIO(_read_bytes(file)))
    for pixels_key, labels_key in _NPZ_KEYS:
        if pixels_key in arrays and labels_key in arrays:
            return arrays[pixels_key].squeeze(), arrays[labels_key].squeeze()
    raise ValueError("wanted arrays called " + ", or ".join(" and ".join(keys) for keys in _NPZ_KEYS))


def _emnist_characters(file: Path, labels: Array) -> Array:
    """Replace class numbers by their characters, if emnist-SPLIT-mapping.txt lies beside the file."""
    prefix = "-".join(file.name.split("-")[:2])
    mapping_file = file.with_name(f"{prefix}-mapping.txt")
    if not mapping_file.is_file():
        return labels
    characters = {int(row[0]): chr(row[1]) for row in np.loadtxt(mapping_file, int, ndmin=2)}
    return np.array([characters.get(label, str(label)) for label in labels.tolist()])
