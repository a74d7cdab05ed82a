"""Reads any model's predictions for a dataset: COCO results, or a folder of YOLO text files."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import yolo
from boxaudit_core.formats.files import DatasetPaths, files_below, numbered_lines, read_json, read_names
from boxaudit_core.formats.ids import id_text
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.geometry import Array, Box
from boxaudit_core.records import Dataset

# The sample index of a prediction on an image that the dataset lacks.
_NO_SAMPLE = -1


@dataclass(frozen=True)
class Predictions:
    """N predicted boxes. `xyxy` is (N, 4) in pixels, and the other arrays are (N,)."""

    # Indices into the dataset's samples.
    images: Array
    xyxy: Array
    scores: Array
    # Indices into `names`.
    classes: Array
    names: list[str]
    # How many more boxes are on images that the dataset lacks.
    strays: int


@dataclass(frozen=True)
class _RawPredictions:
    """Like `Predictions`, but unchecked, with the strays, and with classes by their ids in the file."""

    images: Array
    xyxy: Array
    scores: Array
    class_ids: list[str]
    # Class names by id, if any came with the predictions.
    class_names: dict[str, str]


def read_predictions(path: Path, dataset: Dataset, names: Path | None = None) -> Predictions:
    """`names` is a file that lists the model's classes by number.

    Without it, the names are those that come with the predictions, or else the numbers are taken to be the dataset's.
    """
    if not path.exists():
        raise DatasetError(f"There is no file or folder {path}.")
    listed_names = _names_by_number(read_names(names)) if names else {}
    is_yolo = path.is_dir()
    raw = _read_yolo(path, dataset) if is_yolo else _read_coco(path, dataset)
    _require_sound(raw, path)

    name_of_id = listed_names or raw.class_names or _dataset_class_names(dataset, is_yolo)
    all_ids = dict.fromkeys([*name_of_id, *raw.class_ids])
    index_of_id = {id: index for index, id in enumerate(all_ids)}
    classes = np.array([index_of_id[id] for id in raw.class_ids], dtype=np.int64)
    in_dataset = raw.images != _NO_SAMPLE
    return Predictions(
        images=raw.images[in_dataset],
        xyxy=raw.xyxy[in_dataset],
        scores=raw.scores[in_dataset],
        classes=classes[in_dataset],
        names=[name_of_id.get(id, id) for id in all_ids],
        strays=int((~in_dataset).sum()),
    )


def _require_sound(raw: _RawPredictions, path: Path) -> None:
    if (raw.images == _NO_SAMPLE).all():
        raise DatasetError(
            f"None of the {len(raw.images):,} predictions in {path} is on an image of the dataset. "
            "They are matched by the dataset's image ids, or by file name."
        )
    sound_box = np.isfinite(raw.xyxy).all(1) & (raw.xyxy[:, 2:] >= raw.xyxy[:, :2]).all(1)
    sound_score = (raw.scores >= 0) & (raw.scores <= 1)
    sound = sound_box & sound_score
    if not sound.all():
        row = int(sound.argmin())
        xywh = list(geometry.to_xywh(geometry.rounded(raw.xyxy[row])))
        raise DatasetError(
            f"Prediction {row} in {path} has the box {xywh} and the score {raw.scores[row]:g}. "
            "Wanted [x, y, w, h] with no negative side, and a score from 0 to 1."
        )


def _names_by_number(names: Sequence[str]) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(names) if name}


def _dataset_class_names(dataset: Dataset, for_yolo: bool) -> dict[str, str]:
    """The dataset's class names by id. YOLO counts classes from 0, whatever ids they have in a COCO file."""
    if not dataset.class_ids or (for_yolo and dataset.format == "coco"):
        return _names_by_number(dataset.classes)
    return dataset.class_ids


def _read_coco(file: Path, dataset: Dataset) -> _RawPredictions:
    """The file is a list of results, or a whole COCO document whose annotations have scores."""
    document = read_json(file)
    class_names = {}
    file_names = {}
    try:
        results = document
        if isinstance(document, dict):
            class_names = {id_text(record["id"]): str(record["name"]) for record in document.get("categories", [])}
            file_names = {id_text(image["id"]): str(image["file_name"]) for image in document.get("images", [])}
            results = document["annotations"]
        image_ids = [result["image_id"] for result in results]
        xywh = np.array([result["bbox"] for result in results], dtype=np.float64).reshape(len(image_ids), 4)
        scores = np.array([result["score"] for result in results], dtype=np.float64)
        category_ids = [result["category_id"] for result in results]
        for result in results:
            if "file_name" in result:
                file_names[id_text(result["image_id"])] = str(result["file_name"])
        # Ids repeat many times, so each distinct one is converted or looked up once.
        text_of_category = {id: id_text(id) for id in set(category_ids)}
        distinct_image_ids = list(set(image_ids))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else error
        example = json.dumps({"image_id": 1, "category_id": 3, "bbox": [10, 20, 30, 40], "score": 0.9})
        raise DatasetError(f"{file} does not hold COCO results, a list of {example}: {cause}.") from error

    samples = _samples_by_id(distinct_image_ids, file_names, dataset, file)
    sample_of = dict(zip(distinct_image_ids, samples, strict=True))
    top_left = xywh[:, :2]
    return _RawPredictions(
        images=np.array([sample_of[id] for id in image_ids], dtype=np.int64),
        xyxy=np.hstack([top_left, top_left + xywh[:, 2:]]),
        scores=scores,
        class_ids=[text_of_category[id] for id in category_ids],
        class_names=class_names,
    )


def _samples_by_id(image_ids: Sequence[Any], file_names: dict[str, str], dataset: Dataset, file: Path) -> list[int]:
    """The sample index for each image id of the results.

    An id is matched by the file name that the results give for it, else by the dataset's own image ids, else as the
    stem of a file's name.
    """
    by_dataset_id = defaultdict(list)
    by_numeric_stem = defaultdict(list)
    for index, sample in enumerate(dataset.samples):
        for id in sample.ids:
            by_dataset_id[id].append(index)
        stem = PurePosixPath(sample.name).stem
        if stem.isdecimal():
            # The id 42 fits 000042.jpg.
            by_numeric_stem[str(int(stem))].append(index)

    def only_sample(id: str, candidates: list[int]) -> int:
        if len(candidates) > 1:
            names = " and ".join(dataset.samples[index].name for index in candidates[:2])
            raise DatasetError(f"Image id {id} of {file} fits {names}. Name one label file, or use --split.")
        return candidates[0]

    ids = [id_text(id) for id in image_ids]
    name_matches = _samples_by_name([(file_names.get(id, id), file) for id in ids], dataset)
    samples = []
    for id, name_match in zip(ids, name_matches, strict=True):
        if id in file_names:
            samples.append(name_match)
        elif id in by_dataset_id:
            samples.append(only_sample(id, by_dataset_id[id]))
        elif name_match == _NO_SAMPLE and id in by_numeric_stem:
            samples.append(only_sample(id, by_numeric_stem[id]))
        elif by_dataset_id and id.isdecimal():
            # Where the dataset has ids, a number that is none of them is not a file's name.
            samples.append(_NO_SAMPLE)
        else:
            samples.append(name_match)
    return samples


def _samples_by_name(wanted: Sequence[tuple[str, Path]], dataset: Dataset) -> list[int]:
    """The sample index for each (image name, file that names it)."""
    index_of = {Path(sample.name.replace("\\", "/")): index for index, sample in enumerate(dataset.samples)}
    return [_NO_SAMPLE if image is None else index_of[image] for image in ImageFinder(index_of).find_all(wanted)]


def _read_yolo(folder: Path, dataset: Dataset) -> _RawPredictions:
    files = [file for file in files_below(folder) if yolo.may_hold_labels(file)]
    image_names = [file.relative_to(folder).with_suffix("").as_posix() for file in files]
    samples = _samples_by_name(list(zip(image_names, files, strict=True)), dataset)
    images = []
    boxes = []
    scores = []
    class_ids = []
    for file, sample in zip(files, samples, strict=True):
        size_wh = None if sample == _NO_SAMPLE else dataset.samples[sample].size_wh
        for number, line in numbered_lines(file):
            try:
                class_id, xyxy, score = _parse_yolo_line(line)
            except ValueError as error:
                raise DatasetError(
                    f"{file}, line {number}: wanted a class, a box in fractions of the image and a confidence, got "
                    f"{line!r:.60}. Ultralytics writes the confidence with save_conf=True."
                ) from error
            # Without the image's size, the box cannot be brought to pixels.
            images.append(sample if size_wh else _NO_SAMPLE)
            boxes.append(geometry.scaled(xyxy, size_wh or (1, 1)))
            scores.append(score)
            class_ids.append(class_id)
    names = yolo.names_nearby(DatasetPaths(path=folder, images=folder, names=None))
    return _RawPredictions(
        images=np.array(images, dtype=np.int64),
        xyxy=geometry.stack(boxes),
        scores=np.array(scores, dtype=np.float64),
        class_ids=class_ids,
        class_names=_names_by_number(names or ()),
    )


def _parse_yolo_line(line: str) -> tuple[str, Box, float]:
    """The class id, the box in fractions of the image, and the confidence."""
    class_number, *values = map(float, line.split())
    if len(values) < 5 or max(values[:4]) > yolo.MAX_FRACTION:
        raise ValueError
    if len(values) <= 6:
        # A box and its confidence, perhaps with a track id.
        return id_text(class_number), geometry.from_cxcywh(values[:4]), values[4]
    *polygon_xy, confidence = values
    if len(polygon_xy) % 2:
        raise ValueError
    return id_text(class_number), geometry.hull(polygon_xy), confidence
