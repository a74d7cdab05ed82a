"""What a detector that the user brings has, beyond what every detector has."""

from collections.abc import Sequence
from typing import Protocol

from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.evidence import Detector


class OutsideDetector(Detector, Protocol):
    # Its name in the table of kinds.
    kind: str
    # Changes whenever its outputs would. Empty if that cannot be told, so nothing fitted on it may be reused.
    key: str
    # How its own classes map to the dataset's.
    classes: ClassMatch
    warnings: Sequence[str]
