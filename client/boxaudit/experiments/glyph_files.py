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

_NPZ_KEYS = (("images", "labels"), ("x_train", "y_train"), ("x", "y"))


@dataclass(frozen=True)
class Glyphs:
    """`ink` is (glyphs, height, width), from 0 on the paper to 255."""

    ink: Array
    names: Array


def read_glyphs(file: Path) -> Glyphs:
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
    try:
        pixels, labels = {".csv": _csv, ".npz": _npz}.get(kind, _idx_pair)(file)
        if pixels.ndim == 2:
            pixels = pixels.reshape(len(pixels), math.isqrt(pixels.shape[1]), math.isqrt(pixels.shape[1]))
        if pixels.ndim != 3 or labels.shape != (len(pixels),):
            raise ValueError(f"wanted one label for each grey image, got the shapes {labels.shape} and {pixels.shape}")
        ink = pixels if pixels.dtype == np.uint8 else (pixels * (255 / pixels.max())).astype(np.uint8)
    except (OSError, ValueError, EOFError, struct.error, zipfile.BadZipFile) as error:
        raise DatasetError(f"{file} cannot be read as glyphs: {error}.") from error
    if np.median(ink[:100]) > 127:
        ink = 255 - ink
    if "emnist" in file.name.lower():
        ink, labels = ink.transpose(0, 2, 1), _emnist_characters(file, labels)
    drawn = ink.max((1, 2)) > 127
    return Glyphs(ink[drawn], labels[drawn].astype(str))


def _bytes(file: Path) -> bytes:
    return gzip.decompress(file.read_bytes()) if file.suffix.lower() == ".gz" else file.read_bytes()


def _idx_pair(file: Path) -> tuple[Array, Array]:
    return _idx(file), _idx(file.with_name(file.name.replace("images", "labels").replace("idx3", "idx1")))


def _idx(file: Path) -> Array:
    data = _bytes(file)
    if len(data) < 4 or data[:3] != b"\0\0\x08":
        raise ValueError("wanted a .csv, a .npz, or an IDX file of bytes")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def _csv(file: Path) -> tuple[Array, Array]:
    """A glyph a row, with its class first or last. The other end is a corner of the paper, which hardly varies."""
    rows = _bytes(file).decode("utf-8-sig").strip().splitlines()
    has_header = any(character.isalpha() for row in rows[:1] for character in row.partition(",")[2])
    table = np.loadtxt(rows[has_header:], np.float32, delimiter=",", ndmin=2)
    first, last = (np.mean(column == np.median(column)) for column in (table[:, 0], table[:, -1]))
    pixels, labels = (table[:, 1:], table[:, 0]) if first <= last else (table[:, :-1], table[:, -1])
    return pixels, labels.astype(int)


def _npz(file: Path) -> tuple[Array, Array]:
    arrays = np.load(io.BytesIO(_bytes(file)))
    for pixels, labels in _NPZ_KEYS:
        if pixels in arrays and labels in arrays:
            return arrays[pixels].squeeze(), arrays[labels].squeeze()
    raise ValueError("wanted arrays called " + ", or ".join(" and ".join(keys) for keys in _NPZ_KEYS))


def _emnist_characters(file: Path, labels: Array) -> Array:
    """From emnist-SPLIT-mapping.txt, where it lies beside the file."""
    mapping = file.with_name("-".join([*file.name.split("-")[:2], "mapping.txt"]))
    if not mapping.is_file():
        return labels
    characters = {int(row[0]): chr(row[1]) for row in np.loadtxt(mapping, int, ndmin=2)}
    return np.array([characters.get(label, str(label)) for label in labels.tolist()])
