"""`fit`, and the model for an audit: the previous audit's if it still serves, or else a new one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from boxaudit import extras
from boxaudit.auditing.cache import FitRecord
from boxaudit.datasets.reading import DatasetFiles
from boxaudit_core import defaults
from boxaudit_core.errors import BoxauditError, ModelError
from boxaudit_core.records import Dataset, ModelInfo
from boxaudit_core.runtime.hashing import digest_of
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.outside import OutsideDetector
from boxaudit_engine.model import fitting
from boxaudit_engine.model.detector_spec import DetectorSpec
from boxaudit_engine.model.folder import FORMAT_VERSION, format_of, read_description, require_free
from boxaudit_engine.model.model import Model

# An audit passes over each image once. Features larger than this would only push others out of the cache.
MAX_CACHED_FEATURE_BYTES = 8 * 2**20
# The previous audit's model is reused while no more than this share of the labels, or of the images, has changed.
MAX_CHANGED_SHARE = 0.05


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
    seed: int = defaults.SEED,
    progress: bool = False,
) -> ModelInfo:
    """Fit a model on a dataset's own labels, or calibrate your detector on them.

    Args:
        dataset: A folder, a label file or a YOLO data.yaml.
        images: The folder of images, if they are not with the labels.
        out: The model folder to write. It may replace another model, but no other files.
        model: A detector to calibrate: a transformers detector's name or folder, or an MMDetection config. By
            default, a detector is fitted too.
        checkpoint: The weights for an MMDetection config.
        predictions: Any detector's predictions, in place of `model`: COCO results, or a folder of YOLO text files.
        prediction_names: A file of the predictions' class names by number, if they are not the dataset's.
        class_map: The dataset's name for each class that the detector or the predictions name differently.
        format: The format to read, such as "coco" or "yolo", if the dataset has several.
        names: A file of YOLO class names: one a line, or YAML.
        split: Read only this split, such as "train".
        group_by: A regular expression. Images whose names give the same match count as near-duplicates.
        seed: The seed for fitting. Runs with the same seed repeat.
        progress: Show progress on standard error.

    Returns:
        The model's description, with how well it detects each class.

    Raises:
        DatasetError: The dataset cannot be read, or cannot be fitted on.
        ModelError: The detector or the predictions cannot be used, or `out` holds other files.
        BoxauditError: An option is wrong, or an extra is not installed.
    """
    spec = DetectorSpec.named(model, checkpoint, predictions, prediction_names, class_map)
    if model is not None and spec is None:
        raise BoxauditError(f"{model} is fitted already. Give a detector to calibrate, or no model.")
    require_free(Path(out))
    display = Progress(progress)
    whole = DatasetFiles(dataset, images, format=format, names=names, split=split).read(display)
    settings = FitSettings.of(spec, whole, group_by, seed)
    return settings.fit(whole, Path(out), display).info


@dataclass(frozen=True)
class FitSettings:
    """Everything that decides a model, apart from the dataset."""

    # The user's detector to calibrate, or None to fit a detector too.
    detector: OutsideDetector | None
    group_by: str | None
    seed: int

    @classmethod
    def of(cls, spec: DetectorSpec | None, dataset: Dataset, group_by: str | None, seed: int) -> "FitSettings":
        """Open the user's detector, if there is one, for the dataset's classes."""
        extras.require_detector(spec.kind if spec else "fitted")
        detector = spec.open(dataset) if spec else None
        return cls(detector=detector, group_by=group_by, seed=require_seed(seed))

    def fit(self, dataset: Dataset, out: Path, progress: Progress) -> Model:
        """Fit a model, and save it in the folder `out`."""
        require_free(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        if self.detector is None:
            model = fitting.fit(dataset, seed=self.seed, group_by=self.group_by, progress=progress)
        else:
            model = fitting.adopt(self.detector, dataset, seed=self.seed, group_by=self.group_by, progress=progress)
        model.save(out)
        return model

    def fit_or_reuse(self, dataset: Dataset, out: Path, record: FitRecord, *, refit: bool, progress: Progress) -> Model:
        """Reuse the model in `out` if it was fitted with these settings on nearly this dataset, or else fit one."""
        if _holds_older_format(out):
            progress.say(f"Fitting again: {out} is from an earlier release, and finds fewer of people's errors.")
            refit = True
        if self.detector is not None and not self.detector.key:
            # Without a key, there is no telling whether the detector's outputs are the same as last time.
            return self.fit(dataset, out, progress)

        key = self._key(dataset)
        changed = None if refit else record.changed_share(out, key, dataset)
        if changed is not None and changed <= MAX_CHANGED_SHARE:
            progress.say(f"Reusing {out}: {changed:.1%} of the dataset has changed since its fit. --refit fits again.")
            return load_with_feature_cache(out)
        if changed is not None:
            progress.say(f"Fitting again: {changed:.0%} of the dataset has changed since {out} was fitted.")
        self.fit(dataset, out, progress)
        record.write(out, key, dataset)
        # Only a model that was loaded has an identity, which caching its answers needs.
        return load_with_feature_cache(out)

    def _key(self, dataset: Dataset) -> str:
        """A hash of these settings and of the dataset's class list."""
        detector_key = None
        if self.detector is not None:
            detector_key = (self.detector.key, self.detector.classes.index.tolist())
        return digest_of(detector_key, self.group_by, self.seed, dataset.classes)


def _holds_older_format(folder: Path) -> bool:
    with suppress(ModelError):
        return format_of(folder) < FORMAT_VERSION
    return False


def load_with_feature_cache(folder: Path) -> Model:
    require_extra_for(folder)
    return Model.load(folder, DiskCache(max_entry=MAX_CACHED_FEATURE_BYTES))


def require_extra_for(model_folder: Path) -> None:
    """Raise unless the packages that this model's detector needs are installed."""
    info, _ = read_description(model_folder)
    extras.require_detector(info.detector)
