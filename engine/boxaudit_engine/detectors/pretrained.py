"""A `transformers` detector, by name or folder, for the classes that it already knows."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from boxaudit_core import geometry, images
from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset
from boxaudit_core.runtime.hashing import digest_of
from boxaudit_engine.backbones import hardware
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.matched import MatchedView
from boxaudit_engine.detectors.outside import OutsideDetector
from boxaudit_engine.evidence import ImageRef, View

# The longest side that these models take. A larger JPEG is decoded at a reduced size, which is quicker.
_DECODE_PIXELS = 1333


class PretrainedDetector(OutsideDetector):
    kind = "transformers"
    warnings: Sequence[str] = ()

    def __init__(
        self,
        source: str,
        classes: Sequence[str] | None,
        mapping: Mapping[str, str],
        cache: DiskCache | None,
        revision: str | None = None,
    ) -> None:
        """Load the model called `source`, or in the folder `source`.

        `classes` are the dataset's, or None to use the model's own. `mapping` renames the model's classes.
        `revision` pins the weights: a commit for a name, and a hash of the files for a folder.
        """
        self._mapping = dict(mapping)
        self._cache = cache
        if Path(source).is_dir():
            self._source = str(Path(source).resolve())
            self._revision = _folder_digest(Path(source))
            if revision not in (None, self._revision):
                raise ModelError(f"The detector in {source} has changed since it was calibrated. Run `fit` again.")
            self._processor, self._model, _ = _load(self._source, None)
        else:
            self._source = source
            self._processor, self._model, self._revision = _load(source, revision)
        self.key = digest_of(self._source, self._revision, self._processor.to_json_string())[:24]
        config = self._model.config
        own_classes = [config.id2label[index] for index in range(config.num_labels)]
        self.classes = ClassMatch.of(own_classes, classes, mapping)

    @classmethod
    def from_options(
        cls, location: str, companion: Path | None, dataset: Dataset | None, mapping: Mapping[str, str]
    ) -> "PretrainedDetector":
        if dataset is None:
            return cls(location, None, mapping, cache=None)
        return cls(location, dataset.classes, mapping, DiskCache())

    @classmethod
    def from_stored(
        cls, settings: dict[str, Any], weights: dict[str, Array], classes: Sequence[str], cache: DiskCache | None
    ) -> "PretrainedDetector":
        return cls(settings["source"], classes, settings.get("class_map", {}), cache, settings.get("revision"))

    def view(self, image_ref: ImageRef, fold: int) -> View:
        def compute() -> dict[str, Array]:
            return self._outputs(image_ref.content)

        outputs = self._cache.get(f"{image_ref.digest}-{self.key}", compute) if self._cache else compute()
        size_wh = image_ref.size_wh
        probabilities = self.classes.translated(outputs["probabilities"])
        xyxy = geometry.stack(geometry.scaled(geometry.from_cxcywh(box), size_wh) for box in outputs["boxes"].tolist())
        return MatchedView(size_wh, geometry.clip(xyxy, size_wh), probabilities, outputs["appearance"])

    @torch.inference_mode()
    def _outputs(self, image: Path | bytes) -> dict[str, Array]:
        inputs = self._processor(images=images.decode(image, at_least=_DECODE_PIXELS), return_tensors="pt")
        out = self._model(inputs["pixel_values"].to(hardware.device(), memory_format=torch.channels_last))
        logits = out.logits[0]
        query_states = out.last_hidden_state[0, -len(logits) :]
        if logits.shape[1] > self._model.config.num_labels:
            probabilities = logits.softmax(1)
        else:
            # A sigmoid head has no background class. Its highest score is taken as the probability of an object.
            scores = logits.sigmoid()
            probabilities = torch.nn.functional.normalize(scores, p=1) * scores.amax(1, keepdim=True)
        appearance = torch.nn.functional.normalize(query_states - query_states.mean(0))
        outputs = {"boxes": out.pred_boxes[0], "probabilities": probabilities, "appearance": appearance}
        return {name: values.cpu().contiguous().numpy() for name, values in outputs.items()}

    def settings(self) -> dict[str, Any]:
        return {"source": self._source, "revision": self._revision, "class_map": self._mapping}

    def weights(self) -> dict[str, Array]:
        return {}


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("*config.json")]):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _load(source: str, revision: str | None) -> tuple[Any, Any, str]:
    """The image processor, the model, and the commit that they are from."""
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, logging
    from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES as KINDS
    from transformers.utils import cached_file

    logging.disable_progress_bar()
    options = {"revision": revision, "trust_remote_code": False}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        kind = AutoConfig.from_pretrained(source, **options).model_type
        if kind not in KINDS:
            raise ModelError(f"{source} is a {kind} model; these kinds are supported: {', '.join(KINDS)}.")
        model, loaded = AutoModelForObjectDetection.from_pretrained(
            source, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
        )
        missing = sorted(loaded["missing_keys"])
        if missing:
            raise ModelError(f"{source} has no weights for {len(missing)} parts of its model, such as {missing[0]}.")
        commit = Path(cached_file(source, "config.json", revision=revision)).parent.name
        processor = AutoImageProcessor.from_pretrained(source, **options)
        return processor, model.eval().to(hardware.device()), commit
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"{source} is neither a model folder nor a detector that loads: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
