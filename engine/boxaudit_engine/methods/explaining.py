"""Turns a method's suspect into a proposal, with its fix and its reason in the user's own terms."""

from collections.abc import Sequence

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_core.records import Label, Loss, Proposal, Query, Suggestion
from boxaudit_engine.methods.suspects import Suspect


def explain(suspect: Suspect, query: Query, positions: Sequence[int], class_names: Sequence[str]) -> Proposal:
    """`positions` gives each target's index among the query's labels."""
    predicted = class_names[suspect.predicted_class]
    boxes = tuple(geometry.rounded(box) for box in suspect.boxes)
    position = None if suspect.target is None else positions[suspect.target]
    label = Label("", predicted, boxes[0]) if position is None else query.labels[position]
    model_sees = f"the model sees {predicted} ({suspect.probabilities[suspect.predicted_class]:.2f})"

    match suspect.type:
        case "missing":
            suggestion = Suggestion(predicted, boxes[0])
            reason = f"No label here; {model_sees}."
        case "wrong_class":
            suggestion = Suggestion(predicted, label.xyxy)
            reason = f"Labelled {label.category}; {model_sees}."
        case "misplaced" if len(boxes) > 1:
            suggestion = Suggestion(label.category, boxes[0], boxes)
            reason = f"One {label.category} box is drawn around {len(boxes)} objects."
        case "misplaced":
            overlap = geometry.paired_iou(np.array(label.xyxy), suspect.boxes[0])
            suggestion = Suggestion(label.category, boxes[0])
            reason = f"The box fits the {label.category} that the model sees at IoU {overlap:.2f}."
        case "spurious" if suspect.twin is not None:
            twin = query.labels[positions[suspect.twin]]
            suggestion = Suggestion(None, None)
            reason = f"A second box on the object that label {twin.id} covers."
        case "spurious":
            suggestion = Suggestion(None, None)
            reason = f"Labelled {label.category}; the model sees background ({suspect.probabilities[-1]:.2f})."
    return Proposal(
        image=query.name,
        annotation_id=None if position is None else label.id,
        position=position,
        type=suspect.type,
        score=round(suspect.score, 6),
        xyxy=label.xyxy,
        category=label.category,
        suggestion=suggestion,
        loss=_loss(suspect.terms),
        reason=reason,
    )


def _loss(terms: Array) -> Loss:
    """A term that the detector lacks is NaN inside, and None in a proposal."""
    rounded = [None if np.isnan(term) else round(float(term), 4) for term in terms]
    total = round(sum(term or 0.0 for term in rounded), 4)
    return Loss(total, *rounded)
