"""Edits to COCO, BDD100K, LabelMe and Label Studio files."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.formats import bdd100k, coco, label_studio
from boxaudit_core.formats.text.json_text import JsonText, Path, path_of
from boxaudit_core.formats.text.splices import Edit, short
from boxaudit_core.geometry import Box
from boxaudit_core.records import Dataset


def patch_coco(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    annotations, categories = (_objects(text[key,]) for key in ("annotations", "categories"))
    category_ids = {str(c.get("name")): c.get("id") for c in reversed(categories)}
    new_ids, new_category_ids = (_unused_ids(record.get("id") for record in own) for own in (annotations, categories))
    for edit in edits:
        path, changes = path_of(edit.place), dict[str, Any]()
        if edit.category is not None:
            if edit.category not in category_ids:
                category_ids[edit.category] = next(new_category_ids)
                text.append(("categories",), {"id": category_ids[edit.category], "name": edit.category})
            changes["category_id"] = category_ids[edit.category]
        like = text[path] if edit.old else next(iter(annotations), {"area": 0})
        if xyxy := edit.xyxy:
            x, y, w, h = changes["bbox"] = [short(value) for value in geometry.to_xywh(xyxy)]
            if "area" in like:
                changes["area"] = short(w * h)
            if coco.is_rectangle(like.get("segmentation")):
                changes["segmentation"] = [[short(v) for v in (x, y, x + w, y, x + w, y + h, x, y + h)]]
            elif like.get("segmentation") or ("segmentation" in like and not edit.old):
                changes["segmentation"] = []
        if edit.old:
            _change(text, path, edit, changes)
        else:
            text.append(("annotations",), {"id": next(new_ids), "image_id": text[path]["id"], **changes, "iscrowd": 0})
    return text.result()


def patch_bdd100k(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text, first_labels = JsonText(data), defaultdict(list)
    new_ids = _unused_ids(label.id for sample in dataset.samples for label in sample.labels)
    for edit in edits:
        path, changes = path_of(edit.place), _named("category", edit)
        if xyxy := edit.xyxy:
            x1, y1, x2, y2 = xyxy
            changes["box2d"] = dict(zip(bdd100k.CORNERS, map(short, (x1, y1, x2 - 1, y2 - 1)), strict=True))
            changes |= {key: None for key in ("poly2d", "rle") if edit.old and text[path].get(key)}
        if edit.old:
            _change(text, path, edit, changes)
        elif text[path[:-1]].get(path[-1]) is None:
            first_labels[path].append({"id": next(new_ids), "attributes": {}, **changes})
        else:
            text.append(path, {"id": next(new_ids), "attributes": {}, **changes})
    for path, labels in first_labels.items():
        text.set(path, labels)
    return text.result()


def patch_labelme(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    for edit in edits:
        path, changes = path_of(edit.place), _named("label", edit)
        like = text[path] if edit.old else next(iter(_objects(text["shapes",])), {})
        if xyxy := edit.xyxy:
            x1, y1, x2, y2 = xyxy
            # Some forks of LabelMe list all four corners.
            four = like.get("shape_type") == "rectangle" and len(like.get("points") or []) == 4
            changes["points"] = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]] if four else [[x1, y1], [x2, y2]]
            changes |= {"shape_type": "rectangle"} | ({"mask": None} if like.get("mask") else {})
        if edit.old:
            _change(text, path, edit, changes)
        else:
            text.append(("shapes",), {**changes, "group_id": None, "flags": {}})
    return text.result()


def patch_label_studio(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    usable = (label for s in dataset.samples if s.file == edits[0].sample.file for label in s.labels if not label.fault)
    example = next((_region(text, path_of(label.place or "")) for label in usable), [])
    for edit in edits:
        path = path_of(edit.place)
        if not edit.old:
            if not example:
                raise ValueError("it has no box that shows which tags a new one needs")
            id = hashlib.sha256(repr((edit.sample.name, edit.category, edit.xyxy)).encode()).hexdigest()[:10]
            sizes = dict(zip(("original_width", "original_height"), edit.size_wh, strict=True))
            for like in (text[own] for own in example if text[own]["type"] in (*label_studio.BOX_TYPES, "labels")):
                tags = {key: like[key] for key in ("from_name", "to_name", "type") if key in like}
                text.append(path, {"id": id, **tags, **sizes, "value": _label_studio_value(edit, like["value"])})
        elif edit.new:
            for own in _region(text, path):
                _change(text, (*own, "value"), edit, _label_studio_value(edit, text[own]["value"]))
        else:
            id = text[path].get("id")
            links = (i for i, r in enumerate(text[path[:-1]]) if id and id in (r.get("from_id"), r.get("to_id")))
            for own in [*_region(text, path), *((*path[:-1], index) for index in links)]:
                text.remove(own)
    return text.result()


def _region(text: JsonText, box: Path) -> list[Path]:
    """A box's result, and the others that say something about that region."""
    id, results = text[box].get("id"), enumerate(text[box[:-1]])
    others = (i for i, r in results if id and r.get("id") == id and r.get("type") not in label_studio.BOX_TYPES)
    return [box, *((*box[:-1], index) for index in others)]


def _label_studio_value(edit: Edit, like: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if (xyxy := edit.xyxy) and "x" in like:
        percent: Box = geometry.scaled(geometry.to_xywh(xyxy), [100 / side for side in edit.size_wh])
        changes = {side: round(v, 5) for side, v in zip(label_studio.SIDES, percent, strict=True)} | {"rotation": 0}
    if edit.category is not None:
        for key in like.keys() & label_studio.CLASS_KEYS:
            changes[key] = [edit.category, *(like[key][1:] if edit.old else [])]
    return changes


def _change(text: JsonText, path: Path, edit: Edit, changes: dict[str, Any]) -> None:
    if not edit.new:
        text.remove(path)
    for key, value in changes.items():
        if text[path].get(key) != value:
            text.set((*path, key), value)


def _named(key: str, edit: Edit) -> dict[str, Any]:
    return {} if edit.category is None else {key: edit.category}


def _objects(records: list[Any]) -> list[dict[str, Any]]:
    return [record for record in records if isinstance(record, dict)]


def _unused_ids(used: Iterable[Any]) -> Iterator[int | str]:
    """Numbers above all that are there, as text if the ids are text."""
    ids = list(used)
    start = 1 + max((int(key) for id in ids if (key := coco.key(id)).isdecimal()), default=0)
    yield from map(str if ids and all(isinstance(id, str) for id in ids) else int, count(start))
