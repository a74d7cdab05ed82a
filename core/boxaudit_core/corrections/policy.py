"""A team's labelling policy, which filters out proposals that are not errors by the team's conventions."""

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
from boxaudit_core.runtime.hashing import digest_of


@dataclass(frozen=True, slots=True)
class Rules:
    """The policy for one class, or for all classes that have none of their own.

    Attributes:
        min_size: An object whose longer side is below this many pixels needs no label.
        tolerance_iou: A box that has at least this IoU with the suggested box is not misplaced.
        mute: Error types that are never reported.
    """

    min_size: float = 0
    tolerance_iou: float = math.inf
    mute: Sequence[str] = ()

    def allow(self, proposal: Proposal) -> bool:
        """Whether the proposal should still be reported."""
        if proposal.type in self.mute:
            return False
        xyxy = np.array(proposal.xyxy)
        if proposal.type == "missing":
            is_too_small = geometry.sizes(xyxy).max() < self.min_size
            return not is_too_small
        # The tolerance does not excuse one box around several objects.
        if proposal.type == "misplaced" and not proposal.suggestion.parts:
            is_close_enough = geometry.paired_iou(xyxy, np.array(proposal.suggestion.xyxy)) >= self.tolerance_iou
            return not is_close_enough
        return True


class _RulesSchema(Schema):
    min_size = fields.Float(validate=validate.Range(min=0))
    tolerance_iou = fields.Float(validate=validate.Range(0, 1))
    mute = fields.List(fields.String(validate=validate.OneOf(ERROR_TYPES)))


class _PolicySchema(_RulesSchema):
    classes = fields.Dict(fields.String(), fields.Nested(_RulesSchema))


@dataclass(frozen=True, slots=True)
class Policy:
    """The rules of a policy file. Those of a class inherit whatever they leave out from the default rules."""

    default: Rules
    by_class: dict[str, Rules]

    @classmethod
    def read(cls, file: Path) -> "Policy":
        try:
            document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            settings: dict[str, Any] = _PolicySchema().load(document)
        except ValidationError as error:
            # marshmallow adds ".value" to the path of a dictionary's entry, but the file has no such key.
            faults = [f"{path.replace('.value', '')}: {message}" for path, message in field_errors(error).items()]
            raise BoxauditError(f"The policy in {file} is wrong. {' '.join(faults)}") from error
        except (OSError, ValueError) as error:
            raise BoxauditError(f"The policy in {file} cannot be read as TOML: {error}.") from error
        overrides_by_class = settings.pop("classes", {})
        default = Rules(**settings)
        by_class = {name: replace(default, **overrides) for name, overrides in overrides_by_class.items()}
        return cls(default=default, by_class=by_class)

    def require_classes(self, known: Iterable[str]) -> None:
        """Raise if the policy names an unknown class. The rules of a misspelt class would be silently ignored."""
        unknown = sorted(self.by_class.keys() - set(known))
        if unknown:
            raise BoxauditError(f"The policy names classes that do not exist: {', '.join(unknown)}.")

    def applied(self, inspection: Inspection) -> Inspection:
        """The inspection, with only the proposals that the policy allows."""
        allowed = []
        for proposal in inspection.proposals:
            rules = self.by_class.get(proposal.category, self.default)
            if rules.allow(proposal):
                allowed.append(proposal)
        return replace(inspection, proposals=tuple(allowed))


@dataclass(frozen=True, slots=True)
class WithPolicy:
    """Wraps a backend, and filters its proposals by a policy."""

    backend: Backend
    policy: Policy

    def model(self) -> ModelInfo:
        model = self.backend.model()
        if not model.identity:
            return model
        # The policy changes the answers, so it is part of the identity.
        return replace(model, identity=digest_of(model.identity, self.policy))

    def ready(self) -> bool:
        return self.backend.ready()

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        results = self.backend.inspect_batch(queries)
        return [self.policy.applied(result) if isinstance(result, Inspection) else result for result in results]
