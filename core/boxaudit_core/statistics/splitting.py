"""Deals groups of images out to folds or splits."""

from collections.abc import Sequence

import numpy as np

from boxaudit_core.geometry import Array


def stratified_group_split(groups: Array, class_counts: Array, sizes: Sequence[float], seed: int) -> Array:
    """For each image its part, so that no group is cut and each part has about its share of every class.

    `class_counts` is (images, classes). The groups that weigh most go first, each where it upsets the balance least.
    """
    counts = np.zeros((len(groups), class_counts.shape[1] + 1))
    np.add.at(counts, groups, np.column_stack([class_counts, np.ones(len(groups))]))
    shares = counts / np.maximum(counts.sum(0), 1)
    order = np.random.default_rng(seed).permutation(np.unique(groups))
    filled, part_of_group = np.zeros((len(sizes), shares.shape[1])), np.zeros(len(groups), dtype=np.int64)
    for group in order[np.argsort(-shares[order].max(1), kind="stable")]:
        part_of_group[group] = part = ((filled + shares[group] / 2) @ shares[group] / sizes).argmin()
        filled[part] += shares[group]
    return part_of_group[groups]
