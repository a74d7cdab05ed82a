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
from boxaudit_core.formats import coco, yolo
from boxaudit_core.formats.files import DatasetPaths, files_below, numbered_lines, read_json, read_names
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset


@dataclass(frozen=True)
class Predictions:
    """A row for each box. `images` indexes the dataset's samples, and `classes` indexes `names`."""

    images: Array
    xyxy: Array
    scores: Array
    classes: Array
    names: list[str]
    # How many boxes are on images that the dataset lacks.
    strays: int


def read_predictions(path: Path, dataset: Dataset, names: Path | None = None) -> Predictions:
    """`names` lists the model's classes by number. Without it, its numbers are the dataset's own."""
    if not path.exists():
        raise DatasetError(f"There is no file or folder {path}.")
    listed = None if names is None else {str(number): name for number, name in enumerate(read_names(names)) if name}
    images, xyxy, scores, ids, own = (_yolo if path.is_dir() else _coco)(path, dataset)
    by_id = listed or own or _dataset_numbering(dataset, from_zero=path.is_dir())
    if not (images >= 0).any():
        raise DatasetError(
            f"None of the {len(images):,} predictions in {path} is on an image of the dataset. "
            "They are matched by the dataset's image ids, or by file name."
        )
    sound = np.isfinite(xyxy).all(1) & (xyxy[:, 2:] >= xyxy[:, :2]).all(1) & (scores >= 0) & (scores <= 1)
    if not sound.all():
        row = int(sound.argmin())
        raise DatasetError(
            f"Prediction {row} in {path} has the box {list(geometry.to_xywh(geometry.rounded(xyxy[row])))} and the "
            f"score {scores[row]:g}. Wanted [x, y, w, h] with no negative side, and a score from 0 to 1."
        )
    index = {id: position for position, id in enumerate(dict.fromkeys([*by_id, *ids]))}
    classes, kept = np.array([index[id] for id in ids], dtype=np.int64), images >= 0
    theirs = [by_id.get(id, id) for id in index]
    return Predictions(images[kept], xyxy[kept], scores[kept], classes[kept], theirs, int((~kept).sum()))


_Rows = tuple[Array, Array, Array, list[str], dict[str, str] | None]


def _dataset_numbering(dataset: Dataset, from_zero: bool) -> dict[str, str]:
    """YOLO counts classes from 0, whatever ids they have in a COCO file."""
    if dataset.class_ids and not (from_zero and dataset.format == "coco"):
        return dataset.class_ids
    return {str(number): name for number, name in enumerate(dataset.classes)}


def _coco(file: Path, dataset: Dataset) -> _Rows:
    document, names, file_names = read_json(file), None, {}
    try:
        if isinstance(document, dict):
            names = {coco.key(c["id"]): str(c["name"]) for c in document.get("categories", [])}
            file_names = {coco.key(image["id"]): str(image["file_name"]) for image in document.get("images", [])}
            document = document["annotations"]
        keys = [result["image_id"] for result in document]
        xywh = np.array([result["bbox"] for result in document], dtype=np.float64).reshape(len(keys), 4)
        scores = np.array([result["score"] for result in document], dtype=np.float64)
        numbers = [result["category_id"] for result in document]
        as_text = {number: coco.key(number) for number in set(numbers)}
        file_names |= {coco.key(r["image_id"]): str(r["file_name"]) for r in document if "file_name" in r}
        distinct = list(set(keys))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else error
        wanted = json.dumps({"image_id": 1, "category_id": 3, "bbox": [10, 20, 30, 40], "score": 0.9})
        raise DatasetError(f"{file} does not hold COCO results, a list of {wanted}: {cause}.") from error
    sample_of = dict(zip(distinct, _samples_by_id(distinct, file_names, dataset, file), strict=True))
    images, xyxy = (
        np.array([sample_of[key] for key in keys], dtype=np.int64),
        xywh + np.pad(xywh[:, :2], [(0, 0), (2, 0)]),
    )
    return images, xyxy, scores, [as_text[number] for number in numbers], names


def _samples_by_id(ids: Sequence[Any], file_names: dict[str, str], dataset: Dataset, file: Path) -> list[int]:
    """By file name where the results give one, else by the dataset's id, else by the id as a file's stem."""
    by_id, by_number = defaultdict(list), defaultdict(list)
    for index, sample in enumerate(dataset.samples):
        for id in sample.ids:
            by_id[id].append(index)
        if (stem := PurePosixPath(sample.name).stem).isdecimal():
            by_number[str(int(stem))].append(index)
    keys = [coco.key(id) for id in ids]
    by_name = _samples_by_name([(file_names.get(key, key), file) for key in keys], dataset)
    samples = []
    for key, named in zip(keys, by_name, strict=True):
        fitting = [] if key in file_names else by_id.get(key) or ([] if named >= 0 else by_number.get(key, []))
        if len(fitting) > 1:
            both = " and ".join(dataset.samples[index].name for index in fitting[:2])
            raise DatasetError(f"Image id {key} of {file} fits {both}. Name one label file, or use --split.")
        # Where the dataset has ids, a number that is none of them is not a file's name.
        samples.append(fitting[0] if fitting else -1 if by_id and key not in file_names and key.isdecimal() else named)
    return samples


def _samples_by_name(wanted: Sequence[tuple[str, Path]], dataset: Dataset) -> list[int]:
    index = {Path(sample.name.replace("\\", "/")): position for position, sample in enumerate(dataset.samples)}
    return [-1 if image is None else index[image] for image in ImageFinder(index).find_all(wanted)]


def _yolo(folder: Path, dataset: Dataset) -> _Rows:
    files = [file for file in files_below(folder) if yolo.may_hold_labels(file)]
    owners = _samples_by_name([(file.relative_to(folder).with_suffix("").as_posix(), file) for file in files], dataset)
    rows, ids = [], []
    for file, owner in zip(files, owners, strict=True):
        size_wh = dataset.samples[owner].size_wh if owner >= 0 else None
        for number, line in numbered_lines(file):
            try:
                category, *values = map(float, line.split())
                # A box and its confidence, perhaps with a track id; or a polygon and its confidence.
                if len(values) < 5 or (len(values) > 6 and len(values) % 2 == 0) or max(values[:4]) > 2:
                    raise ValueError
            except ValueError as error:
                raise DatasetError(
                    f"{file}, line {number}: wanted a class, a box in fractions of the image and a confidence, got "
                    f"{line!r:.60}. Ultralytics writes the confidence with save_conf=True."
                ) from error
            boxed = len(values) <= 6
            xyxy = geometry.from_cxcywh(values[:4]) if boxed else geometry.hull(values[:-1])
            rows.append(
                (owner if size_wh else -1, *geometry.scaled(xyxy, size_wh or (1, 1)), values[4 if boxed else -1])
            )
            ids.append(coco.key(category))
    table, names = np.array(rows).reshape(-1, 6), yolo.names_nearby(DatasetPaths(folder, folder, None))
    own = None if names is None else {str(number): name for number, name in enumerate(names) if name}
    return table[:, 0].astype(np.int64), table[:, 1:5], table[:, 5], ids, own
