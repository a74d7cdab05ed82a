"""A fitted model, and saving and loading it."""

import json
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from boxaudit_core.duplicates.fingerprints import Fingerprint
from boxaudit_core.errors import ModelError
from boxaudit_core.records import ModelInfo
from boxaudit_core.records.schemas import ModelInfoSchema
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.kinds import stored_detector
from boxaudit_engine.evidence import Detector
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.model.folder import (
    DESCRIPTION,
    FORMAT_VERSION,
    IMAGES,
    SCORER,
    THUMBNAILS,
    WEIGHTS,
    identity,
    model_digest,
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
        prints = self.folds.prints
        description = {
            "format_version": FORMAT_VERSION,
            **ModelInfoSchema(exclude=["identity"]).dump(self.info),
            **self.detector.settings(),
            "group_by": self.folds.pattern,
        }
        seen = [[p.name, p.digest, fold] for p, fold in zip(prints, self.folds.of_image.tolist(), strict=True)]
        files = {
            DESCRIPTION: json.dumps(description, indent=1).encode(),
            IMAGES: json.dumps(seen).encode(),
            THUMBNAILS: save({"thumbnails": np.array([p.thumbnail for p in prints], dtype=np.uint8)}),
            SCORER: json.dumps(self.scorer.to_json()).encode(),
            WEIGHTS: save(self.detector.weights()),
        }
        folder = folder.resolve()
        draft, old = (folder.with_name(f".{folder.name}.{uuid.uuid4().hex}") for _ in range(2))
        draft.mkdir(parents=True)
        for name, data in files.items():
            (draft / name).write_bytes(data)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)

    @classmethod
    def load(cls, folder: Path, cache: DiskCache | None = None) -> "Model":
        info, description = read_description(folder)
        try:
            seen = json.loads((folder / IMAGES).read_bytes())
            thumbnails = load_file(folder / THUMBNAILS)["thumbnails"]
            prints = [Fingerprint(name, digest, t) for (name, digest, _), t in zip(seen, thumbnails, strict=True)]
            folds = Folds(prints, np.array([fold for _, _, fold in seen]), description["group_by"])
            detector = stored_detector(info, description, load_file(folder / WEIGHTS), cache)
            scorer = Scorer.uncalibrated(len(info.classes))
            if info.calibrated:
                scorer = Scorer.from_json(json.loads((folder / SCORER).read_bytes()))
            return cls(replace(info, identity=identity(model_digest(folder))), detector, folds, scorer)
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise ModelError(f"The model in {folder} is damaged: {error}") from error
