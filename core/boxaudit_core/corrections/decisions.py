"""Reviewers' decisions, and the file that stores them.

The file has one line of JSON for each decision. Lines are only ever appended, so it merges well in git.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from marshmallow import ValidationError, fields, validate

from boxaudit_core import geometry
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Array, Box
from boxaudit_core.records import ERROR_TYPES, ErrorType, LabelId, Proposal, Suggestion, schemas

FILE = "decisions.jsonl"
FORMAT_VERSION = 1

Verdict = Literal["accept", "reject", "unsure", "checked", "undo"]
Origin = Literal["proposal", "reviewer", "sample"]

# The box of a detected object changes from fit to fit, but keeps at least this IoU with the earlier box.
SAME_OBJECT_IOU = 0.5
# Rounding to hundredths of a pixel moves a side of an unedited label by less than this many pixels.
SAME_BOX_TOLERANCE = 0.025


@dataclass(frozen=True, slots=True)
class Decision:
    """One decision of a reviewer.

    `image`, `type`, `category`, `xyxy`, `annotation_id` and `position` say what was judged, as in a `Proposal`.

    Attributes:
        id: Identifies the decision.
        by: The reviewer's name.
        at: The time, in ISO 8601.
        verdict: "accept", "reject" or "unsure" judges a suspected error. "checked" ends the review of one image of
            the random sample, and "undo" withdraws a decision.
        origin: "proposal" if the model raised the error, "reviewer" if the reviewer did, and "sample" if it was
            decided during the review of the random sample.
        fix: For "accept": what the label should become.
        labels: For "checked": how many labels the image had.
        undoes: For "undo": the id of the withdrawn decision.
        replaces: The id of an earlier decision on the same proposal, whose box may come from another audit.
    """

    id: str
    by: str
    at: str
    verdict: Verdict
    origin: Origin
    image: str
    type: ErrorType | None = None
    category: str | None = None
    xyxy: Box | None = None
    annotation_id: LabelId | None = None
    position: int | None = None
    fix: Suggestion | None = None
    labels: int | None = None
    undoes: str | None = None
    replaces: str | None = None

    def is_on(self, category: str | None, xyxy: Box | None) -> bool:
        """Whether the decision is about exactly this class and box, allowing for rounding."""
        if not self.xyxy or not xyxy or self.category != category:
            return False
        return all(abs(a - b) < SAME_BOX_TOLERANCE for a, b in zip(self.xyxy, xyxy, strict=True))


class DecisionSchema(schemas.RecordSchema):
    record = Decision
    id = fields.String(required=True)
    by = fields.String(required=True)
    at = fields.String(required=True)
    verdict = fields.String(required=True, validate=validate.OneOf(get_args(Verdict)))
    origin = fields.String(required=True, validate=validate.OneOf(get_args(Origin)))
    image = fields.String(required=True)
    type = fields.String(validate=validate.OneOf(ERROR_TYPES))
    category = fields.String()
    xyxy = schemas.BoxField()
    annotation_id = schemas.IdField()
    position = fields.Integer()
    fix = fields.Nested(schemas.SuggestionSchema)
    labels = fields.Integer()
    undoes = fields.String()
    replaces = fields.String()


def now() -> str:
    """The present time, for `Decision.at`. These strings sort by time."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def read_decisions(file: Path) -> list[Decision]:
    """Read the decisions that have not been undone, oldest first. A file that does not exist has none."""
    decisions = _parse_lines(file)
    undone_ids = {decision.undoes for decision in decisions}
    # By id, so that a line that appears twice counts once.
    by_id = {}
    for decision in decisions:
        if decision.verdict != "undo" and decision.id not in undone_ids:
            by_id[decision.id] = decision
    return sorted(by_id.values(), key=lambda decision: decision.at)


def _parse_lines(file: Path) -> list[Decision]:
    schema = DecisionSchema()
    decisions = []
    for number, line in enumerate(_read_complete_lines(file).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            document = json.loads(line)
            if document["format_version"] > FORMAT_VERSION:
                raise BoxauditError(f"{file}, line {number}, was written by a later boxaudit. Upgrade this one.")
            decisions.append(schema.load(document))
        except (ValueError, TypeError, KeyError, ValidationError) as error:
            raise BoxauditError(f"{file}, line {number}, is no decision. Mend or remove that line.") from error
    return decisions


def record_decision(file: Path, decision: Decision) -> None:
    """Append a decision to the file, and return once it is on the disk."""
    document = {key: value for key, value in DecisionSchema().dump(decision).items() if value is not None}
    line = json.dumps({"format_version": FORMAT_VERSION, **document}).encode() + b"\n"
    with file.open("a+b") as stream:
        stream.seek(max(stream.tell() - 1, 0))
        last_byte = stream.read(1)
        if last_byte not in (b"", b"\n"):
            # Either a crash cut the last line short, or the line is complete and lacks only its newline.
            complete_lines = _read_complete_lines(file)
            stream.truncate(len(complete_lines))
            if complete_lines and not complete_lines.endswith(b"\n"):
                line = b"\n" + line
        stream.write(line)
        stream.flush()
        os.fsync(stream.fileno())


def _read_complete_lines(file: Path) -> bytes:
    """Read the file, without a last line that a crash cut short.

    That line is safe to drop: the review page never confirmed its decision, so the reviewer will be asked again.
    """
    data = file.read_bytes() if file.exists() else b""
    earlier_lines, newline, last_line = data.rpartition(b"\n")
    try:
        json.loads(last_line)
    except ValueError:
        return earlier_lines + newline
    return data


def decided(proposals: Sequence[Proposal], decisions: Iterable[Decision]) -> dict[int, Decision]:
    """Map the rank of each decided proposal, which is its index, to the latest decision on it.

    `decisions` must be oldest first. They are matched by box and class, so they may come from an earlier audit.
    """
    decisions_by_image = defaultdict(list)
    for decision in decisions:
        if decision.xyxy and decision.origin != "sample":
            decisions_by_image[decision.image].append(decision)

    ranks_by_image = defaultdict(list)
    for rank, proposal in enumerate(proposals):
        if proposal.image in decisions_by_image:
            ranks_by_image[proposal.image].append(rank)

    decision_by_rank = {}
    for image, ranks in ranks_by_image.items():
        candidates = [proposals[rank] for rank in ranks]
        candidates_xyxy = geometry.stack(candidate.xyxy for candidate in candidates)
        for decision in decisions_by_image[image]:
            row = _match_proposal(decision, candidates, candidates_xyxy)
            if row is not None:
                decision_by_rank[ranks[row]] = decision
    return decision_by_rank


def _match_proposal(decision: Decision, candidates: Sequence[Proposal], candidates_xyxy: Array) -> int | None:
    """The index of the one proposal that a decision is about: of those it applies to, that with the highest IoU."""
    ious = geometry.paired_iou(candidates_xyxy, np.array(decision.xyxy))
    for row in np.argsort(-ious, kind="stable"):
        if ious[row] >= SAME_OBJECT_IOU and _applies_to(decision, candidates[row]):
            return int(row)
    return None


def _applies_to(decision: Decision, proposal: Proposal) -> bool:
    if decision.type != proposal.type:
        return False
    if proposal.type == "missing":
        # Another fit may give the same object another class, so a decision on a proposal holds for any class.
        # But a box that the reviewer drew with another class may be on another object.
        return decision.origin == "proposal" or decision.category == proposal.category
    return decision.is_on(proposal.category, proposal.xyxy)


def not_rejected(proposals: Sequence[Proposal], decisions: Iterable[Decision]) -> list[Proposal]:
    rejected = {rank for rank, decision in decided(proposals, decisions).items() if decision.verdict == "reject"}
    return [proposal for rank, proposal in enumerate(proposals) if rank not in rejected]


def accepted(decisions: Iterable[Decision]) -> list[Decision]:
    """The "accept" decisions that no later decision overrules. `decisions` must be oldest first."""
    in_force_by_image: dict[str, list[Decision]] = defaultdict(list)
    for later in decisions:
        in_force = [earlier for earlier in in_force_by_image[later.image] if not _overrules(later, earlier)]
        in_force_by_image[later.image] = [*in_force, later]
    all_in_force = chain.from_iterable(in_force_by_image.values())
    return [decision for decision in all_in_force if decision.verdict == "accept"]


def _overrules(later: Decision, earlier: Decision) -> bool:
    if later.replaces == earlier.id:
        return True
    return later.type == earlier.type and earlier.is_on(later.category, later.xyxy)
