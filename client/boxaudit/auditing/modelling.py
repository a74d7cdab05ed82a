"""`fit`, and getting the model for an audit or a service: the user's, last time's, or a new one."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from boxaudit import extras
from boxaudit.auditing.cache import InspectionCache
from boxaudit.datasets.reading import DatasetFiles
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import Dataset, ModelInfo
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.kinds import DetectorSpec
from boxaudit_engine.evidence import OutsideDetector
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.model import fitting
from boxaudit_engine.model.folder import read_description, require_free
from boxaudit_engine.model.model import Model

# An audit passes over each image once. Features larger than this would only push others out of the cache.
MAX_KEPT_FEATURES = 8 * 2**20
# Last time's model serves while no more than this share of the labels, or of the images, has changed.
MAX_CHANGED = 0.05


def fit(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path,
    model: str | Path | None = None,
    checkpoint: str | Path | None = None,
    predictions: str | Path | None = None,
    prediction_names: str | Path | None = None,
    class_map: Mapping[str, str] | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> ModelInfo:
    """Fit a model on the dataset's own labels, into the folder `out`.

    With `model` or `predictions`, that detector is calibrated on them instead.
    """
    source, shown = DetectorSpec.named(model, checkpoint, predictions, prediction_names, class_map), Progress(progress)
    if model is not None and source is None:
        raise BoxauditError(f"{model} is fitted already. Give a detector to calibrate, or no model.")
    require_free(Path(out))
    read = DatasetFiles(dataset, images, format, names, split).read(shown)
    return FitSettings.of(source, read, group_by, seed).fit(read, Path(out), shown).info


@dataclass(frozen=True)
class FitSettings:
    """Everything but the labels that decides a model."""

    detector: OutsideDetector | None
    group_by: str | None
    seed: int

    @classmethod
    def of(cls, source: DetectorSpec | None, dataset: Dataset, group_by: str | None, seed: int) -> "FitSettings":
        extras.require_detector(source.kind if source else "fitted")
        return cls(source.open(dataset) if source else None, group_by, require_seed(seed))

    def fit(self, dataset: Dataset, out: Path, shown: Progress) -> Model:
        require_free(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        if self.detector:
            model = fitting.adopt(self.detector, dataset, seed=self.seed, group_by=self.group_by, progress=shown)
        else:
            model = fitting.fit(dataset, seed=self.seed, group_by=self.group_by, progress=shown)
        model.save(out)
        return model

    def fit_unless_kept(
        self, dataset: Dataset, out: Path, memory: InspectionCache, refit: bool, shown: Progress
    ) -> Model:
        """The model in `out`, if an audit fitted it this way and on nearly these labels."""
        if self.detector and self.detector.kind == "predictions":
            return self.fit(dataset, out, shown)
        own = self.detector and [self.detector.key, self.detector.classes.index.tolist()]
        recipe = hashlib.sha256(json.dumps([own, self.group_by, self.seed, dataset.classes]).encode()).hexdigest()
        changed = None if refit else memory.changed_since_fit(out, recipe, dataset)
        if changed is not None and changed <= MAX_CHANGED:
            shown.say(f"Reusing {out}: {changed:.1%} of the dataset has changed since its fit. --refit fits again.")
            return load(out)
        if changed is not None:
            shown.say(f"Fitting again: {changed:.0%} of the dataset has changed since {out} was fitted.")
        self.fit(dataset, out, shown)
        memory.note_fit(out, recipe, dataset)
        return load(out)


def load(folder: Path) -> Model:
    extras.require_detector(read_description(folder)[0].detector)
    return Model.load(folder, DiskCache(max_entry=MAX_KEPT_FEATURES))


def as_folder(model: str | Path, checkpoint: Path | None, class_map: Mapping[str, str] | None, scratch: Path) -> Path:
    """A model folder stays as it is. A bare detector becomes an uncalibrated model in `scratch`."""
    source = DetectorSpec.named(model, checkpoint, class_map=class_map)
    extras.require_detector(source.kind if source else read_description(Path(model))[0].detector)
    if source is None:
        return Path(model)
    fitting.adopt(source.open(None), None).save(scratch / "model")
    return scratch / "model"


def bare_or_fitted(model: str | Path, checkpoint: Path | None, class_map: Mapping[str, str] | None) -> Inspector:
    """Ready to answer, with nothing fitted."""
    with TemporaryDirectory(prefix="boxaudit-") as scratch:
        return Inspector.load(as_folder(model, checkpoint, class_map, Path(scratch)))
