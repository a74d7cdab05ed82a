"""Pictures for a page: a crop around a proposal or a whole image, and the boxes to draw over that."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from boxaudit_core import geometry, images
from boxaudit_core.errors import ImageError
from boxaudit_core.geometry import Array, Box
from boxaudit_core.records import Proposal, Sample

# The longer side of a picture, in pixels.
SIDE = 320
JPEG_QUALITY = 80
# A crop is this many times the size of the proposal's boxes, and no smaller than MIN_CROP pixels.
CONTEXT = 2.2
MIN_CROP = 96
# How many pictures a page makes at once.
PICTURE_THREADS = 4


@dataclass(frozen=True)
class Picture:
    """`boxes` are (role, xywh) in the picture's own pixels. A role is "label", "suggested" or "other"."""

    jpeg_base64: str
    width: int
    height: int
    boxes: list[tuple[str, Box]]


def proposal_picture(proposal: Proposal, sample: Sample) -> Picture | None:
    """Crop around a proposal's label and suggested boxes. None if the image cannot be read."""
    if not sample.size_wh:
        return None
    highlighted = []
    if proposal.position is not None:
        highlighted.append(("label", proposal.xyxy))
    suggestion = proposal.suggestion
    if suggestion.xyxy and proposal.type != "wrong_class":
        for xyxy in suggestion.parts or [suggestion.xyxy]:
            highlighted.append(("suggested", xyxy))

    boxes = geometry.clip(geometry.stack(xyxy for _, xyxy in highlighted), sample.size_wh)
    hull = np.array(geometry.hull(boxes.ravel().tolist()))
    side = max(CONTEXT * geometry.sizes(hull).max(), MIN_CROP)
    crop_wh = np.minimum(side, sample.size_wh)
    corner_xy = np.clip(geometry.centres(hull) - crop_wh / 2, 0, sample.size_wh - crop_wh)
    return _crop(sample, corner_xy, crop_wh, highlighted, skip_position=proposal.position)


def whole_picture(sample: Sample) -> Picture | None:
    """Shrink a whole image, with its labels. None if the image cannot be read."""
    return _crop(sample, corner_xy=np.zeros(2), crop_wh=np.array(sample.size_wh), highlighted=[], skip_position=None)


def _crop(
    sample: Sample, corner_xy: Array, crop_wh: Array, highlighted: list[tuple[str, Box]], skip_position: int | None
) -> Picture | None:
    """Picture a region with the `highlighted` (role, xyxy) boxes, and every label but the one at `skip_position`."""
    if not sample.path or not sample.size_wh:
        return None
    zoom = SIDE / crop_wh.max()
    try:
        image = images.decode(sample.path, at_least=int(min(sample.size_wh) * zoom) + 1)
    except ImageError:
        return None

    crop_xyxy = np.hstack([corner_xy, corner_xy + crop_wh])
    # The decoder may have scaled the image down.
    decoded_scale = np.tile(np.divide(image.size, sample.size_wh), 2)
    region = geometry.clip(crop_xyxy * decoded_scale, image.size)
    width, height = np.maximum((crop_wh * zoom).round(), 1).astype(int).tolist()
    jpeg = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC, tuple(region)).save(jpeg, "JPEG", quality=JPEG_QUALITY)

    others = [("other", xyxy) for xyxy in _labels_in_view(sample, crop_xyxy, skip_position)]
    boxes = []
    for role, xyxy in [*others, *highlighted]:
        in_picture = (np.array(xyxy) - np.tile(corner_xy, 2)) * zoom
        boxes.append((role, geometry.rounded(geometry.to_xywh(tuple(in_picture)))))
    return Picture(jpeg_base64=base64.b64encode(jpeg.getvalue()).decode(), width=width, height=height, boxes=boxes)


def _labels_in_view(sample: Sample, crop_xyxy: Array, skip_position: int | None) -> Array:
    """The (N, 4) boxes of the labels that overlap the crop."""
    boxes = geometry.stack(label.xyxy for position, label in enumerate(sample.labels) if position != skip_position)
    boxes = boxes[np.isfinite(boxes).all(1)]
    share_inside = geometry.ioa(boxes, crop_xyxy[None])[:, 0]
    return boxes[share_inside > 0]
