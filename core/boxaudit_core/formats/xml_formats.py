"""Edits to Pascal VOC and CVAT files."""

from collections.abc import Mapping, Sequence
from itertools import count
from xml.sax.saxutils import escape, quoteattr

from boxaudit_core.formats import cvat, voc
from boxaudit_core.formats.text.splices import Edit, short
from boxaudit_core.formats.text.xml_text import Node, XmlText
from boxaudit_core.geometry import Box
from boxaudit_core.records import Dataset


def patch_voc(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = XmlText(data)
    objects = text.root.all("object")
    # Many readers of VOC take whole numbers only.
    whole = not any(b"." in text.text(box) for one in objects for box in one.all("bndbox"))
    for edit in edits:
        corners = {}
        if xyxy := edit.xyxy:
            x1, y1, x2, y2 = map(round, xyxy)
            values = (x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)) if whole else map(short, xyxy)
            corners = dict(zip(voc.CORNERS, map(str, values), strict=True))
        if not edit.old:
            box = "".join(f"<{corner}>{value}</{corner}>" for corner, value in corners.items())
            flags = "<pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>"
            text.append(
                text.root, f"<object><name>{escape(edit.category or '')}</name>{flags}<bndbox>{box}</bndbox></object>"
            )
            continue
        node = objects[edit.numbers[0] - 1]
        if not edit.new:
            text.remove(node)
        if edit.category is not None:
            text.set_text(node.all("name")[0], edit.category)
        for polygon in node.all("polygon") if corners else []:
            text.remove(polygon)
        for corner, value in corners.items():
            text.set_text(node.all("bndbox")[0].all(corner)[0], value)
    return text.result()


def patch_cvat(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = XmlText(data)
    images, tracks = text.root.all("image"), text.root.all("track")
    if not images:
        return _patch_tracks(text, tracks, edits, dataset)
    for edit in edits:
        image = images[edit.numbers[0] - 1]
        changes = _corners(edit.xyxy) | ({} if edit.category is None else {"label": edit.category})
        if not edit.old:
            text.append(image, _element("box", changes | {"source": "manual", "occluded": "0", "z_order": "0"}))
        elif edit.new:
            text.set_attributes(
                image.all("box")[edit.numbers[1] - 1], changes | ({"rotation": "0"} if edit.xyxy else {})
            )
        else:
            text.remove(image.all("box")[edit.numbers[1] - 1])
    return text.result()


def _patch_tracks(text: XmlText, tracks: list[Node], edits: Sequence[Edit], dataset: Dataset) -> bytes:
    """A class belongs to a whole track. So a box that changes class leaves its track for a new one, of one frame."""
    ids = count(1 + max((int(id) for track in tracks if (id := track.attributes.get("id", "")).isdecimal()), default=0))
    frames = [int((s.place or "").split()[1]) for s in dataset.samples if s.file == edits[0].sample.file]
    changes: dict[int, tuple[Node, dict[str, str]]] = {}
    for edit in edits:
        kept: dict[str, str] = {}
        if edit.old:
            boxes = tracks[edit.numbers[0] - 1].all("box")[edit.numbers[1] - 1 :]
            leaves = not edit.new or edit.category is not None
            own = {"outside": "1"} if leaves else _corners(edit.xyxy) | {"rotation": "0"}
            # CVAT imports key frames only. The next box must be one, or the track would stay hidden until one comes.
            for box, change in zip(boxes, [own, {}] if leaves else [own], strict=False):
                changes.setdefault(box.start, (box, {"keyframe": "1"}))[1].update(change)
            kept = {key: value for key, value in boxes[0].attributes.items() if key != "rotation" or not edit.xyxy}
        if edit.category is not None:
            frame = int((edit.sample.place or "").split()[1])
            shown = {"occluded": "0", "z_order": "0"} | kept | _corners(edit.xyxy) | {"keyframe": "1"}
            states = zip([frame, *(later for later in frames if later > frame)], "01", strict=False)
            inner = "".join(_element("box", shown | {"frame": str(at), "outside": out}) for at, out in states)
            text.append(text.root, _element("track", {"id": str(next(ids)), "label": edit.category}, inner))
    for box, change in changes.values():
        text.set_attributes(box, change)
    return text.result()


def _corners(xyxy: Box | None) -> dict[str, str]:
    return {corner: f"{value:.2f}" for corner, value in zip(cvat.CORNERS, xyxy or (), strict=False)}


def _element(tag: str, attributes: Mapping[str, str], inner: str = "") -> str:
    return f"<{tag} {' '.join(f'{name}={quoteattr(value)}' for name, value in attributes.items())}>{inner}</{tag}>"
