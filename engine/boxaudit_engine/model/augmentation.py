"""Warns of an export that was augmented before it was audited."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.duplicates.fingerprints import Fingerprint
from boxaudit_core.duplicates.index import DuplicateIndex

MOSAIC_SAMPLE, MOSAIC_SHARE = 60, 0.4
_SIDE = 128
# A seam is a straight line at which the image changes more than it does just beside it, along this much of its length.
_SEAM_SHARE = 0.6


def warnings(prints: Sequence[Fingerprint], paths: Sequence[Path | bytes]) -> list[str]:
    found = []
    originals = len(np.unique(DuplicateIndex(prints, copies_only=True).groups()))
    if originals < 0.6 * len(prints):
        found.append(
            f"The {len(prints):,} images are copies of {originals:,} originals, as in an augmented export. One error "
            "is listed once for each copy, and a copy that was not recognised lets a head see the image it judges. "
            "Audit the export without augmentation if you can."
        )
    sample = paths[:: max(len(paths) // MOSAIC_SAMPLE, 1)]
    if (share := np.mean([is_mosaic(images.decode(path, at_least=_SIDE)) for path in sample])) >= MOSAIC_SHARE:
        found.append(
            f"About {share:.0%} of the images look like mosaics. Their pieces recur in other images, which folds "
            "cannot keep apart, so errors that a head has memorised may pass. Audit the original images if you can."
        )
    return found


def is_mosaic(image: Image.Image) -> bool:
    """Whether a seam crosses the middle of the image in each direction."""
    pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BOX), dtype=np.float32)

    def has_seam(rows: np.ndarray) -> bool:
        step = np.abs(rows[:, 2:] - rows[:, :-2]).sum(2)
        sharp = step[:, 2:-2] > 1.5 * np.maximum(step[:, :-4], step[:, 4:]) + 3
        return bool(sharp.mean(0)[_SIDE // 8 : -_SIDE // 8].max() >= _SEAM_SHARE)

    return has_seam(pixels) and has_seam(pixels.transpose(1, 0, 2))
