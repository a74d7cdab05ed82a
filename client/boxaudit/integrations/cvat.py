"""CVAT: proposals become issues on their job and frame. The issues themselves are the only state."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from boxaudit.integrations.adviser import Adviser, ToolApi, fix_in_words, rejection
from boxaudit.integrations.cvat_annotations import Record, job_frames, labels_by_frame
from boxaudit.integrations.cvat_webhook import WebhookListener
from boxaudit_core import geometry
from boxaudit_core.corrections.decisions import SAME_OBJECT_IOU
from boxaudit_core.errors import BoxauditError, ImageError
from boxaudit_core.geometry import Box
from boxaudit_core.records import Proposal
from boxaudit_core.runtime.progress import Progress

PAGE_SIZE = 100
# In pixels: a box that is this close to its issue's has not been edited.
UNEDITED_TOLERANCE = 0.05
# An issue is recognised as boxaudit's by the start of its first comment.
_MESSAGE_START = re.compile(r"boxaudit (missing|wrong class|misplaced|spurious):")


def connect(
    host: str, project: int | None, task: int | None, job: int | None, listen: str | None, **adviser_options: Any
) -> int:
    """Check one job, or those of a task or a project, and return the exit status.

    With `listen`, an address, check each job when it is handed in, until interrupted.
    """
    api = ToolApi(host, "CVAT_ACCESS_TOKEN")
    progress = Progress(True)
    scope = _scope(project, task, job)
    listener = WebhookListener(listen) if listen else None
    jobs = list(_list_all(api, "/api/jobs", **scope)) if job is None else [api.call("GET", f"/api/jobs/{job}")]
    if not jobs and not listener:
        raise BoxauditError("CVAT lists no job there. Check the number, and that the token's user may see it.")

    with Adviser.open(**adviser_options) as adviser:
        checker = JobChecker(api, adviser, progress)

        def check_if_handed_in(job_id: int) -> None:
            # An event may arrive days late, so the job's present state decides.
            record = api.call("GET", f"/api/jobs/{job_id}")
            in_scope = scope.items() <= record.items()
            if in_scope and _is_handed_in(record):
                checker.check(record)

        if listener:
            handed_in = [record["id"] for record in jobs if _is_handed_in(record)]
            listener.serve(check_if_handed_in, handed_in, progress)
        else:
            for record in jobs:
                # In a job that nobody has begun, every object would be missing. It is checked only if it was named.
                if job is not None or _is_begun(api, record):
                    checker.check(record)
    return 2 if checker.failures else 0


def _scope(project: int | None, task: int | None, job: int | None) -> dict[str, int]:
    """The one field, with its value, that selects the jobs to check."""
    options = {"project_id": project, "task_id": task, "id": job}
    scope = {field: value for field, value in options.items() if value is not None}
    if len(scope) != 1:
        raise BoxauditError("Give one of --project, --task and --job.")
    return scope


def _is_handed_in(job: Record) -> bool:
    return job["stage"] == "validation" or (job["stage"] == "annotation" and job["state"] == "completed")


def _is_begun(api: ToolApi, job: Record) -> bool:
    if job.get("state") != "new" or job.get("stage") != "annotation":
        return True
    annotations = api.call("GET", f"/api/jobs/{job['id']}/annotations/")
    return bool(annotations["shapes"] or annotations["tracks"])


def _list_all(api: ToolApi, path: str, **filters: int) -> Iterator[Record]:
    """Yield the results of every page. Pages are fetched by number, since the `next` address could be any host."""
    for page in count(1):
        reply = api.call("GET", path, params={**filters, "page": page, "page_size": PAGE_SIZE})
        yield from reply["results"]
        if not reply.get("next"):
            return


@dataclass(frozen=True)
class Issue:
    """An issue that boxaudit raised earlier."""

    xyxy: Box
    message: str
    is_missing_object: bool
    resolved: bool


class JobChecker:
    def __init__(self, api: ToolApi, adviser: Adviser, progress: Progress) -> None:
        self._api = api
        self._adviser = adviser
        self._progress = progress
        # How many frames could not be checked.
        self.failures = 0

    def check(self, job: Record) -> None:
        """Raise an issue for each proposal that has none yet, open or resolved."""
        if job.get("dimension", "2d") != "2d":
            return
        job_id = job["id"]
        class_names = {label["id"]: label["name"] for label in _list_all(self._api, "/api/labels", job_id=job_id)}
        annotations = self._api.call("GET", f"/api/jobs/{job_id}/annotations/")
        labels = labels_by_frame(annotations, class_names, last_frame=job["stop_frame"])
        issues = self._issues_by_frame(job_id)
        meta = self._api.call("GET", f"/api/jobs/{job_id}/data/meta")

        new_issues = 0
        for frame, name in job_frames(job, meta):
            try:
                image = self._download_frame(job_id, frame)
                proposals = self._adviser.proposals(image, labels[frame], name, name)
            except ImageError as error:
                self.failures += 1
                self._progress.say(f"Job {job_id}, frame {frame} was not checked: {error}")
                continue
            proposals = [proposal for proposal in proposals if proposal.category in class_names.values()]
            for proposal, issue in _match_issues(proposals, issues[frame]):
                if issue is None:
                    self._raise_issue(job_id, frame, proposal)
                    new_issues += 1
                elif _is_dismissed(proposal, issue):
                    self._adviser.record([rejection(proposal, "CVAT")])
        self._progress.say(f"Job {job_id}: {new_issues} new issues. {self._adviser.threshold_note}")

    def _download_frame(self, job_id: int, frame: int) -> bytes:
        params = {"type": "frame", "number": frame, "quality": "original"}
        response = self._api.send("GET", f"/api/jobs/{job_id}/data", params=params)
        if not response.is_success:
            raise ImageError(f"CVAT answered {response.status_code} for it.")
        return response.content

    def _raise_issue(self, job_id: int, frame: int, proposal: Proposal) -> None:
        body = {"job": job_id, "frame": frame, "position": proposal.xyxy, "message": _message(proposal)}
        self._api.call("POST", "/api/issues", json=body)

    def _issues_by_frame(self, job_id: int) -> dict[int, list[Issue]]:
        comments = _list_all(self._api, "/api/comments", job_id=job_id)
        first_messages: dict[int, str] = {}
        for comment in sorted(comments, key=lambda comment: comment["id"]):
            first_messages.setdefault(comment["issue"], comment["message"])

        issues = defaultdict(list)
        for record in _list_all(self._api, "/api/issues", job_id=job_id):
            message = first_messages.get(record["id"], "")
            match = _MESSAGE_START.match(message)
            if match:
                issue = Issue(
                    xyxy=geometry.hull(record["position"]),
                    message=message,
                    is_missing_object=match[1] == "missing",
                    resolved=record["resolved"],
                )
                issues[record["frame"]].append(issue)
        return issues


def _match_issues(proposals: list[Proposal], issues: list[Issue]) -> list[tuple[Proposal, Issue | None]]:
    """Pair each proposal with the issue on the same object, if there is one.

    Another model may give the same suspect another error type, so a pair need only agree on whether it is missing.
    """
    proposal_boxes = geometry.stack(proposal.xyxy for proposal in proposals)
    issue_boxes = geometry.stack(issue.xyxy for issue in issues)
    # Both are (proposals, issues).
    iou = geometry.iou(proposal_boxes, issue_boxes)
    compatible = np.equal.outer(
        [proposal.type == "missing" for proposal in proposals],
        [issue.is_missing_object for issue in issues],
    )
    issue_indices = geometry.greedy_match(iou * compatible, SAME_OBJECT_IOU).tolist()
    matched_issues = [issues[index] if index >= 0 else None for index in issue_indices]
    return list(zip(proposals, matched_issues, strict=True))


def _is_dismissed(proposal: Proposal, issue: Issue) -> bool:
    """Whether the reviewer resolved the issue without changing the label."""
    if not issue.resolved:
        return False
    if proposal.type == "missing":
        return True
    same_box = np.allclose(proposal.xyxy, issue.xyxy, atol=UNEDITED_TOLERANCE)
    same_type_and_class = issue.message.startswith(_message_start(proposal))
    return same_box and same_type_and_class


def _message_start(proposal: Proposal) -> str:
    return f"boxaudit {proposal.type.replace('_', ' ')}: {proposal.category}."


def _message(proposal: Proposal) -> str:
    sentences = [_message_start(proposal), proposal.reason, fix_in_words(proposal)]
    fix = proposal.suggestion
    if proposal.type == "misplaced" and fix.xyxy:
        for x1, y1, x2, y2 in fix.parts or [fix.xyxy]:
            sentences.append(f"Suggested: {x1:.0f}, {y1:.0f} to {x2:.0f}, {y2:.0f}.")
    sentences.append(f"Score {proposal.score:.2f}.")
    return " ".join(sentences)
