"""The state of a review: what the page shows, and the decisions that it sends. Boxes here are xyxy."""

import io
import threading
import uuid
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate

from boxaudit.reports.shortlist import shortlisted_ranks
from boxaudit.review.sample import checked_so_far, random_order
from boxaudit_core import geometry, images, rules
from boxaudit_core.corrections import decisions, fixes
from boxaudit_core.corrections.decisions import Decision
from boxaudit_core.records import ERROR_TYPES, Dataset, ErrorType, Label, Report, Sample, Suggestion
from boxaudit_core.statistics import intervals

# Precision is also given over this many of the latest decisions, since it falls on the way down the list.
RECENT_DECISIONS = 20
# In pixels.
MAX_PICTURE_SIDE = 6000
MIN_BOX_SIDE = 0.01
JPEG_QUALITY = 95
# In hex digits.
DECISION_ID_LENGTH = 16


class _FixSchema(Schema):
    """What a label should become. No boxes removes it, and several split it."""

    category = fields.String(required=True, validate=validate.Length(min=1))
    boxes = fields.List(fields.List(fields.Float(), validate=validate.Length(equal=4)), required=True)


class _DecisionRequestSchema(Schema):
    """A decision on the proposal at `rank`, else on the label at `position`, else on a label that was drawn.

    `image` is an index into the dataset. `blind` is true in the random sample, where no proposal is shown.
    """

    verdict = fields.String(required=True, validate=validate.OneOf(["accept", "reject", "unsure", "checked"]))
    rank = fields.Integer(load_default=None, validate=validate.Range(min=0))
    image = fields.Integer(required=True, validate=validate.Range(min=0))
    position = fields.Integer(load_default=None, validate=validate.Range(min=0))
    blind = fields.Boolean(load_default=False)
    fix = fields.Nested(_FixSchema, load_default=None)


class Session:
    """One reviewer's work on one report. Each public method answers one of the page's requests."""

    def __init__(self, report: Report, dataset: Dataset, decisions_file: Path, reviewer: str) -> None:
        self._report = report
        self._samples = dataset.samples
        self._decisions_file = decisions_file
        self._reviewer = reviewer

        self._image_index = {sample.name: index for index, sample in enumerate(dataset.samples)}
        proposed_classes = [proposal.category for proposal in report.proposals]
        self._classes = list(dict.fromkeys([*dataset.classes, *proposed_classes]))
        self._sample_order = random_order(sample.name for sample in dataset.samples if sample.path)
        self._ranks_by_image: dict[str, list[int]] = {}
        for rank, proposal in enumerate(report.proposals):
            self._ranks_by_image.setdefault(proposal.image, []).append(rank)

        self._lock = threading.Lock()
        # Every decision that has not been undone, oldest first.
        self._decisions: list[Decision] = []
        self._decision_by_rank: dict[int, Decision] = {}
        self._reload()

    def overview(self) -> dict[str, Any]:
        """What the page needs to filter the proposals: their types, classes and scores, as one list each.

        `shortlist` has the ranks that are listed until the reviewer sets a lowest score.
        """
        proposals = self._report.proposals
        class_index = {name: index for index, name in enumerate(self._classes)}
        with self._lock:
            self._reload()  # a colleague may have added decisions to the file
            return {
                "dataset": self._report.dataset,
                "calibrated": self._report.method == "calibrated",
                "reviewer": self._reviewer,
                "classes": self._classes,
                "types": ERROR_TYPES,
                "type": [ERROR_TYPES.index(proposal.type) for proposal in proposals],
                "category": [class_index[proposal.category] for proposal in proposals],
                "score": [round(proposal.score, 4) for proposal in proposals],
                "shortlist": shortlisted_ranks(self._report),
                "error_ranges": self._report.error_ranges,
                "verdicts": {rank: decision.verdict for rank, decision in self._decision_by_rank.items()},
                "tally": self._tally(),
            }

    def proposal(self, rank: int) -> dict[str, Any]:
        """A proposal with its image, and the decision on it if there is one."""
        proposal = self._report.proposals[rank]
        fix = proposal.suggestion
        decision_json = None
        decision = self._decision_by_rank.get(rank)
        if decision:
            fix = decision.fix or fix
            decision_json = {"id": decision.id, "verdict": decision.verdict, "by": decision.by}
        return asdict(proposal) | {
            "rank": rank,
            "fix": _fix_json(fix, proposal.category),
            "decision": decision_json,
            "labelled_image": self._labelled_image(proposal.image, blind=False),
        }

    def next_in_sample(self) -> dict[str, Any]:
        """The first image of the random sample that has not been checked, or None once all have."""
        checked_count = len(checked_so_far(self._sample_order, self._decisions))
        if checked_count >= len(self._sample_order):
            return {"labelled_image": None}
        return {"labelled_image": self._labelled_image(self._sample_order[checked_count], blind=True)}

    def picture(self, image_index: int) -> bytes:
        """The image as the model saw it, as a JPEG. A browser would show some files differently, or not at all."""
        path = self._samples[image_index].path
        picture = images.decode(path or b"", at_least=MAX_PICTURE_SIDE // 2)
        picture.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE))
        jpeg = io.BytesIO()
        picture.save(jpeg, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        return jpeg.getvalue()

    def decide(self, body: Any) -> dict[str, Any]:
        """Record the decision in a request's body, and return the new tally and the verdicts on its image."""
        request = _DecisionRequestSchema().load(body)
        sample = self._samples[request["image"]]
        verdict = request["verdict"]
        origin: decisions.Origin = "sample" if request["blind"] else "reviewer"
        decision = self._new_decision(verdict, origin, sample.name)

        if verdict == "checked":
            single_objects = [position for position in _usable_positions(sample) if not sample.labels[position].crowd]
            return self._record(replace(decision, labels=len(single_objects)))

        fix = self._validated_fix(request["fix"], sample) if verdict == "accept" else None
        if request["rank"] is not None:
            decision = self._on_proposal(decision, request["rank"])
        elif fix and request["position"] is not None:
            decision = _on_label(decision, sample, request["position"], fix)
        elif fix:
            decision = replace(decision, type="missing", category=fix.category, xyxy=fix.xyxy)
        else:
            raise ValidationError("A new label needs a box.", "fix")
        if decision.type == "missing" and fix and not fix.xyxy:
            raise ValidationError("A new label needs a box.", "fix")
        return self._record(replace(decision, fix=fix))

    def undo(self, body: Any) -> dict[str, Any]:
        """Take back this reviewer's latest decision in the mode that they are in: proposals, or the random sample."""
        blind = isinstance(body, dict) and bool(body.get("blind"))
        undoable = [
            decision
            for decision in self._decisions
            if decision.by == self._reviewer and (decision.origin == "sample") == blind
        ]
        if not undoable:
            raise ValidationError("There is nothing of yours to undo.")
        latest = undoable[-1]
        rank = next((rank for rank, decision in self._decision_by_rank.items() if decision is latest), None)
        undo = self._new_decision("undo", latest.origin, latest.image)
        return self._record(replace(undo, undoes=latest.id)) | {"rank": rank}

    def _labelled_image(self, name: str, blind: bool) -> dict[str, Any]:
        """An image's size, labels and accepted fixes."""
        index = self._image_index[name]
        sample = self._samples[index]
        labels = []
        for position in _usable_positions(sample):
            label = sample.labels[position]
            labels.append({"position": position, "category": label.category, "xyxy": label.xyxy, "crowd": label.crowd})
        return {
            "index": index,
            "name": sample.name,
            "size": sample.size_wh,
            "labels": labels,
            "fixes": self._pending_fixes(sample, blind),
        }

    def _pending_fixes(self, sample: Sample, blind: bool) -> list[dict[str, Any]]:
        """The fixes that are accepted and not yet applied. If `blind`, only those made in the random sample."""
        on_image = [decision for decision in self._decisions if decision.image == sample.name]
        if blind:
            on_image = [decision for decision in on_image if decision.origin == "sample"]

        pending = []
        for decision in decisions.accepted(on_image):
            fix = decision.fix
            if fix is None:
                continue
            # A fix was applied before this audit if its object has a label now, or if the label that it fixes is gone.
            if decision.type == "missing":
                position = None
                is_applied = not fix.xyxy or fixes.is_duplicate(Label("", fix.category or "", fix.xyxy), sample.labels)
            else:
                position = fixes.position_of(decision, sample.labels)
                is_applied = position is None
            if not is_applied:
                pending.append({"id": decision.id, "position": position, **_fix_json(fix, decision.category)})
        return pending

    def _new_decision(self, verdict: decisions.Verdict, origin: decisions.Origin, image: str) -> Decision:
        return Decision(
            id=uuid.uuid4().hex[:DECISION_ID_LENGTH],
            by=self._reviewer,
            at=decisions.now(),
            verdict=verdict,
            origin=origin,
            image=image,
        )

    def _on_proposal(self, decision: Decision, rank: int) -> Decision:
        """Fill in which proposal a decision is about."""
        proposal = self._report.proposals[rank]
        earlier = self._decision_by_rank.get(rank)
        return replace(
            decision,
            origin="proposal",
            image=proposal.image,
            type=proposal.type,
            category=proposal.category,
            xyxy=proposal.xyxy,
            annotation_id=proposal.annotation_id,
            position=proposal.position,
            replaces=earlier.id if earlier else None,
        )

    def _validated_fix(self, fix: dict[str, Any] | None, sample: Sample) -> Suggestion:
        """Check a fix from the page, and clip its boxes to the image."""
        if fix is None or fix["category"] not in self._classes:
            raise ValidationError("Must have one of the dataset's classes.", "fix")
        clipped = geometry.clip(geometry.stack(fix["boxes"]), sample.size_wh or (0, 0))
        if (geometry.sizes(clipped) < MIN_BOX_SIDE).any():
            raise ValidationError("A box must have an area, on the image.", "fix")
        boxes = tuple(map(geometry.rounded, clipped))
        if not boxes:
            return Suggestion(category=None, xyxy=None)
        return Suggestion(category=fix["category"], xyxy=boxes[0], parts=boxes if len(boxes) > 1 else ())

    def _record(self, decision: Decision) -> dict[str, Any]:
        """Save a decision, and return the new tally and the verdict on each proposal of its image."""
        with self._lock:
            decisions.record_decision(self._decisions_file, decision)
            standing = [earlier for earlier in self._decisions if earlier.id != decision.undoes]
            if decision.verdict != "undo":
                standing.append(decision)
            self._decisions = standing
            verdicts = self._rematch_decisions(decision.image)
            return {"verdicts": verdicts, "tally": self._tally()}

    def _rematch_decisions(self, image: str) -> dict[int, decisions.Verdict | None]:
        """Match the decisions to one image's proposals again, and return the verdict on each, by rank."""
        ranks = self._ranks_by_image.get(image, [])
        proposals = [self._report.proposals[rank] for rank in ranks]
        by_rank = {rank: decision for rank, decision in self._decision_by_rank.items() if decision.image != image}
        verdicts: dict[int, decisions.Verdict | None] = dict.fromkeys(ranks)
        for index, decision in decisions.decided(proposals, self._decisions).items():
            by_rank[ranks[index]] = decision
            verdicts[ranks[index]] = decision.verdict
        # Replaced in one step, because other threads read it without the lock.
        self._decision_by_rank = by_rank
        return verdicts

    def _reload(self) -> None:
        self._decisions = decisions.read_decisions(self._decisions_file)
        self._decision_by_rank = decisions.decided(self._report.proposals, self._decisions)

    def _tally(self) -> dict[str, Any]:
        """Counts of the verdicts on proposals, and the error rate of the random sample."""
        oldest_first = sorted(self._decision_by_rank.values(), key=lambda decision: decision.at)
        verdicts = [decision.verdict for decision in oldest_first]
        estimate = intervals.estimate(checked_so_far(self._sample_order, self._decisions))
        return {
            "all": Counter(verdicts),
            "recent": Counter(verdicts[-RECENT_DECISIONS:]),
            "sample": asdict(estimate) if estimate else None,
        }


def _usable_positions(sample: Sample) -> list[int]:
    """The labels to show. Broken labels and exact duplicates are left to the rules: a reviewer could not see them."""
    return rules.screen(sample.labels, sample.size_wh, sample.name)[0]


def _fix_json(fix: Suggestion, label_category: str | None) -> dict[str, Any]:
    """A fix in the form of `_FixSchema`."""
    boxes = list(fix.parts)
    if not boxes and fix.xyxy:
        boxes = [fix.xyxy]
    return {"category": fix.category or label_category, "boxes": boxes}


def _on_label(decision: Decision, sample: Sample, position: int, fix: Suggestion) -> Decision:
    """Fill in which label the reviewer's own fix is about."""
    label = sample.labels[position]
    return replace(
        decision,
        type=_error_type(label, fix),
        category=label.category,
        xyxy=label.xyxy,
        annotation_id=label.id,
        position=position,
    )


def _error_type(label: Label, fix: Suggestion) -> ErrorType:
    """The type of error that a label has, if it needs this fix."""
    if fix.xyxy is None:
        return "spurious"
    if fix.category != label.category:
        return "wrong_class"
    if fix.xyxy == geometry.rounded(label.xyxy) and not fix.parts:
        raise ValidationError("That is the label as it is.", "fix")
    return "misplaced"
