"""CVAT's XML 1.1, for images and for video. Only boxes are read, and other shapes are counted."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder, declared_size, tags_in
from boxaudit_core.formats.files import DatasetPaths, images_below, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.geometry import Size
from boxaudit_core.records import Dataset, Label, Tags

CORNERS = ("xtl", "ytl", "xbr", "ybr")
# The image's name, its place, its split, its declared size, its labels and its tags.
_Entry = tuple[str, str, str | None, Size | None, list[Label], Tags]


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder, finder = Builder("cvat", source), ImageFinder(images_below(source.image_root))
    entries: list[tuple[Path, _Entry]] = []
    classes: list[str] = []
    for file in files:
        try:
            root = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise DatasetError(f"{file} is not valid XML: {error}.") from error
        classes += [(name.text or "").strip() for name in root.iterfind("meta/*/labels/label/name")]
        label_file = source.relative(file)
        own = (
            _images(root, label_file, builder) if root.find("image") is not None else _frames(root, label_file, builder)
        )
        entries += [(file, entry) for entry in own]
    paths = finder.find_all([(f"{subset or ''}/{name}", file) for file, (name, _, subset, *_) in entries])
    for (file, (name, place, subset, size_wh, labels, tags)), path in zip(entries, paths, strict=True):
        # A video's frames are exported only if asked for, and those with no box are only known from its length.
        if path or labels or place.startswith("image"):
            label_file = source.relative(file)
            split = split_in(subset or "") or split_in(label_file) or split_in(name.rpartition("/")[0])
            builder.add(name, path, labels, file=label_file, place=place, split=split, declared_wh=size_wh, tags=tags)
    builder.unlisted(finder.images, paths)
    return builder.finish((str(number), name) for number, name in enumerate(dict.fromkeys(classes)))


def _images(root: Element, file: str, builder: Builder) -> list[_Entry]:
    entries = []
    for index, image in enumerate(root.findall("image"), 1):
        boxes = image.findall("box")
        builder.counts["other_shapes"] += len(image) - len(boxes)
        labels = [_label(b, b.get("label", ""), i, file, f"image {index}, box {i + 1}") for i, b in enumerate(boxes)]
        size_wh = declared_size(image.get("width"), image.get("height"))
        marks = {"task_id": image.get("task_id"), "tag": [tag.get("label") for tag in image.findall("tag")]}
        tags = tags_in(marks | {one.get("name"): one.text for one in image.iterfind("tag/attribute")})
        entries.append((image.get("name", ""), f"image {index}", image.get("subset"), size_wh, labels, tags))
    return entries


def _frames(root: Element, file: str, builder: Builder) -> list[_Entry]:
    frames: dict[int, list[Label]] = defaultdict(list)
    for index, track in enumerate(root.findall("track"), 1):
        boxes = track.findall("box")
        builder.counts["other_shapes"] += len(track) - len(boxes)
        for number, box in enumerate(boxes, 1):
            place = f"track {index}, box {number}"
            if box.get("outside") == "1":
                builder.counts["boxes_marked_outside"] += 1
            elif not (frame := box.get("frame", "")).isdecimal():
                builder.note("malformed_record", "The box needs a frame number.", None, file, place)
            else:
                frames[int(frame)].append(_label(box, track.get("label", ""), len(frames[int(frame)]), file, place))
    size_wh = declared_size(*(root.findtext(f".//original_size/{side}") for side in ("width", "height")))
    numbers = sorted({*frames, *frame_numbers(root)})
    return [(f"frame_{number:06}", f"frame {number}", None, size_wh, frames[number], ()) for number in numbers]


def frame_numbers(root: Element) -> range:
    def number(field: str, default: int) -> int:
        found = re.search(r"\d{1,7}", root.findtext(f"meta/*/{field}") or "")
        return int(found[0]) if found else default

    return range(number("start_frame", 0), number("stop_frame", -1) + 1, number("frame_filter", 1) or 1)


def _label(box: Element, category: str, position: int, file: str, place: str) -> Label:
    try:
        x1, y1, x2, y2 = (float(box.attrib[corner]) for corner in CORNERS)
        degrees = float(box.get("rotation", 0))
        xyxy = (
            geometry.rotated((x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2)) if degrees else (x1, y1, x2, y2)
        )
    except (KeyError, ValueError):
        fault = "malformed_box", f"Wanted numbers for {', '.join(CORNERS)}, got {box.attrib!r:.80}."
        return Label(position, "", geometry.NO_BOX, file=file, place=place, fault=fault)
    unnamed = None if category else ("unknown_class", "The box has no label.")
    marks = {"source": box.get("source"), "occluded": box.get("occluded")}
    tags = tags_in(marks | {one.get("name"): one.text for one in box.findall("attribute")})
    return Label(position, category, xyxy, file=file, place=place, fault=unnamed, shaped=bool(degrees), tags=tags)
