"""CVAT: proposals become issues on their job and frame. The issues themselves are the only state."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

import numpy as np

from boxaudit.integrations import webhook
from boxaudit.integrations.adviser import Adviser, Tool, fix_in_words, rejection
from boxaudit_core import geometry
from boxaudit_core.corrections.decisions import SAME_OBJECT
from boxaudit_core.errors import BoxauditError, ImageError
from boxaudit_core.geometry import Box
from boxaudit_core.records import Label, Proposal
from boxaudit_core.runtime.progress import Progress

# How an issue's first comment starts. That is how it is known again.
_MARK = re.compile(r"boxaudit (missing|wrong class|misplaced|spurious):")
Record = dict[str, Any]


class Cvat:
    def __init__(self, api: Tool, adviser: Adviser, shown: Progress) -> None:
        self._api, self._adviser, self._shown = api, adviser, shown
        self.failures = 0

    def check(self, job: Record) -> None:
        """Raises an issue for each proposal that has none, open or resolved."""
        if job.get("dimension", "2d") != "2d":
            return
        id, raised = job["id"], 0
        names = {label["id"]: label["name"] for label in listed(self._api, "/api/labels", job_id=id)}
        labels = _labels(self._api.call("GET", f"/api/jobs/{id}/annotations/"), names, job["stop_frame"])
        issues = self._issues(id)
        for frame, name in _frames(job, self._api.call("GET", f"/api/jobs/{id}/data/meta")):
            asked = {"type": "frame", "number": frame, "quality": "original"}
            try:
                if not (picture := self._api.send("GET", f"/api/jobs/{id}/data", params=asked)).is_success:
                    raise ImageError(f"CVAT answered {picture.status_code} for it.")
                proposals = self._adviser.proposals(picture.content, labels[frame], name, name)
            except ImageError as error:
                self.failures += 1
                self._shown.say(f"Job {id}, frame {frame} was not checked: {error}")
                continue
            for proposal, issue in _with_issues([p for p in proposals if p.category in names.values()], issues[frame]):
                if issue is None:
                    body = {"job": id, "frame": frame, "position": proposal.xyxy, "message": _message(proposal)}
                    self._api.call("POST", "/api/issues", json=body)
                    raised += 1
                elif issue["resolved"] and _left_as_it_was(proposal, issue):
                    self._adviser.record([rejection(proposal, "CVAT")])
        self._shown.say(f"Job {id}: {raised} new issues.")

    def _issues(self, job: int) -> dict[int, list[Record]]:
        """Ours, by frame, each with its `type` and `message`."""
        comments = sorted(listed(self._api, "/api/comments", job_id=job), key=lambda comment: -comment["id"])
        first, found = {comment["issue"]: comment["message"] for comment in comments}, defaultdict(list)
        for issue in listed(self._api, "/api/issues", job_id=job):
            if mark := _MARK.match(message := first.get(issue["id"], "")):
                found[issue["frame"]].append(issue | {"type": mark[1].replace(" ", "_"), "message": message})
        return found


def listed(api: Tool, path: str, **filters: int) -> Iterator[Record]:
    """By page number, since the address of the next page is the server's to choose."""
    for page in count(1):
        reply = api.call("GET", path, params={**filters, "page": page, "page_size": 100})
        yield from reply["results"]
        if not reply.get("next"):
            return


def _with_issues(proposals: list[Proposal], issues: list[Record]) -> list[tuple[Proposal, Record | None]]:
    """Another model may give the same suspicion another type, so only missing and not missing are told apart."""
    overlap = geometry.iou(geometry.stack(p.xyxy for p in proposals), geometry.stack(_place(one) for one in issues))
    alike = np.equal.outer([p.type == "missing" for p in proposals], [one["type"] == "missing" for one in issues])
    match = geometry.match_once(overlap * alike, SAME_OBJECT).tolist()
    return [(proposal, issues[at] if at >= 0 else None) for proposal, at in zip(proposals, match, strict=True)]


def _place(issue: Record) -> Box:
    return geometry.hull(issue["position"])


def _left_as_it_was(proposal: Proposal, issue: Record) -> bool:
    """Then resolving the issue dismissed it. Otherwise the reviewer mended the label."""
    same_box = np.allclose(proposal.xyxy, _place(issue), atol=0.05)
    return proposal.type == "missing" or (same_box and issue["message"].startswith(_opening(proposal)))


def _opening(proposal: Proposal) -> str:
    return f"boxaudit {proposal.type.replace('_', ' ')}: {proposal.category}."


def _message(proposal: Proposal) -> str:
    fix = proposal.suggestion
    boxes = (fix.parts or [fix.xyxy]) if proposal.type == "misplaced" and fix.xyxy else []
    where = "".join(" Suggested: {:.0f}, {:.0f} to {:.0f}, {:.0f}.".format(*box) for box in boxes)
    return f"{_opening(proposal)} {proposal.reason} {fix_in_words(proposal)}{where} Score {proposal.score:.2f}."


def _frames(job: Record, meta: Record) -> Iterator[tuple[int, str]]:
    """Each frame's number in its task, and its name as an export has it."""
    numbers, included = range(job["start_frame"], job["stop_frame"] + 1), meta.get("included_frames")
    step = int(found[0]) if (found := re.search(r"\d+", meta.get("frame_filter") or "")) else 1
    skipped, named = set(meta["deleted_frames"]), job.get("mode") != "interpolation"
    for index, frame in enumerate(numbers):
        # A ground-truth job has some of the frames, which it numbers as its source does.
        source = meta.get("start_frame", 0) + index * step
        if frame not in skipped and (included is None or source in included):
            yield frame, meta["frames"][index]["name"] if named else f"frame_{source:06}"


def _labels(annotations: Record, names: dict[int, str], last_frame: int) -> dict[int, list[Label]]:
    """By frame. Only rectangles are judged, but an object with another shape is not missing."""
    found: dict[int, list[Label]] = defaultdict(list)
    shapes = [(shape, shape, shape["frame"], _box(shape)) for shape in annotations["shapes"]]
    for track in annotations["tracks"]:
        keys = sorted(track["shapes"], key=lambda shape: shape["frame"])
        for key, following in pairwise([*keys, *(last | {"frame": last_frame + 1} for last in keys[-1:])]):
            if (start := _box(key)) and (end := _box(following) or start):
                between = np.linspace(start, end, max(following["frame"] - key["frame"], 0), endpoint=False)
                shapes += [(track, key, key["frame"] + n, geometry.rounded(box)) for n, box in enumerate(between)]
    for owner, shape, frame, xyxy in shapes:
        if xyxy and not shape.get("outside"):
            category, other_shape = names.get(owner["label_id"], ""), shape["type"] != "rectangle"
            found[frame].append(Label(owner.get("id") or 0, category, xyxy, difficult=other_shape))
    return found


def _box(shape: Record) -> Box | None:
    points = shape.get("points") or []
    if shape["type"] not in ("rectangle", "polygon", "cuboid", "ellipse", "mask") or len(points) < 4:
        return None
    if shape["type"] == "ellipse":
        points = [*points[2:], 2 * points[0] - points[2], 2 * points[1] - points[3]]
    # A mask's runs are followed by its box.
    x1, y1, x2, y2 = xyxy = geometry.hull(points[-4:] if shape["type"] == "mask" else points)
    return geometry.rotated(xyxy, turn, ((x1 + x2) / 2, (y1 + y2) / 2)) if (turn := shape.get("rotation")) else xyxy


def connect(
    host: str, project: int | None, task: int | None, job: int | None, listen: str | None, **advice: Any
) -> int:
    api, shown = Tool(host, "CVAT_ACCESS_TOKEN"), Progress(True)
    scope = {
        name: value for name, value in (("project_id", project), ("task_id", task), ("id", job)) if value is not None
    }
    if len(scope) != 1:
        raise BoxauditError("Give one of --project, --task and --job.")
    hook = webhook.Listener(listen) if listen else None
    jobs = [api.call("GET", f"/api/jobs/{job}")] if job is not None else list(listed(api, "/api/jobs", **scope))
    if not jobs and not hook:
        raise BoxauditError("CVAT lists no job there. Check the number, and that the token's user may see it.")
    with Adviser.open(**advice) as adviser:
        cvat = Cvat(api, adviser, shown)

        def if_due(id: int) -> None:
            """By the job's present state, since an event may arrive days late."""
            now = api.call("GET", f"/api/jobs/{id}")
            if scope.items() <= now.items() and _is_handed_in(now):
                cvat.check(now)

        if hook:
            hook.serve(if_due, [one["id"] for one in jobs if _is_handed_in(one)], shown)
        for one in jobs:
            if (
                job is not None
                or one.get("state") != "new"
                or one.get("stage") != "annotation"
                or _has_shapes(api, one)
            ):
                cvat.check(one)
    return 2 if cvat.failures else 0


def _is_handed_in(job: Record) -> bool:
    return job["stage"] == "validation" or (job["stage"] == "annotation" and job["state"] == "completed")


def _has_shapes(api: Tool, job: Record) -> bool:
    """In a job that nobody has begun, every object would be missing."""
    annotations = api.call("GET", f"/api/jobs/{job['id']}/annotations/")
    return bool(annotations["shapes"] or annotations["tracks"])
