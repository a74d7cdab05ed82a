"""CVAT's XML 1.1, for images and for video. Boxes become labels, and the rest are kept as other shapes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.sax.saxutils import quoteattr

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import outlines
from boxaudit_core.formats.builder import DatasetBuilder, declared_size, faulty_label
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import DatasetPaths, images_below, split_in, split_in_folders
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.tags import tags_in
from boxaudit_core.formats.text.xml_text import Node, XmlText
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import (
    Dataset,
    FrameLocator,
    Label,
    Mask,
    OtherShape,
    Outline,
    Sample,
    Shape,
    Tags,
    UnknownShape,
    XmlLocator,
)

_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_OTHER_SHAPE_TAGS = ("polygon", "polyline", "points", "ellipse", "cuboid", "skeleton", "mask")
# A cuboid is two faces, each with these corners: xtl1, ytl1, xbl1...
_CUBOID_CORNERS = ("tl", "bl", "tr", "br")

Attributes = dict[str, str]


@dataclass
class _Image:
    """An <image> element, or a frame of a video."""

    name: str
    locator: XmlLocator | FrameLocator
    declared_wh: Size | None
    labels: list[Label]
    other_shapes: list[OtherShape]
    # CVAT's word for a split.
    subset: str = ""
    tags: Tags = ()


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("cvat", source)
    classes: list[str] = []
    entries: list[tuple[Path, _Image]] = []
    for file in files:
        try:
            root = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise DatasetError(f"{file} is not valid XML: {error}.") from error
        classes += [(name.text or "").strip() for name in root.iterfind("meta/*/labels/label/name")]
        read_images = _read_video if root.find("image") is None else _read_images
        entries += [(file, image) for image in read_images(root, source.relative(file), builder)]

    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(f"{image.subset}/{image.name}", file) for file, image in entries])
    for (file, image), path in zip(entries, paths, strict=True):
        # CVAT exports a video's frames only if asked to, so a frame with no box and no file is not a missing image.
        if isinstance(image.locator, FrameLocator) and not path and not image.labels:
            continue
        label_file = source.relative(file)
        builder.add_sample(
            image.name,
            path,
            image.labels,
            file=label_file,
            locator=image.locator,
            split=split_in(image.subset) or split_in(label_file) or split_in_folders(image.name),
            declared_wh=image.declared_wh,
            tags=image.tags,
            other_shapes=image.other_shapes,
        )
    builder.count_unlisted_images(finder.images, paths)
    return builder.build((str(number), name) for number, name in enumerate(dict.fromkeys(classes)))


def _read_images(root: Element, file: str, builder: DatasetBuilder) -> Iterator[_Image]:
    for image, image_locator in _children(root, ["image"]):
        labels: list[Label] = []
        for box, locator in _children(image, ["box"], image_locator):
            labels.append(_label(box, box.get("label", ""), len(labels), file, locator))
        other_shapes = [
            OtherShape(element.get("label", ""), outlines.parse_shape(_shape, element), locator)
            for element, locator in _children(image, _OTHER_SHAPE_TAGS, image_locator)
        ]
        builder.counts["other_shapes"] += len(image) - len(labels)
        fields = {"task_id": image.get("task_id"), "tag": [tag.get("label") for tag in image.findall("tag")]}
        attributes = {attribute.get("name"): attribute.text for attribute in image.iterfind("tag/attribute")}
        yield _Image(
            name=image.get("name", ""),
            locator=image_locator,
            declared_wh=declared_size(image.get("width"), image.get("height")),
            labels=labels,
            other_shapes=other_shapes,
            subset=image.get("subset", ""),
            tags=tags_in(fields | attributes),
        )


def _read_video(root: Element, file: str, builder: DatasetBuilder) -> Iterator[_Image]:
    """A video's shapes are listed by track. This regroups them by frame."""
    labels: dict[int, list[Label]] = defaultdict(list)
    other_shapes: dict[int, list[OtherShape]] = defaultdict(list)
    for track, track_locator in _children(root, ["track"]):
        category = track.get("label", "")
        builder.counts["other_shapes"] += len(track) - len(track.findall("box"))
        for box, locator in _children(track, ["box"], track_locator):
            frame = box.get("frame", "")
            if box.get("outside") == "1":
                builder.counts["boxes_marked_outside"] += 1
            elif not frame.isdecimal():
                builder.add_finding("malformed_record", "The box needs a frame number.", file=file, locator=locator)
            else:
                frame_labels = labels[int(frame)]
                frame_labels.append(_label(box, category, len(frame_labels), file, locator))
        for element, locator in _children(track, _OTHER_SHAPE_TAGS, track_locator):
            frame = element.get("frame", "")
            if element.get("outside") != "1" and frame.isdecimal():
                other_shapes[int(frame)].append(OtherShape(category, outlines.parse_shape(_shape, element), locator))

    declared_wh = declared_size(root.findtext(".//original_size/width"), root.findtext(".//original_size/height"))
    for number in sorted({*labels, *_declared_frames(root)}):
        yield _Image(
            name=f"frame_{number:06}",
            locator=FrameLocator(number),
            declared_wh=declared_wh,
            labels=labels[number],
            other_shapes=other_shapes[number],
        )


def _children(
    parent: Element, tags: Sequence[str], parent_locator: XmlLocator | None = None
) -> Iterator[tuple[Element, XmlLocator]]:
    for tag in tags:
        for index, child in enumerate(parent.findall(tag)):
            yield child, XmlLocator(tag, index, parent_locator)


def _declared_frames(root: Element) -> range:
    """The numbers of the video's frames. A frame with no box is known only from these."""

    def number_in(field: str, default: int) -> int:
        digits = re.search(r"\d{1,7}", root.findtext(f"meta/*/{field}") or "")
        return int(digits[0]) if digits else default

    start = number_in("start_frame", default=0)
    stop = number_in("stop_frame", default=-1)
    # Written as "step=5".
    step = number_in("frame_filter", default=1) or 1
    return range(start, stop + 1, step)


def _label(box: Element, category: str, position: int, file: str, locator: XmlLocator) -> Label:
    shape = None
    try:
        x1, y1, x2, y2 = (float(box.attrib[corner]) for corner in _CORNERS)
        xyxy = x1, y1, x2, y2
        degrees = float(box.get("rotation", 0))
        if degrees:
            centre_xy = (x1 + x2) / 2, (y1 + y2) / 2
            shape = Outline("rotated_box", [outlines.rotated_corners(xyxy, degrees, centre_xy)])
            xyxy = geometry.rotated(xyxy, degrees, centre_xy)
    except (KeyError, ValueError):
        message = f"Wanted numbers for {', '.join(_CORNERS)}, got {box.attrib!r:.80}."
        return faulty_label(position, "malformed_box", message, file, locator)
    fields = {"source": box.get("source"), "occluded": box.get("occluded")}
    attributes = {attribute.get("name"): attribute.text for attribute in box.findall("attribute")}
    return Label(
        id=position,
        category=category,
        xyxy=xyxy,
        file=file,
        locator=locator,
        fault=None if category else ("unknown_class", "The box has no label."),
        shape=shape,
        tags=tags_in(fields | attributes),
    )


def _shape(element: Element) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    match element.tag:
        case "polygon" | "polyline" | "points" as kind:
            return Outline(kind, [_points(element)])
        case "skeleton":
            return Outline("points", [_points(joint) for joint in element.findall("points")])
        case "ellipse":
            return outlines.ellipse(numbers("cx", "cy"), numbers("rx", "ry"), float(element.get("rotation", 0)))
        case "cuboid":
            faces = [[f"{axis}{corner}{face}" for corner in _CUBOID_CORNERS for axis in "xy"] for face in "12"]
            return Outline("cuboid", [numbers(*names) for names in faces])
        case "mask":
            return Mask("cvat", element.attrib)
    return UnknownShape(element)


def _points(element: Element) -> list[float]:
    """From points="x,y;x,y"."""
    return outlines.flat_points(point.split(",") for point in element.attrib["points"].split(";"))


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = XmlText(data)
    if text.root.children("image"):
        _patch_images(text, edits)
    else:
        _patch_video(text, edits, dataset)
    return text.result()


def _patch_images(text: XmlText, edits: Sequence[Edit]) -> None:
    for edit in edits:
        node = text[edit.xml_locator]
        attributes = _corner_attributes(edit.xyxy)
        if edit.category is not None:
            attributes["label"] = edit.category
        if edit.new is None:
            text.remove(node)
        elif edit.old is None:
            text.append(node, _markup("box", attributes | {"source": "manual", "occluded": "0", "z_order": "0"}))
        else:
            if edit.xyxy:
                attributes["rotation"] = "0"
            text.set_attributes(node, attributes)


def _patch_video(text: XmlText, edits: Sequence[Edit], dataset: Dataset) -> None:
    """A class belongs to a whole track. So a box that changes class leaves its track for a new one, of one frame."""
    track_ids = [track.attributes.get("id", "") for track in text.root.children("track")]
    new_track_ids = count(1 + max((int(id) for id in track_ids if id.isdecimal()), default=0))
    frames = [_frame_number(sample) for sample in dataset.samples if sample.file == edits[0].sample.file]
    # Two edits may touch one box, so its changes are gathered first. CVAT imports key frames only.
    changes: dict[Node, Attributes] = defaultdict(lambda: {"keyframe": "1"})

    for edit in edits:
        old_attributes: Attributes = {}
        if edit.old:
            locator = edit.xml_locator
            track_boxes = text[locator.parent].children("box")
            box = track_boxes[locator.index]
            old_attributes = box.attributes
            leaves_track = edit.new is None or edit.category is not None
            if leaves_track:
                changes[box]["outside"] = "1"
                if locator.index + 1 < len(track_boxes):
                    # Otherwise the track would stay hidden until its next key frame.
                    changes[track_boxes[locator.index + 1]]["keyframe"] = "1"
            else:
                changes[box] |= _corner_attributes(edit.xyxy) | {"rotation": "0"}
        if edit.category is not None:
            track = {"id": str(next(new_track_ids)), "label": edit.category}
            text.append(text.root, _markup("track", track, _boxes_of_new_track(edit, old_attributes, frames)))
    for box, attributes in changes.items():
        text.set_attributes(box, attributes)


def _boxes_of_new_track(edit: Edit, old_attributes: Attributes, frames: Sequence[int]) -> str:
    """The markup of a box on the edit's frame, and of one on the next frame that ends the track."""
    attributes = {"occluded": "0", "z_order": "0"} | old_attributes | _corner_attributes(edit.xyxy) | {"keyframe": "1"}
    if edit.xyxy:
        attributes.pop("rotation", None)
    frame = _frame_number(edit.sample)
    markup = _markup("box", attributes | {"frame": str(frame), "outside": "0"})
    next_frame = next((number for number in frames if number > frame), None)
    if next_frame is not None:
        markup += _markup("box", attributes | {"frame": str(next_frame), "outside": "1"})
    return markup


def _frame_number(sample: Sample) -> int:
    assert isinstance(sample.locator, FrameLocator)
    return sample.locator.number


def _corner_attributes(xyxy: Box | None) -> Attributes:
    if xyxy is None:
        return {}
    return {corner: f"{value:.2f}" for corner, value in zip(_CORNERS, xyxy, strict=True)}


def _markup(tag: str, attributes: Mapping[str, str], content: str = "") -> str:
    pairs = " ".join(f"{name}={quoteattr(value)}" for name, value in attributes.items())
    return f"<{tag} {pairs}>{content}</{tag}>"
