"""A `transformers` detector of DETR's kind, by name or folder, for the classes that it already knows."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from boxaudit_core import geometry, images
from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array
from boxaudit_core.records import Size
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted.backbone import device
from boxaudit_engine.detectors.matched import MatchedView
from boxaudit_engine.evidence import View

# Those whose last class is "no object". Others score each class apart, and would be misread.
MODEL_TYPES = ("detr", "table-transformer", "yolos")
_DECODE_PIXELS = 1333


class PretrainedDetector:
    def __init__(self, source: str, classes: Sequence[str], cache: DiskCache | None) -> None:
        self._source = str(Path(source).resolve()) if Path(source).is_dir() else source
        self._processor, self._model = _load(self._source)
        self._cache = cache
        weights = hashlib.sha256()
        for values in self._model.state_dict().values():
            weights.update(values.cpu().contiguous().numpy().tobytes())
        self._key = hashlib.sha256(weights.digest() + self._processor.to_json_string().encode()).hexdigest()[:24]
        config = self._model.config
        theirs = [_plain(config.id2label[index]) for index in range(config.num_labels)]
        self._to_ours = np.array([[name == _plain(ours) for ours in classes] for name in theirs], dtype=np.float64)
        self.known: Array = self._to_ours.sum(0) > 0
        if not self.known.any():
            raise ModelError(f"{source} knows none of the dataset's classes by name. It knows: {', '.join(theirs)}.")

    def view(self, image: Path | bytes, digest: str, size_wh: Size, fold: int) -> View:
        def compute() -> dict[str, Array]:
            return self._outputs(image)

        outputs = self._cache.get(f"{digest}-{self._key}", compute) if self._cache else compute()
        xyxy = geometry.stack(geometry.scaled(geometry.from_cxcywh(box), size_wh) for box in outputs["boxes"].tolist())
        # What it sees of classes that the dataset does not label is background here.
        ours = outputs["probabilities"][:, :-1] @ self._to_ours
        probabilities = np.column_stack([ours, np.maximum(1 - ours.sum(1), 0)])
        return MatchedView(size_wh, geometry.clip(xyxy, size_wh), probabilities, outputs["appearance"])

    @torch.inference_mode()
    def _outputs(self, image: Path | bytes) -> dict[str, Array]:
        inputs = self._processor(images=images.decode(image, at_least=_DECODE_PIXELS), return_tensors="pt")
        out = self._model(inputs["pixel_values"].to(device(), memory_format=torch.channels_last))
        states = out.last_hidden_state[0, -out.logits.shape[1] :]
        appearance = torch.nn.functional.normalize(states - states.mean(0))
        outputs = {"boxes": out.pred_boxes[0], "probabilities": out.logits[0].softmax(1), "appearance": appearance}
        return {name: values.cpu().contiguous().numpy() for name, values in outputs.items()}

    def warm_up(self) -> None:
        """It is loaded whole when it is made."""

    def settings(self) -> dict[str, Any]:
        return {"source": self._source}

    def weights(self) -> dict[str, Array]:
        return {}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _load(source: str) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, logging

    logging.disable_progress_bar()
    try:
        kind = AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
        if kind not in MODEL_TYPES:
            raise ModelError(f"{source} is a {kind} model; these kinds are supported: {', '.join(MODEL_TYPES)}.")
        model = AutoModelForObjectDetection.from_pretrained(source, use_safetensors=True, dtype=torch.float32)
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False), model.eval().to(device())
    except (OSError, ValueError) as error:
        raise ModelError(f"{source} is neither a model folder nor a detector that loads: {error}") from error
