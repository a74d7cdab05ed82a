"""A fitted model, and saving and loading it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from boxaudit_core.duplicates.fingerprints import Fingerprint
from boxaudit_core.errors import ModelError
from boxaudit_core.records import ModelInfo
from boxaudit_core.records.schemas import ModelInfoSchema
from boxaudit_core.runtime.storage import replacing_folder
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.kinds import stored_detector
from boxaudit_engine.evidence import Detector
from boxaudit_engine.exemplars.index import ExemplarIndex
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.model.folder import (
    DESCRIPTION,
    EXEMPLARS,
    FORMAT_VERSION,
    IMAGES,
    SCORER,
    THUMBNAILS,
    WEIGHTS,
    identity,
    model_digest,
    model_files,
    read_description,
    require_free,
)
from boxaudit_engine.model.folds import Folds


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    detector: Detector
    folds: Folds
    scorer: Scorer

    def save(self, folder: Path) -> None:
        """Write the folder whole, in place of a model that is there."""
        require_free(folder)
        description = {
            "format_version": FORMAT_VERSION,
            **ModelInfoSchema(exclude=["identity"]).dump(self.info),
            **self.detector.settings(),
            "group_by": self.folds.pattern,
        }
        with replacing_folder(folder) as draft:
            (draft / DESCRIPTION).write_text(json.dumps(description, indent=1))
            (draft / SCORER).write_text(json.dumps(self.scorer.to_json()))
            (draft / WEIGHTS).write_bytes(save(self.detector.weights()))
            exemplars = self.scorer.exemplars
            (draft / EXEMPLARS).write_bytes(save(exemplars.to_arrays() if exemplars else {}))
            _save_folds(self.folds, draft)

    @classmethod
    def load(cls, folder: Path, cache: DiskCache | None = None) -> "Model":
        """With a `cache`, the detector keeps each image's features in it."""
        info, description = read_description(folder)
        classes = [quality.name for quality in info.classes]
        try:
            folds = _load_folds(folder, description["group_by"])
            detector = stored_detector(info.detector, description, load_file(folder / WEIGHTS), classes, cache)
            if info.calibrated:
                scorer = Scorer.from_json(json.loads((folder / SCORER).read_bytes()), _load_exemplars(folder))
            else:
                scorer = Scorer.uncalibrated(len(classes))
            info = replace(info, identity=identity(model_digest(folder)))
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise ModelError(f"The model in {folder} is damaged: {error}") from error
        return cls(info, detector, folds, scorer)


def _load_exemplars(folder: Path) -> ExemplarIndex | None:
    file = folder / EXEMPLARS
    arrays = load_file(file) if file in model_files(folder) else {}
    return ExemplarIndex.from_arrays(arrays) if arrays else None


def _save_folds(folds: Folds, folder: Path) -> None:
    rows = [
        [image.name, image.digest, fold]
        for image, fold in zip(folds.fingerprints, folds.of_image.tolist(), strict=True)
    ]
    thumbnails = np.array([image.thumbnail for image in folds.fingerprints], dtype=np.uint8)
    (folder / IMAGES).write_text(json.dumps(rows))
    (folder / THUMBNAILS).write_bytes(save({"thumbnails": thumbnails}))


def _load_folds(folder: Path, pattern: str | None) -> Folds:
    rows = json.loads((folder / IMAGES).read_bytes())
    thumbnails = load_file(folder / THUMBNAILS)["thumbnails"]
    fingerprints = [
        Fingerprint(name, digest, thumbnail) for (name, digest, _), thumbnail in zip(rows, thumbnails, strict=True)
    ]
    return Folds(fingerprints, np.array([fold for _, _, fold in rows]), pattern)
