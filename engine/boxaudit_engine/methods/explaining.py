"""Turns a method's suspect into a proposal, with its fix and its reason in the user's own terms."""

from collections.abc import Sequence

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.records import Label, Loss, Proposal, Query, Suggestion
from boxaudit_engine.methods.suspects import Suspect


def explain(suspect: Suspect, query: Query, positions: Sequence[int], names: Sequence[str]) -> Proposal:
    """`positions` gives each target's place among the query's labels."""
    seen, boxes = names[suspect.seen], tuple(geometry.rounded(box) for box in suspect.boxes)
    position = None if suspect.target is None else positions[suspect.target]
    label = Label("", seen, boxes[0]) if position is None else query.labels[position]
    sure = f"({suspect.probabilities[suspect.seen]:.2f})"
    match suspect.type:
        case "missing":
            suggestion, reason = Suggestion(seen, boxes[0]), f"No label here; the model sees {seen} {sure}."
        case "wrong_class":
            suggestion = Suggestion(seen, label.xyxy)
            reason = f"Labelled {label.category}; the model sees {seen} {sure}."
        case "misplaced" if len(boxes) > 1:
            suggestion = Suggestion(label.category, boxes[0], boxes)
            reason = f"One {label.category} box is drawn around {len(boxes)} objects."
        case "misplaced":
            overlap = geometry.paired_iou(np.array(label.xyxy), suspect.boxes[0])
            suggestion = Suggestion(label.category, boxes[0])
            reason = f"The box fits the {label.category} that the model sees at IoU {overlap:.2f}."
        case "spurious" if suspect.twin is not None:
            suggestion = Suggestion(None, None)
            reason = f"A second box on the object that label {query.labels[positions[suspect.twin]].id} covers."
        case "spurious":
            suggestion = Suggestion(None, None)
            reason = f"Labelled {label.category}; the model sees background ({suspect.probabilities[-1]:.2f})."
    terms = [None if np.isnan(term) else round(float(term), 4) for term in suspect.terms]
    return Proposal(
        image=query.name,
        annotation_id=None if position is None else label.id,
        position=position,
        type=suspect.type,
        score=round(suspect.score, 6),
        xyxy=label.xyxy,
        category=label.category,
        suggestion=suggestion,
        loss=Loss(round(sum(term or 0.0 for term in terms), 4), *terms),
        reason=reason,
    )
