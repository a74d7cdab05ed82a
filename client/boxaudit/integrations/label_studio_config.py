"""What a Label Studio project's labelling config allows, and a proposal in those terms."""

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
class Controls:
    """The tags of the labelling config that draw boxes, and the image that they draw on."""

    to_name: str
    data_key: str
    # For each class, the tag that declares it and that tag's type.
    tag_of: dict[str, tuple[str, str]]
    # A tag that draws boxes with no class of their own.
    rectangle: str | None

    @classmethod
    def of(cls, config: dict[str, Record]) -> "Controls":
        drawing = {name: tag for name, tag in config.items() if tag["type"].lower() in export.BOX_TYPES}
        if len({to for tag in drawing.values() for to in tag["to_name"]}) != 1:
            raise BoxauditError("The project's labelling config must draw rectangles on exactly one image.")
        first = next(iter(drawing.values()))
        rectangle = next((name for name, tag in drawing.items() if tag["type"] == "Rectangle"), None)
        kinds = export.CLASS_KEYS if rectangle else ("rectanglelabels",)
        own = {
            name: tag
            for name, tag in config.items()
            if tag["type"].lower() in kinds and tag["to_name"] == first["to_name"]
        }
        tag_of = {label: (name, tag["type"].lower()) for name, tag in own.items() for label in tag["labels"]}
        return cls(first["to_name"][0], first["inputs"][0]["value"], tag_of, rectangle)

    def regions(self, proposal: Proposal, size_wh: Size, id: str) -> Iterator[Record]:
        """The suspect box, and its fix where that lies elsewhere."""
        fix, told = proposal.suggestion, f"{fix_in_words(proposal)} {proposal.reason}"
        category = fix.category if fix.category in self.tag_of else proposal.category
        boxes: list[tuple[Box, str]] = [(proposal.xyxy, told)]
        if proposal.type == "misplaced" and fix.xyxy:
            boxes += [(box, "The suggested box.") for box in fix.parts or [fix.xyxy]]
        for number, (xyxy, text) in enumerate(boxes):
            (tag, kind), percent = self.tag_of[category], geometry.scaled(xyxy, [100 / side for side in size_wh])
            value = dict(zip(export.SIDES, geometry.to_xywh(percent), strict=True)) | {"rotation": 0}
            region = {
                "id": f"{id}-{number}",
                "to_name": self.to_name,
                "score": proposal.score,
                "meta": {"text": [text]},
            }
            region |= {"original_width": size_wh[0], "original_height": size_wh[1], "image_rotation": 0}
            if kind == "labels":
                yield region | {"from_name": self.rectangle, "type": "rectangle", "value": value}
            yield region | {"from_name": tag, "type": kind, "value": value | {kind: [category]}}
