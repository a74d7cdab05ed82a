"""What reviewers decided. The file is a line of JSON for each decision, only ever added to, so it merges in git."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from marshmallow import ValidationError, fields, validate

from boxaudit_core import geometry
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Box
from boxaudit_core.records import ERROR_TYPES, ErrorType, LabelId, Proposal, Suggestion, schemas

FILE, FORMAT_VERSION = "decisions.jsonl", 1
# "checked" ends the review of one image of the random sample, and "undo" takes a decision back.
Verdict = Literal["accept", "reject", "unsure", "checked", "undo"]
Origin = Literal["proposal", "reviewer", "sample"]
# A found object's box changes from fit to fit, but still overlaps the old one this much.
SAME_OBJECT = 0.5
# In pixels: what rounding to hundredths can do to the box of a label that nobody has touched.
SAME_PLACE = 0.025


@dataclass(frozen=True, slots=True)
class Decision:
    """`type` to `position` say what was judged, as a proposal does. `fix` is what an accepted one should become."""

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
    # For "checked": how many labels the image had.
    labels: int | None = None
    undoes: str | None = None
    # An earlier decision on the same proposal, perhaps as another audit had it.
    replaces: str | None = None

    def is_on(self, category: str | None, xyxy: Box | None) -> bool:
        """Whether it judged just that class and box."""
        if not (self.xyxy and xyxy and self.category == category):
            return False
        return all(abs(own - other) < SAME_PLACE for own, other in zip(self.xyxy, xyxy, strict=True))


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
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def read_decisions(file: Path) -> list[Decision]:
    """Those that stand, oldest first."""
    schema, made = DecisionSchema(), []
    for number, line in enumerate(_whole_lines(file).splitlines(), 1):
        if line.strip():
            try:
                plain = json.loads(line)
                if plain["format_version"] > FORMAT_VERSION:
                    raise BoxauditError(f"{file}, line {number}, was written by a later boxaudit. Upgrade this one.")
                made.append(schema.load(plain))
            except (ValueError, TypeError, KeyError, ValidationError) as error:
                raise BoxauditError(f"{file}, line {number}, is no decision. Mend or remove that line.") from error
    undone = {decision.undoes for decision in made}
    standing = {d.id: d for d in made if d.verdict != "undo" and d.id not in undone}
    return sorted(standing.values(), key=lambda decision: decision.at)


def record_decision(file: Path, decision: Decision) -> None:
    """Returns once the decision is on the disk."""
    plain = {key: value for key, value in DecisionSchema().dump(decision).items() if value is not None}
    line = json.dumps({"format_version": FORMAT_VERSION, **plain}).encode() + b"\n"
    with file.open("a+b") as stream:
        stream.seek(max(stream.tell() - 1, 0))
        if stream.read(1) not in (b"", b"\n"):
            stream.truncate(len(whole := _whole_lines(file)))
            line = line if whole.endswith(b"\n") or not whole else b"\n" + line
        stream.write(line)
        stream.flush()
        os.fsync(stream.fileno())


def _whole_lines(file: Path) -> bytes:
    """Less a last line that a crash cut short. The page never went on from that decision."""
    data = file.read_bytes() if file.exists() else b""
    head, newline, tail = data.rpartition(b"\n")
    try:
        json.loads(tail)
    except ValueError:
        return head + newline
    return data


def decided(proposals: Sequence[Proposal], decisions: Iterable[Decision]) -> dict[int, Decision]:
    """For each proposal that has one, by its rank, the latest decision. This holds across audits."""
    by_image, found = defaultdict(list), {}
    for decision in decisions:
        if decision.xyxy and decision.origin != "sample":
            by_image[decision.image].append(decision)
    ranks_of = defaultdict(list)
    for rank, proposal in enumerate(proposals):
        if proposal.image in by_image:
            ranks_of[proposal.image].append(rank)
    for image, ranks in ranks_of.items():
        boxes = geometry.stack(proposals[rank].xyxy for rank in ranks)
        for decision in by_image[image]:
            # A decision is about one proposal: the nearest that fits.
            overlap = geometry.paired_iou(boxes, np.array(decision.xyxy))
            near = (ranks[row] for row in np.argsort(-overlap, kind="stable") if overlap[row] >= SAME_OBJECT)
            for rank in islice((rank for rank in near if _fits(decision, proposals[rank])), 1):
                found[rank] = decision
    return found


def not_rejected(proposals: Sequence[Proposal], decisions: Iterable[Decision]) -> list[Proposal]:
    rejected = {rank for rank, decision in decided(proposals, decisions).items() if decision.verdict == "reject"}
    return [proposal for rank, proposal in enumerate(proposals) if rank not in rejected]


def _fits(decision: Decision, proposal: Proposal) -> bool:
    if decision.type == proposal.type == "missing":
        # Another fit may take the object for another class. But a label that was drawn may be on another object.
        return decision.origin == "proposal" or decision.category == proposal.category
    return decision.type == proposal.type and decision.is_on(proposal.category, proposal.xyxy)


def accepted(decisions: Iterable[Decision]) -> list[Decision]:
    """Those that no later decision about the same thing overrules."""
    standing: dict[str, list[Decision]] = defaultdict(list)
    for later in decisions:
        others = (d for d in standing[later.image] if d.type != later.type or not d.is_on(later.category, later.xyxy))
        standing[later.image] = [*(d for d in others if d.id != later.replaces), later]
    return [decision for own in standing.values() for decision in own if decision.verdict == "accept"]
