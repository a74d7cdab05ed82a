"""Reads a Label Studio project's labelling config, and writes a proposal as regions that the config accepts."""

from collections.abc import Iterator
from dataclasses import dataclass

from boxaudit.integrations.adviser import fix_in_words
from boxaudit_core import geometry
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats import label_studio as export
from boxaudit_core.formats.label_studio import Record
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Proposal


@dataclass(frozen=True)
class ClassTag:
    """A tag that declares classes. Its `type` is "rectanglelabels", or "labels" if another tag draws the boxes."""

    name: str
    type: str


@dataclass(frozen=True)
class LabellingConfig:
    """The tags of the labelling config that draw boxes, and the image that they draw on."""

    image_tag: str
    # The key of the image's address in a task's data.
    data_key: str
    tag_by_class: dict[str, ClassTag]
    # The name of a <Rectangle> tag, which draws boxes that get their class from a <Labels> tag.
    rectangle_tag: str | None

    @classmethod
    def parse(cls, tags: dict[str, Record]) -> "LabellingConfig":
        """`tags` is the project's `parsed_label_config`, which holds its control tags by name."""
        box_tags = {name: tag for name, tag in tags.items() if tag["type"].lower() in export.BOX_TYPES}
        image_tags = {image_tag for tag in box_tags.values() for image_tag in tag["to_name"]}
        if len(image_tags) != 1:
            raise BoxauditError("The project's labelling config must draw rectangles on exactly one image.")
        box_tag = next(iter(box_tags.values()))
        rectangle_tag = next((name for name, tag in box_tags.items() if tag["type"] == "Rectangle"), None)

        class_tag_types = export.CLASS_KEYS if rectangle_tag else ("rectanglelabels",)
        tag_by_class = {}
        for name, tag in tags.items():
            tag_type = tag["type"].lower()
            if tag_type in class_tag_types and tag["to_name"] == box_tag["to_name"]:
                for category in tag["labels"]:
                    tag_by_class[category] = ClassTag(name=name, type=tag_type)
        return cls(
            image_tag=box_tag["to_name"][0],
            data_key=box_tag["inputs"][0]["value"],
            tag_by_class=tag_by_class,
            rectangle_tag=rectangle_tag,
        )

    def regions(self, proposal: Proposal, size_wh: Size, id_prefix: str) -> Iterator[Record]:
        """Yield a prediction's results for the suspect box, and for the suggested boxes if it is misplaced."""
        suggested_class = proposal.suggestion.category
        category = suggested_class if suggested_class in self.tag_by_class else proposal.category
        class_tag = self.tag_by_class[category]
        width, height = size_wh
        for number, (xyxy, caption) in enumerate(_captioned_boxes(proposal)):
            region = {
                "id": f"{id_prefix}-{number}",
                "to_name": self.image_tag,
                "score": proposal.score,
                "meta": {"text": [caption]},
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
            }
            percent_xywh = geometry.to_xywh(geometry.scaled(xyxy, [100 / width, 100 / height]))
            box = dict(zip(export.SIDES, percent_xywh, strict=True)) | {"rotation": 0}
            # With separate tags, the box and its class are two results that share an id.
            if class_tag.type == "labels":
                yield region | {"from_name": self.rectangle_tag, "type": "rectangle", "value": box}
            labelled_box = box | {class_tag.type: [category]}
            yield region | {"from_name": class_tag.name, "type": class_tag.type, "value": labelled_box}


def _captioned_boxes(proposal: Proposal) -> list[tuple[Box, str]]:
    boxes = [(proposal.xyxy, f"{fix_in_words(proposal)} {proposal.reason}")]
    fix = proposal.suggestion
    if proposal.type == "misplaced" and fix.xyxy:
        for xyxy in fix.parts or [fix.xyxy]:
            boxes.append((xyxy, "The suggested box."))
    return boxes
