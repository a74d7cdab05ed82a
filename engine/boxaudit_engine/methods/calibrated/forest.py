"""Gradient-boosted trees for each fold, and their form in scorer.json."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_engine.methods.calibrated.columns import Columns, matrix

if TYPE_CHECKING:
    import lightgbm

# Below this many rows, starting threads costs more than it saves.
_MIN_ROWS_FOR_THREADS = 1000


@dataclass(frozen=True)
class Forest:
    # Those of fold k were trained on the other folds.
    trees: list["lightgbm.Booster"]
    columns: list[str]
    # (faults,) the prior correction: how common each fault really is, against how often it was planted.
    odds: Array

    def predict(self, features: Columns, fold: int) -> Array:
        """(rows, faults), where fault 0 is none."""
        return self.probabilities(matrix(features, self.columns), fold)

    def probabilities(self, features: Array, fold: int) -> Array:
        if not len(features):
            return np.zeros((0, len(self.odds)))
        threads = 1 if len(features) < _MIN_ROWS_FOR_THREADS else 0
        predicted = np.asarray(self.trees[fold].predict(features, num_threads=threads))
        if predicted.ndim == 1:
            predicted = np.column_stack([1 - predicted, predicted])
        return reweighted(predicted, self.odds)

    def to_json(self) -> dict[str, Any]:
        trees = [booster.model_to_string().partition("\nparameters:")[0] for booster in self.trees]
        return {"columns": self.columns, "odds": self.odds.tolist(), "trees": trees}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Forest":
        import lightgbm  # only where it is needed, since it takes a second

        try:
            trees = [lightgbm.Booster(model_str=text) for text in document["trees"]]
        except lightgbm.basic.LightGBMError as error:
            raise ValueError(error) from error
        return cls(trees, document["columns"], np.array(document["odds"]))


def reweighted(probabilities: Array, odds: Array) -> Array:
    """Bayes' rule for a change of priors: each column is multiplied by its odds, and each row normalised."""
    return probabilities * odds / np.maximum(probabilities @ odds, 1e-300)[:, None]
