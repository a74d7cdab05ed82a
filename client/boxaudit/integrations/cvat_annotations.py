"""Reads a CVAT job's frames, shapes and tracks as the API gives them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Box
from boxaudit_core.records import Label

Record = dict[str, Any]
_SHAPES_WITH_AREA = ("rectangle", "polygon", "cuboid", "ellipse", "mask")


def job_frames(job: Record, meta: Record) -> Iterator[tuple[int, str]]:
    """Yield each frame's number in its task, and the name that it has in an export. Deleted frames are left out."""
    # A task that takes every fifth frame of its source has the filter "step=5".
    step_match = re.search(r"\d+", meta.get("frame_filter") or "")
    step = int(step_match[0]) if step_match else 1
    deleted_frames = set(meta["deleted_frames"])
    # A ground-truth job includes only some frames, and lists them by their numbers in the source.
    included_frames = meta.get("included_frames")
    is_video = job.get("mode") == "interpolation"

    for index, frame in enumerate(range(job["start_frame"], job["stop_frame"] + 1)):
        source_frame = meta.get("start_frame", 0) + index * step
        if frame in deleted_frames:
            continue
        if included_frames is not None and source_frame not in included_frames:
            continue
        name = f"frame_{source_frame:06}" if is_video else meta["frames"][index]["name"]
        yield frame, name


def labels_by_frame(annotations: Record, class_names: dict[int, str], last_frame: int) -> dict[int, list[Label]]:
    """Turn shapes and tracks into labels. Looking up a frame without any gives an empty list."""
    labels: dict[int, list[Label]] = defaultdict(list)

    def add(annotation: Record, shape: Record, frame: int, xyxy: Box) -> None:
        if shape.get("outside"):
            return
        label = Label(
            id=annotation.get("id") or 0,
            category=class_names.get(annotation["label_id"], ""),
            xyxy=xyxy,
            # Only rectangles are judged. Other shapes are kept, so that their objects are not reported as missing.
            difficult=shape["type"] != "rectangle",
        )
        labels[frame].append(label)

    for shape in annotations["shapes"]:
        xyxy = _bounding_box(shape)
        if xyxy:
            add(shape, shape, shape["frame"], xyxy)
    for track in annotations["tracks"]:
        for keyframe, frame, xyxy in _interpolate(track, last_frame):
            add(track, keyframe, frame, xyxy)
    return labels


def _interpolate(track: Record, last_frame: int) -> Iterator[tuple[Record, int, Box]]:
    """For each frame of a track, yield the latest keyframe, the frame's number and the linearly interpolated box."""
    keyframes = sorted(track["shapes"], key=lambda shape: shape["frame"])
    if not keyframes:
        return
    # The last keyframe holds until the end of the job.
    keyframes.append(keyframes[-1] | {"frame": last_frame + 1})
    for keyframe, next_keyframe in pairwise(keyframes):
        start = _bounding_box(keyframe)
        if not start:
            continue
        end = _bounding_box(next_keyframe) or start
        frame_count = max(next_keyframe["frame"] - keyframe["frame"], 0)
        for offset, box in enumerate(np.linspace(start, end, frame_count, endpoint=False)):
            yield keyframe, keyframe["frame"] + offset, geometry.rounded(box)


def _bounding_box(shape: Record) -> Box | None:
    points = shape.get("points") or []
    if shape["type"] not in _SHAPES_WITH_AREA or len(points) < 4:
        return None
    if shape["type"] == "ellipse":
        # An ellipse is its centre and one corner of its box. The opposite corner is that one, mirrored.
        centre_x, centre_y, corner_x, corner_y = points[:4]
        points = [*points[2:], 2 * centre_x - corner_x, 2 * centre_y - corner_y]
    elif shape["type"] == "mask":
        # A mask is its run lengths, followed by its box.
        points = points[-4:]

    xyxy = geometry.hull(points)
    degrees = shape.get("rotation")
    if not degrees:
        return xyxy
    x1, y1, x2, y2 = xyxy
    centre = ((x1 + x2) / 2, (y1 + y2) / 2)
    return geometry.rotated(xyxy, degrees, centre)
