"""The table of detector kinds. Importing this needs no torch.

To add a kind, write its detector, give it a row in `KINDS`, and teach `DetectorSpec.named` to recognise it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.evidence import Detector


@dataclass(frozen=True)
class DetectorKind:
    """One kind of detector.

    Its class has the class method `from_stored(settings, weights, classes, cache)`, which loads it from a model
    folder. If users can bring it, it also has `from_options(location, companion, dataset, class_map)`.
    """

    # As "module:Class", since most kinds import torch, which is slow and may be absent.
    detector: str
    # The pip extra that it needs, if any.
    extra: str | None
    # False if it knows an image by its name alone.
    needs_images: bool = True

    def detector_class(self) -> Any:
        return resolve_name(f"boxaudit_engine.detectors.{self.detector}")


KINDS = {
    "fitted": DetectorKind("fitted.detector:FittedDetector", extra="engine"),
    "transformers": DetectorKind("pretrained:PretrainedDetector", extra="engine"),
    "mmdetection": DetectorKind("mmdetection.detector:MMDetectionDetector", extra="mmdetection"),
    "predictions": DetectorKind("recorded:RecordedDetector", extra=None, needs_images=False),
}


def kind_named(name: str) -> DetectorKind:
    if name not in KINDS:
        raise ModelError(f"This boxaudit knows no detector of the kind {name!r}. Upgrade it.")
    return KINDS[name]


def stored_detector(
    kind: str, settings: dict[str, Any], weights: dict[str, Array], classes: Sequence[str], cache: DiskCache | None
) -> Detector:
    """Load the detector of a model folder."""
    return kind_named(kind).detector_class().from_stored(settings, weights, classes, cache)
