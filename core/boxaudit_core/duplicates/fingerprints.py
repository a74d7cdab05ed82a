"""Fingerprints: small summaries by which an image and its near-duplicates are recognised."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.duplicates.similarity import THUMBNAIL_SIDE
from boxaudit_core.errors import ImageError
from boxaudit_core.geometry import Array
from boxaudit_core.records import Finding, Sample
from boxaudit_core.rules import finding
from boxaudit_core.runtime.hashing import digest
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import QUIET, Progress

_READER_THREADS = 4


@dataclass(frozen=True, slots=True, eq=False)
class Fingerprint:
    """An image's name, the SHA-256 of its file, and a grey thumbnail of shape (THUMBNAIL, THUMBNAIL)."""

    name: str
    digest: str
    thumbnail: Array


def fingerprint(name: str, data: bytes) -> Fingerprint:
    grey = images.decode(data, at_least=4 * THUMBNAIL_SIDE).convert("L")
    thumbnail = grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BICUBIC)
    return Fingerprint(name=name, digest=digest(data), thumbnail=np.asarray(thumbnail))


def fingerprint_all(
    samples: Sequence[Sample], progress: Progress = QUIET
) -> tuple[list[Sample], list[Fingerprint], list[Finding]]:
    """Return the samples whose images decode, their fingerprints, and a finding for each image that does not.

    Samples with no image file are skipped.
    """
    with_files = [sample for sample in samples if sample.path]
    results = parallel_map(_try_fingerprint, with_files, _READER_THREADS)
    results_with_progress = progress.over(results, "Reading images", len(with_files))

    readable = []
    fingerprints = []
    findings = []
    for sample, result in zip(with_files, results_with_progress, strict=True):
        if isinstance(result, Fingerprint):
            readable.append(sample)
            fingerprints.append(result)
        else:
            findings.append(result)
    return readable, fingerprints, findings


def _try_fingerprint(sample: Sample) -> Fingerprint | Finding:
    try:
        return fingerprint(sample.name, images.read_bytes(sample.path or Path()))
    except ImageError as error:
        return finding("image_unreadable", str(error), sample.name)
