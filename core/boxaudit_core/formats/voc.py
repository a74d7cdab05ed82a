"""Pascal VOC: one XML file for each image, matched to it by the XML file's own name."""

from collections.abc import Container, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from boxaudit_core import geometry
from boxaudit_core.formats.builder import DatasetBuilder, declared_size
from boxaudit_core.formats.edits import Edit, compact_number
from boxaudit_core.formats.files import DatasetPaths, images_below, read_text, split_in_folders
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.outlines import flat_points, parse_shape
from boxaudit_core.formats.tags import tags_in
from boxaudit_core.formats.text.xml_text import Node, XmlText
from boxaudit_core.geometry import Box
from boxaudit_core.records import Dataset, Label, Outline, Tags, XmlLocator

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# The elements that do not become tags.
_IMAGE_ELEMENTS = ("filename", "path", "size", "object", "segmented")
_OBJECT_ELEMENTS = ("name", "bndbox", "polygon", "part", "difficult")


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("voc", source)
    split_of_stem = _read_image_sets(source.root / "ImageSets" / "Main")
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(file.stem, file) for file in files])
    taken = set(paths)
    for file, path in zip(files, paths, strict=True):
        label_file = source.relative(file)
        try:
            root = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
            image = source.image_name(path) if path else None
            builder.add_unreadable_file(f"Not valid XML: {error}.", file=label_file, image=image)
            continue
        if path is None:
            path = finder.claim(root.findtext("filename", "").strip(), file, taken)
        builder.add_sample(
            source.image_name(path) if path else label_file,
            path,
            [_label(element, position, label_file) for position, element in enumerate(root.findall("object"))],
            file=label_file,
            split=split_of_stem.get(file.stem) or split_in_folders(label_file),
            declared_wh=declared_size(root.findtext("size/width"), root.findtext("size/height")),
            tags=_tags(root, exclude=_IMAGE_ELEMENTS),
        )
    builder.count_unlisted_images(finder.images, taken)
    return builder.build()


def _read_image_sets(folder: Path) -> dict[str, str]:
    """The split of each file stem. A later list wins, so that train and val override trainval."""
    split_of_stem = {}
    for split in ("trainval", "train", "val", "test"):
        file = folder / f"{split}.txt"
        if file.is_file():
            for line in read_text(file).splitlines():
                split_of_stem[line.strip()] = split
    return split_of_stem


def _label(element: Element, position: int, file: str) -> Label:
    category = element.findtext("name", "").strip()
    corners = [element.findtext(f"bndbox/{corner}", "").strip() for corner in _CORNERS]
    xyxy = geometry.NO_BOX
    fault = None
    try:
        x1, y1, x2, y2 = map(float, corners)
    except ValueError:
        fault = "malformed_box", f"Wanted numbers for {', '.join(_CORNERS)}, got {corners!r:.80}."
    else:
        if category:
            xyxy = x1, y1, x2, y2
        else:
            fault = "unknown_class", "The object has no name."
    polygon = element.find("polygon")
    return Label(
        id=position,
        category=category,
        xyxy=xyxy,
        difficult=element.findtext("difficult", "").strip().lower() in ("1", "true"),
        file=file,
        locator=XmlLocator("object", position),
        fault=fault,
        shape=None if polygon is None else parse_shape(_polygon, polygon),
        tags=_tags(element, exclude=_OBJECT_ELEMENTS),
    )


def _polygon(element: Element) -> Outline:
    """Tools write the points as <x1>, <y1>, <x2>... or as <pt> elements with an <x> and a <y>."""
    xs = [child.text for child in element.iter() if child.tag.startswith("x")]
    ys = [child.text for child in element.iter() if child.tag.startswith("y")]
    return Outline("polygon", [flat_points(zip(xs, ys, strict=True))])


def _tags(element: Element, exclude: Container[str]) -> Tags:
    """The text of each child, and the name and value pairs under <attributes>."""
    fields: dict[str | None, str | None] = {}
    for child in element:
        if child.tag != "attributes":
            words = " ".join(child.itertext()).split()
            fields[child.tag] = " ".join(words)
    for attribute in element.iterfind("attributes/*"):
        fields[attribute.findtext("name")] = attribute.findtext("value")
    return tags_in(fields, exclude)


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = XmlText(data)
    # Many readers of VOC take whole numbers only, so a file that has no decimals gets none.
    boxes = [box for node in text.root.children("object") for box in node.children("bndbox")]
    whole_numbers = not any(b"." in text.content(box) for box in boxes)
    for edit in edits:
        corners = _corner_texts(edit.xyxy, whole_numbers) if edit.xyxy else {}
        if edit.new is None:
            text.remove(text[edit.xml_locator])
        elif edit.old is None:
            text.append(text.root, _object_markup(edit.new.category, corners))
        else:
            _update_object(text, text[edit.xml_locator], edit.category, corners)
    return text.result()


def _corner_texts(xyxy: Box, whole_numbers: bool) -> dict[str, str]:
    values: Sequence[float]
    if whole_numbers:
        x1, y1, x2, y2 = map(round, xyxy)
        # Rounding must not leave a box with no area.
        values = x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)
    else:
        values = [compact_number(value) for value in xyxy]
    return {corner: str(value) for corner, value in zip(_CORNERS, values, strict=True)}


def _object_markup(category: str, corners: dict[str, str]) -> str:
    flags = "<pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>"
    box = "".join(f"<{corner}>{value}</{corner}>" for corner, value in corners.items())
    return f"<object><name>{escape(category)}</name>{flags}<bndbox>{box}</bndbox></object>"


def _update_object(text: XmlText, node: Node, category: str | None, corners: dict[str, str]) -> None:
    if category is not None:
        text.set_text(node.children("name")[0], category)
    if corners:
        box = node.children("bndbox")[0]
        for corner, value in corners.items():
            text.set_text(box.children(corner)[0], value)
        # A polygon would not fit the moved box.
        for polygon in node.children("polygon"):
            text.remove(polygon)
