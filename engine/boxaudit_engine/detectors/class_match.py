"""Maps the classes of an outside detector to those of a dataset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array

_NAMES_SHOWN = 100
# What models trained on COCO call the class ids that COCO does not use.
_UNUSED_CLASS = "N/A"


def normalised_name(name: str) -> str:
    """The name, ignoring case and the difference between spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class ClassMatch:
    # The dataset's classes.
    ours: tuple[str, ...]
    # For each of the detector's classes, its index in `ours`, or -1.
    index: Array

    @classmethod
    def of(cls, theirs: Sequence[str], ours: Sequence[str] | None, mapping: Mapping[str, str]) -> "ClassMatch":
        """Match the detector's classes to the dataset's by `mapping`, and the rest by name.

        If `ours` is None, the detector's own classes are used, renamed by `mapping`.
        """
        _require_among(list(mapping), theirs, "detector")
        renames = {normalised_name(old): new for old, new in mapping.items()}
        renamed = [renames.get(normalised_name(name), name) for name in theirs]
        if ours is None:
            ours = list(dict.fromkeys(name for name in renamed if name != _UNUSED_CLASS))
        _require_among(list(mapping.values()), ours, "dataset")

        by_exact_name = {name: index for index, name in enumerate(ours)}
        by_normalised_name = {normalised_name(name): index for index, name in enumerate(ours)}
        indices = [by_exact_name.get(name, by_normalised_name.get(normalised_name(name), -1)) for name in renamed]
        if all(index < 0 for index in indices):
            raise ModelError(
                f"The detector knows none of the dataset's classes by name. Pair them with --map THEIRS=OURS. "
                f"Theirs: {_listed(theirs)}. Ours: {_listed(ours)}."
            )
        return cls(tuple(ours), np.array(indices, dtype=np.int64))

    @property
    def known(self) -> Array:
        """For each of the dataset's classes, whether the detector has it."""
        return np.isin(np.arange(len(self.ours)), self.index)

    def translated(self, probabilities: Array) -> Array:
        """Probabilities over the dataset's classes, with background last. Unmatched classes count as background."""
        one_hot = (self.index[:, None] == np.arange(len(self.ours))).astype(float)
        foreground = probabilities[:, : len(self.index)] @ one_hot
        background = np.maximum(1 - foreground.sum(1), 0)
        return np.column_stack([foreground, background])


def _require_among(mapped: Sequence[str], classes: Sequence[str], owner: str) -> None:
    known = {normalised_name(name) for name in classes}
    for name in mapped:
        if normalised_name(name) not in known:
            raise ModelError(f"--map names {name!r}, which the {owner} lacks. It has: {_listed(classes)}.")


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
