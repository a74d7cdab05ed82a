"""Pascal VOC: one XML file for each image, matched to it by the XML file's own name."""

from pathlib import Path
from xml.etree import ElementTree

from boxaudit_core import geometry
from boxaudit_core.formats.builder import Builder, declared_size, tags_in
from boxaudit_core.formats.files import DatasetPaths, images_below, read_text, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import Dataset, Label, Tags

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder, splits = Builder("voc", source), _splits(source.root / "ImageSets" / "Main")
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(file.stem, file) for file in files])
    taken = set(paths)
    for file, path in zip(files, paths, strict=True):
        label_file = source.relative(file)
        try:
            root = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
            builder.unreadable(f"Not valid XML: {error}.", source.image_name(path) if path else None, label_file)
            continue
        declared_name = root.findtext("filename", "").strip()
        if path is None and (named := finder.find_all([(declared_name, file)])[0]) not in taken:
            path = named
            taken.add(path)
        builder.add(
            source.image_name(path) if path else label_file,
            path,
            [_label(element, position, label_file) for position, element in enumerate(root.findall("object"))],
            file=label_file,
            split=splits.get(file.stem) or split_in(label_file.rpartition("/")[0]),
            declared_wh=declared_size(root.findtext("size/width"), root.findtext("size/height")),
            tags=_tags(root, "filename", "path", "size", "object", "segmented"),
        )
    builder.unlisted(finder.images, taken)
    return builder.finish()


def _splits(folder: Path) -> dict[str, str]:
    lists = {split: folder / f"{split}.txt" for split in ("trainval", "train", "val", "test")}
    return {
        line.strip(): split for split, file in lists.items() if file.is_file() for line in read_text(file).splitlines()
    }


def _label(element: ElementTree.Element, position: int, file: str) -> Label:
    category, xyxy, fault = element.findtext("name", "").strip(), geometry.NO_BOX, None
    corners = [element.findtext(f"bndbox/{corner}", "").strip() for corner in CORNERS]
    try:
        x1, y1, x2, y2 = map(float, corners)
    except ValueError:
        fault = "malformed_box", f"Wanted numbers for {', '.join(CORNERS)}, got {corners!r:.80}."
    else:
        if category:
            xyxy = x1, y1, x2, y2
        else:
            fault = "unknown_class", "The object has no name."
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    shaped = element.find("polygon") is not None
    tags = _tags(element, "name", "bndbox", "polygon", "part", "difficult")
    return Label(position, category, xyxy, False, difficult, file, f"object {position + 1}", fault, shaped, tags=tags)


def _tags(element: ElementTree.Element, *but: str) -> Tags:
    texts = {child.tag: " ".join(" ".join(child.itertext()).split()) for child in element if child.tag != "attributes"}
    return tags_in(texts | {a.findtext("name"): a.findtext("value") for a in element.iterfind("attributes/*")}, but)
