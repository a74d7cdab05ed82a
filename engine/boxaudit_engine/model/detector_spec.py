"""Which detector the user's options name. Importing this needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from boxaudit_core.errors import ModelError
from boxaudit_core.records import Dataset
from boxaudit_engine.detectors.kinds import KINDS
from boxaudit_engine.detectors.outside import OutsideDetector
from boxaudit_engine.model.folder import read_description

PathLike = str | Path
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class DetectorSpec:
    """A detector that the user has named, not yet loaded."""

    kind: str
    # A name on the Hugging Face hub, or a path.
    location: str
    # An MMDetection config's checkpoint, or the class names that go with predictions.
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
        """The detector that these options name. None if they name a model folder, or nothing."""
        mapping = dict(class_map or {})
        for file in (checkpoint, prediction_names):
            if file is not None and not Path(file).is_file():
                raise ModelError(f"There is no file {file}.")

        if predictions is not None:
            if model is not None or checkpoint is not None:
                raise ModelError("Give a model or predictions, not both.")
            return cls("predictions", str(predictions), Path(prediction_names) if prediction_names else None, mapping)
        if prediction_names is not None:
            raise ModelError("--prediction-names goes with --predictions.")

        path = Path(model or "")
        if checkpoint is not None or path.suffix in (".py", ".pth"):
            if checkpoint is None or not path.is_file() or path.suffix == ".pth":
                raise ModelError("An MMDetection model takes two files: --model CONFIG.py --checkpoint WEIGHTS.pth.")
            return cls("mmdetection", str(model), Path(checkpoint), mapping)
        if model is not None and _is_transformers_model(str(model)):
            return cls("transformers", str(model), None, mapping)

        if model is not None:
            read_description(path)  # raises unless it is a model folder
        if mapping:
            raise ModelError("--map is for a detector or predictions that you bring. A model folder has its classes.")
        return None

    @property
    def needs_images(self) -> bool:
        return KINDS[self.kind].needs_images

    def open(self, dataset: Dataset | None) -> OutsideDetector:
        """Load the detector, for the dataset's classes, or with no dataset for its own."""
        return KINDS[self.kind].detector_class().from_options(self.location, self.companion, dataset, self.class_map)


def _is_transformers_model(model: str) -> bool:
    path = Path(model)
    is_hub_name = _HUB_NAME.fullmatch(model) and not Path(path.parts[0]).exists()
    return bool(is_hub_name) or (path / "config.json").is_file()
