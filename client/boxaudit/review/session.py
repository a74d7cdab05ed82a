"""What the page asks for, and what it decides. Boxes here are xyxy."""

import io
import threading
import uuid
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate

from boxaudit.review import sample as sampling
from boxaudit_core import geometry, images, rules
from boxaudit_core.corrections import decisions, fixes
from boxaudit_core.corrections.decisions import Decision
from boxaudit_core.records import ERROR_TYPES, Dataset, ErrorType, Label, Report, Sample, Suggestion
from boxaudit_core.statistics import intervals

# Precision is also given over this many of the latest decisions, since it falls on the way down the list.
RECENT = 20
MAX_SIDE = 6000


class _FixSchema(Schema):
    category = fields.String(required=True, validate=validate.Length(min=1))
    boxes = fields.List(fields.List(fields.Float(), validate=validate.Length(equal=4)), required=True)


class _RequestSchema(Schema):
    """About the proposal of that `rank`; or else, on that `image`, about the label at `position`, or a new one."""

    verdict = fields.String(required=True, validate=validate.OneOf(["accept", "reject", "unsure", "checked"]))
    rank = fields.Integer(load_default=None, validate=validate.Range(min=0))
    image = fields.Integer(required=True, validate=validate.Range(min=0))
    position = fields.Integer(load_default=None, validate=validate.Range(min=0))
    blind = fields.Boolean(load_default=False)
    fix = fields.Nested(_FixSchema, load_default=None)


class Session:
    def __init__(self, report: Report, dataset: Dataset, file: Path, reviewer: str) -> None:
        self._report, self._samples, self._file, self._reviewer = report, dataset.samples, file, reviewer
        self._index = {sample.name: index for index, sample in enumerate(dataset.samples)}
        self._classes = list(dict.fromkeys([*dataset.classes, *(p.category for p in report.proposals)]))
        self._order = sampling.random_order(sample.name for sample in dataset.samples if sample.path)
        self._ranks_of: dict[str, list[int]] = {}
        for rank, proposal in enumerate(report.proposals):
            self._ranks_of.setdefault(proposal.image, []).append(rank)
        self._lock = threading.Lock()
        self._decisions: list[Decision] = []
        self._decided: dict[int, Decision] = {}
        self._reload()

    def overview(self) -> dict[str, Any]:
        """The proposals as columns, which is all that filtering them takes."""
        proposals, numbers = self._report.proposals, {name: index for index, name in enumerate(self._classes)}
        with self._lock:
            self._reload()  # for what a colleague's decisions have added to the file
            return {
                "dataset": self._report.dataset,
                "calibrated": self._report.method == "calibrated",
                "reviewer": self._reviewer,
                "classes": self._classes,
                "types": ERROR_TYPES,
                "type": [ERROR_TYPES.index(p.type) for p in proposals],
                "category": [numbers[p.category] for p in proposals],
                "score": [round(p.score, 4) for p in proposals],
                "verdicts": {rank: decision.verdict for rank, decision in self._decided.items()},
                "tally": self._tally(),
            }

    def proposal(self, rank: int) -> dict[str, Any]:
        proposal = self._report.proposals[rank]
        decision = self._decided.get(rank)
        fix = decision.fix if decision and decision.fix else proposal.suggestion
        return asdict(proposal) | {
            "rank": rank,
            "fix": _for_page(fix, proposal.category),
            "decision": decision and {"id": decision.id, "verdict": decision.verdict, "by": decision.by},
            "scene": self.scene(self._index[proposal.image], blind=False),
        }

    def next_in_sample(self) -> dict[str, Any]:
        done = len(sampling.checked_so_far(self._order, self._decisions))
        return {"scene": self.scene(self._index[self._order[done]], blind=True) if done < len(self._order) else None}

    def scene(self, image: int, blind: bool) -> dict[str, Any]:
        """A blind one shows nothing that came of a proposal."""
        sample = self._samples[image]
        own = (d for d in self._decisions if d.image == sample.name and (d.origin == "sample" or not blind))
        shown = []
        for d in decisions.accepted(own):
            position = None if d.type == "missing" else fixes.position_of(d, sample.labels)
            # One whose label is gone, or whose object has a label now, was applied before this audit.
            new = [Label("", d.fix.category or "", d.fix.xyxy)] if d.fix and d.fix.xyxy else []
            if d.fix and (position is not None or (d.type == "missing" and not fixes.repeats(new[0], sample.labels))):
                shown.append({"id": d.id, "position": position, **_for_page(d.fix, d.category)})
        # Broken labels and exact duplicates are findings, which no review could see or decide.
        usable = ((position, sample.labels[position]) for position in _usable(sample))
        labels = [
            {"position": at, "category": one.category, "xyxy": one.xyxy, "crowd": one.crowd} for at, one in usable
        ]
        return {"image": image, "name": sample.name, "size": sample.size_wh, "labels": labels, "fixes": shown}

    def picture(self, image: int) -> bytes:
        """As the model saw it, which a browser would not show of every file."""
        picture, encoded = images.decode(self._samples[image].path or b"", at_least=MAX_SIDE // 2), io.BytesIO()
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        picture.save(encoded, "JPEG", quality=95, subsampling=0)
        return encoded.getvalue()

    def decide(self, body: Any) -> dict[str, Any]:
        request = _RequestSchema().load(body)
        sample, verdict = self._samples[request["image"]], request["verdict"]
        decision = self._new(verdict, "sample" if request["blind"] else "reviewer", sample.name)
        if verdict == "checked":
            return self._record(replace(decision, labels=sum(not sample.labels[i].crowd for i in _usable(sample))))
        fix = self._checked_fix(request["fix"], request["image"]) if verdict == "accept" else None
        if request["rank"] is not None:
            p = self._report.proposals[request["rank"]]
            about: tuple[Any, ...] = p.type, p.category, p.xyxy, p.annotation_id, p.position
            earlier = self._decided.get(request["rank"])
            decision = replace(decision, origin="proposal", image=p.image, replaces=earlier.id if earlier else None)
        elif fix and request["position"] is not None:
            label = sample.labels[request["position"]]
            about = _type_of(fix, label), label.category, label.xyxy, label.id, request["position"]
        else:
            about = "missing", fix and fix.category, fix and fix.xyxy, None, None
        if about[0] == "missing" and not (about[2] and (fix is None or fix.xyxy)):
            raise ValidationError("A new label needs a box.", "fix")
        judged = dict(zip(("type", "category", "xyxy", "annotation_id", "position"), about, strict=True))
        return self._record(replace(decision, fix=fix, **judged))

    def undo(self, body: Any) -> dict[str, Any]:
        """Takes back this reviewer's latest decision in the mode that they are in."""
        blind = isinstance(body, dict) and bool(body.get("blind"))
        own = [d for d in self._decisions if d.by == self._reviewer and (d.origin == "sample") == blind]
        if not own:
            raise ValidationError("There is nothing of yours to undo.")
        rank = next((rank for rank, decision in self._decided.items() if decision is own[-1]), None)
        undoing = replace(self._new("undo", own[-1].origin, own[-1].image), undoes=own[-1].id)
        return self._record(undoing) | {"rank": rank}

    def _new(self, verdict: decisions.Verdict, origin: decisions.Origin, image: str) -> Decision:
        return Decision(uuid.uuid4().hex[:16], self._reviewer, decisions.now(), verdict, origin, image)

    def _checked_fix(self, fix: dict[str, Any] | None, image: int) -> Suggestion:
        if fix is None or fix["category"] not in self._classes:
            raise ValidationError("Must have one of the dataset's classes.", "fix")
        boxes = geometry.clip(geometry.stack(fix["boxes"]), self._samples[image].size_wh or (0, 0))
        if (geometry.sizes(boxes) < 0.01).any():
            raise ValidationError("A box must have an area, on the image.", "fix")
        parts = tuple(map(geometry.rounded, boxes))
        return Suggestion(fix["category"], parts[0], parts * (len(parts) > 1)) if parts else Suggestion(None, None)

    def _record(self, decision: Decision) -> dict[str, Any]:
        with self._lock:
            decisions.record_decision(self._file, decision)
            self._decisions = [
                d for d in (*self._decisions, decision) if d.verdict != "undo" and d.id != decision.undoes
            ]
            ranks = self._ranks_of.get(decision.image, [])
            found = decisions.decided([self._report.proposals[rank] for rank in ranks], self._decisions)
            kept = {rank: d for rank, d in self._decided.items() if d.image != decision.image}
            self._decided = kept | {ranks[row]: d for row, d in found.items()}
            verdicts = {rank: found[row].verdict if row in found else None for row, rank in enumerate(ranks)}
            return {"verdicts": verdicts, "tally": self._tally()}

    def _reload(self) -> None:
        self._decisions = decisions.read_decisions(self._file)
        self._decided = decisions.decided(self._report.proposals, self._decisions)

    def _tally(self) -> dict[str, Any]:
        verdicts = [decision.verdict for decision in sorted(self._decided.values(), key=lambda decision: decision.at)]
        estimate = intervals.estimate(sampling.checked_so_far(self._order, self._decisions))
        return {
            "all": Counter(verdicts),
            "recent": Counter(verdicts[-RECENT:]),
            "sample": estimate and asdict(estimate),
        }


def _usable(sample: Sample) -> list[int]:
    return rules.screen(sample.labels, sample.size_wh, sample.name)[0]


def _for_page(fix: Suggestion, category: str | None) -> dict[str, Any]:
    return {"category": fix.category or category, "boxes": fix.parts or ([fix.xyxy] if fix.xyxy else [])}


def _type_of(fix: Suggestion, label: Label) -> ErrorType:
    if fix.xyxy is None:
        return "spurious"
    if fix.category == label.category and fix.xyxy == geometry.rounded(label.xyxy) and not fix.parts:
        raise ValidationError("That is the label as it is.", "fix")
    return "misplaced" if fix.category == label.category else "wrong_class"
