"""The detectors that a user can bring, and opening each. Importing this needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from boxaudit_core.errors import ModelError
from boxaudit_core.formats.predictions import read_predictions
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset, ModelInfo
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.recorded import RecordedDetector
from boxaudit_engine.evidence import Detector, OutsideDetector
from boxaudit_engine.model.folder import read_description

PathLike = str | Path


@dataclass(frozen=True)
class DetectorSpec:
    """`companion` is a config's checkpoint, or the class names that go with predictions."""

    kind: Literal["transformers", "mmdetection", "predictions"]
    location: str
    companion: Path | None = None
    class_map: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def named(
        cls,
        model: PathLike | None,
        checkpoint: PathLike | None = None,
        predictions: PathLike | None = None,
        prediction_names: PathLike | None = None,
        class_map: Mapping[str, str] | None = None,
    ) -> "DetectorSpec | None":
        """What these options name. None if that is a model folder, or nothing."""
        mapping, path = dict(class_map or {}), Path(model or "")
        for file in (checkpoint, prediction_names):
            if file is not None and not Path(file).is_file():
                raise ModelError(f"There is no file {file}.")
        if predictions is not None and (model is not None or checkpoint is not None):
            raise ModelError("Give a model or predictions, not both.")
        if predictions is not None:
            return cls("predictions", str(predictions), Path(prediction_names) if prediction_names else None, mapping)
        if prediction_names is not None:
            raise ModelError("--prediction-names goes with --predictions.")
        if checkpoint is not None or path.suffix in (".py", ".pth"):
            if checkpoint is None or not path.is_file() or path.suffix == ".pth":
                raise ModelError("An MMDetection model takes two files: --model CONFIG.py --checkpoint WEIGHTS.pth.")
            return cls("mmdetection", str(model), Path(checkpoint), mapping)
        by_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) and not Path(path.parts[0]).exists()
        if model is not None and (by_name or (path / "config.json").is_file()):
            return cls("transformers", str(model), None, mapping)
        if model is not None:
            read_description(path)
        if mapping:
            raise ModelError("--map is for a detector or predictions that you bring. A model folder has its classes.")
        return None

    def open(self, dataset: Dataset | None) -> OutsideDetector:
        """The detector, for the dataset's classes or else for its own."""
        if self.kind == "predictions":
            if dataset is None:
                raise ModelError("Predictions belong to a dataset. `boxaudit fit --predictions` makes a model of them.")
            found = read_predictions(Path(self.location), dataset, self.companion)
            return RecordedDetector.of(found, dataset, self.class_map)
        classes, cache = (dataset.classes, DiskCache()) if dataset else (None, None)
        if self.companion:
            from boxaudit_engine.detectors.mmdetection.detector import MMDetectionDetector

            return MMDetectionDetector.open(Path(self.location), self.companion, classes, self.class_map, cache)
        from boxaudit_engine.detectors.pretrained import PretrainedDetector

        return PretrainedDetector(self.location, classes, self.class_map, cache)


def stored_detector(
    info: ModelInfo, settings: dict[str, Any], weights: dict[str, Array], cache: DiskCache | None
) -> Detector:
    """The detector of a model folder."""
    classes = [known.name for known in info.classes]
    match info.detector:
        case "fitted":
            from boxaudit_engine.detectors.fitted.detector import FittedDetector

            return FittedDetector.from_weights(weights, settings["side"], len(classes), info.folds, cache)
        case "transformers":
            from boxaudit_engine.detectors.pretrained import PretrainedDetector

            mapping, revision = settings.get("class_map", {}), settings.get("revision")
            return PretrainedDetector(settings["source"], classes, mapping, cache, revision)
        case "mmdetection":
            from boxaudit_engine.detectors.mmdetection.detector import MMDetectionDetector

            return MMDetectionDetector.from_weights(weights, settings, classes, cache)
        case "predictions":
            return RecordedDetector.from_weights(weights, classes)
    raise ModelError(f"This boxaudit knows no detector of the kind {info.detector!r}. Upgrade it.")
