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

SIDE = 320
# The crop is this many times the size of the boxes, and no smaller than MIN_CROP pixels.
CONTEXT, MIN_CROP = 2.2, 96


@dataclass(frozen=True)
class Picture:
    """`boxes` are (role, xywh) in the picture's own pixels."""

    jpeg_base64: str
    width: int
    height: int
    boxes: list[tuple[str, Box]]


def picture(proposal: Proposal, sample: Sample) -> Picture | None:
    if not sample.size_wh:
        return None
    roles = [] if proposal.position is None else [("label", proposal.xyxy)]
    if proposal.suggestion.xyxy and proposal.type != "wrong_class":
        roles += [("suggested", box) for box in proposal.suggestion.parts or [proposal.suggestion.xyxy]]
    focus = np.array(
        geometry.hull(geometry.clip(geometry.stack(box for _, box in roles), sample.size_wh).ravel().tolist())
    )
    size = np.minimum(max(CONTEXT * geometry.sizes(focus).max(), MIN_CROP), sample.size_wh)
    corner = np.clip(geometry.centres(focus) - size / 2, 0, sample.size_wh - size)
    return _window(sample, corner, size, roles, proposal.position)


def whole_picture(sample: Sample) -> Picture | None:
    return _window(sample, np.zeros(2), np.array(sample.size_wh), [], None)


def _window(
    sample: Sample, corner: Array, size: Array, roles: list[tuple[str, Box]], but: int | None
) -> Picture | None:
    """Every label is drawn too, `but` the one at that position."""
    if not sample.path or not sample.size_wh:
        return None
    zoom = SIDE / size.max()
    try:
        image = images.decode(sample.path, at_least=int(min(sample.size_wh) * zoom) + 1)
    except ImageError:
        return None
    window = geometry.clip(
        np.hstack([corner, corner + size]) * np.tile(np.divide(image.size, sample.size_wh), 2), image.size
    )
    width, height = np.maximum((size * zoom).round(), 1).astype(int).tolist()
    encoded = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC, tuple(window)).save(encoded, "JPEG", quality=80)

    others = geometry.stack(label.xyxy for i, label in enumerate(sample.labels) if i != but)
    others = others[np.isfinite(others).all(1)]
    in_view = others[geometry.inside(others, np.hstack([corner, corner + size])[None])[:, 0] > 0]
    boxes = [
        (role, geometry.rounded(geometry.to_xywh(tuple((np.array(box) - np.tile(corner, 2)) * zoom))))
        for role, box in [*(("other", box) for box in in_view), *roles]
    ]
    return Picture(base64.b64encode(encoded.getvalue()).decode(), width, height, boxes)
