"""Which of a dataset's classes each class of an outside detector is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array

_NAMES_SHOWN = 100


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class ClassMatch:
    ours: tuple[str, ...]
    # For each of the detector's classes, its index in `ours`, or -1.
    index: Array

    @classmethod
    def of(cls, theirs: Sequence[str], ours: Sequence[str] | None, mapping: Mapping[str, str]) -> "ClassMatch":
        """By `mapping`, or else by name. With no dataset's classes in `ours`, the detector's own stand."""
        renamed = {plain(name): to for name, to in mapping.items()}
        if strangers := [name for name in mapping if plain(name) not in set(map(plain, theirs))]:
            raise ModelError(f"--map names {strangers[0]!r}, which the detector lacks. It has: {_listed(theirs)}.")
        wanted = [renamed.get(plain(name), name) for name in theirs]
        if ours is None:
            ours = list(dict.fromkeys(name for name in wanted if name != "N/A"))
        loosely, exactly = ({key(name): i for i, name in enumerate(ours)} for key in (plain, str))
        if strangers := [name for name in mapping.values() if plain(name) not in loosely]:
            raise ModelError(f"--map names {strangers[0]!r}, which the dataset lacks. It has: {_listed(ours)}.")
        index = np.array([exactly.get(name, loosely.get(plain(name), -1)) for name in wanted], dtype=np.int64)
        if not (index >= 0).any():
            raise ModelError(
                f"The detector knows none of the dataset's classes by name. Pair them with --map THEIRS=OURS. "
                f"Theirs: {_listed(theirs)}. Ours: {_listed(ours)}."
            )
        return cls(tuple(ours), index)

    @property
    def known(self) -> Array:
        return np.isin(np.arange(len(self.ours)), self.index)

    def translated(self, probabilities: Array) -> Array:
        """From their classes to ours, with background last. Classes that we do not label are background."""
        ours = probabilities[:, : len(self.index)] @ (self.index[:, None] == np.arange(len(self.ours))).astype(float)
        return np.column_stack([ours, np.maximum(1 - ours.sum(1), 0)])


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
