"""What is kept of an image to recognise it and its near-duplicates."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.duplicates.similarity import THUMBNAIL
from boxaudit_core.errors import ImageError
from boxaudit_core.geometry import Array
from boxaudit_core.records import Finding, Sample
from boxaudit_core.rules import finding
from boxaudit_core.runtime.hashing import digest
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import QUIET, Progress

_READERS = 4


@dataclass(frozen=True, slots=True, eq=False)
class Fingerprint:
    name: str
    digest: str
    thumbnail: Array


def fingerprint(name: str, data: bytes) -> Fingerprint:
    grey = images.decode(data, at_least=4 * THUMBNAIL).convert("L")
    return Fingerprint(name, digest(data), np.asarray(grey.resize((THUMBNAIL,) * 2, Image.Resampling.BICUBIC)))


def fingerprint_all(
    samples: Sequence[Sample], progress: Progress = QUIET
) -> tuple[list[Sample], list[Fingerprint], list[Finding]]:
    """The samples whose images decode, their fingerprints, and a finding for each that does not."""

    def attempt(sample: Sample) -> Fingerprint | Finding:
        try:
            return fingerprint(sample.name, images.read_bytes(sample.path or Path()))
        except ImageError as error:
            return finding("image_unreadable", str(error), sample.name)

    present = [sample for sample in samples if sample.path]
    made = list(progress.over(parallel_map(attempt, present, _READERS), "Reading images", len(present)))
    readable = [sample for sample, one in zip(present, made, strict=True) if isinstance(one, Fingerprint)]
    prints, findings = (
        [one for one in made if isinstance(one, Fingerprint)],
        [one for one in made if isinstance(one, Finding)],
    )
    return readable, prints, findings
