"""A team's labelling policy: the kinds of proposal that are not errors by its own rules."""

import math
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from marshmallow import Schema, ValidationError, fields, validate

from boxaudit_core import geometry
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import ERROR_TYPES, Backend, Inspection, ModelInfo, Proposal, Query
from boxaudit_core.records.schemas import field_errors
from boxaudit_core.runtime.hashing import digest


@dataclass(frozen=True, slots=True)
class Rules:
    min_size: float = 0
    tolerance_iou: float = math.inf
    mute: Sequence[str] = ()

    def allow(self, proposal: Proposal) -> bool:
        box, suggestion = np.array(proposal.xyxy), proposal.suggestion
        too_small = proposal.type == "missing" and geometry.sizes(box).max() < self.min_size
        moved = proposal.type == "misplaced" and not suggestion.parts
        near_enough = moved and geometry.paired_iou(box, np.array(suggestion.xyxy)) >= self.tolerance_iou
        return not (proposal.type in self.mute or too_small or near_enough)


class _RulesSchema(Schema):
    min_size = fields.Float(validate=validate.Range(min=0))
    tolerance_iou = fields.Float(validate=validate.Range(0, 1))
    mute = fields.List(fields.String(validate=validate.OneOf(ERROR_TYPES)))


class _PolicySchema(_RulesSchema):
    classes = fields.Dict(fields.String(), fields.Nested(_RulesSchema))


@dataclass(frozen=True, slots=True)
class Policy:
    default: Rules
    by_class: dict[str, Rules]

    @classmethod
    def read(cls, file: Path) -> "Policy":
        try:
            given: dict[str, Any] = _PolicySchema().load(tomllib.loads(file.read_text(encoding="utf-8-sig")))
        except ValidationError as error:
            faults = " ".join(f"{at.replace('.value', '')}: {text}" for at, text in field_errors(error).items())
            raise BoxauditError(f"The policy in {file} is wrong. {faults}") from error
        except (OSError, ValueError) as error:
            raise BoxauditError(f"The policy in {file} cannot be read as TOML: {error}.") from error
        classes = given.pop("classes", {})
        return cls(Rules(**given), {name: Rules(**given | own) for name, own in classes.items()})

    def require_classes(self, known: Iterable[str]) -> None:
        """A misspelt class would leave its rules unapplied, in silence."""
        if unknown := sorted(self.by_class.keys() - set(known)):
            raise BoxauditError(f"The policy names classes that do not exist: {', '.join(unknown)}.")

    def applied(self, inspection: Inspection) -> Inspection:
        kept = (p for p in inspection.proposals if self.by_class.get(p.category, self.default).allow(p))
        return replace(inspection, proposals=tuple(kept))


@dataclass(frozen=True, slots=True)
class WithPolicy:
    """A backend whose proposals keep to a policy."""

    backend: Backend
    policy: Policy

    def model(self) -> ModelInfo:
        model = self.backend.model()
        return replace(model, identity=model.identity and digest(ascii((model.identity, self.policy)).encode()))

    def ready(self) -> bool:
        return self.backend.ready()

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        results = self.backend.inspect_batch(queries)
        return [self.policy.applied(result) if isinstance(result, Inspection) else result for result in results]
