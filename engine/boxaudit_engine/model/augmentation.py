"""Warns of an export that was augmented before it was audited."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.duplicates.fingerprints import Fingerprint
from boxaudit_core.duplicates.index import DuplicateIndex
from boxaudit_core.geometry import Array

# A dataset is taken to be augmented if fewer of its images than this share are originals.
MIN_ORIGINAL_SHARE = 0.6
# About this many images are tested for mosaics, and the warning is given from this share of them.
MOSAIC_SAMPLE = 60
MOSAIC_SHARE = 0.4

# Seams are looked for in a thumbnail of this side, away from its borders.
_SIDE = 128
_BORDER = _SIDE // 8
# A pixel is on an edge if its gradient is this many times that two pixels to either side, plus a floor for noise.
_EDGE_RATIO = 1.5
_EDGE_FLOOR = 3
# A seam is a straight line with at least this share of its pixels on an edge.
_SEAM_SHARE = 0.6


def warnings(fingerprints: Sequence[Fingerprint], files: Sequence[Path | bytes]) -> list[str]:
    messages = []
    originals = len(np.unique(DuplicateIndex(fingerprints, copies_only=True).groups()))
    if originals < MIN_ORIGINAL_SHARE * len(fingerprints):
        messages.append(
            f"The {len(fingerprints):,} images are copies of {originals:,} originals, as in an augmented export. One "
            "error is listed once for each copy, and a copy that was not recognised lets a head see the image it "
            "judges. Audit the export without augmentation if you can."
        )

    sample = files[:: max(len(files) // MOSAIC_SAMPLE, 1)]
    mosaic_share = np.mean([is_mosaic(images.decode(file, at_least=_SIDE)) for file in sample])
    if mosaic_share >= MOSAIC_SHARE:
        messages.append(
            f"About {mosaic_share:.0%} of the images look like mosaics. Their pieces recur in other images, which "
            "folds cannot keep apart, so errors that a head has memorised may pass. Audit the original images if "
            "you can."
        )
    return messages


def is_mosaic(image: Image.Image) -> bool:
    """Whether both a vertical and a horizontal seam cross the image."""
    pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BOX), dtype=np.float32)
    return _has_vertical_seam(pixels) and _has_vertical_seam(pixels.transpose(1, 0, 2))


def _has_vertical_seam(pixels: Array) -> bool:
    gradient = np.abs(pixels[:, 2:] - pixels[:, :-2]).sum(2)
    beside = np.maximum(gradient[:, :-4], gradient[:, 4:])
    on_edge = gradient[:, 2:-2] > _EDGE_RATIO * beside + _EDGE_FLOOR
    return bool(on_edge.mean(0)[_BORDER:-_BORDER].max() >= _SEAM_SHARE)
