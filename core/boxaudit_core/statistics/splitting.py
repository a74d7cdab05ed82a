"""Stratified group splitting, for cross-validation folds and for train, val and test splits."""

from collections.abc import Sequence

import numpy as np

from boxaudit_core.geometry import Array


def stratified_group_split(groups: Array, class_counts: Array, sizes: Sequence[float], seed: int) -> Array:
    """Assign images to parts, so that each group stays whole and each part has about its share of every class.

    The method is greedy: the groups with the largest share of any class go first, each to the part where it
    upsets the balance least.

    Args:
        groups: (images,), the group of each image, as a number below the number of images.
        class_counts: (images, classes), how many labels of each class each image has.
        sizes: The relative size of each part.
        seed: Decides the order of groups that are equally large.

    Returns:
        (images,), the index of each image's part.
    """
    image_count = len(groups)
    # One more column counts the images, so that they are balanced like a class.
    image_counts = np.column_stack([class_counts, np.ones(image_count)])
    group_counts = np.zeros(image_counts.shape)
    np.add.at(group_counts, groups, image_counts)
    group_shares = group_counts / np.maximum(group_counts.sum(axis=0), 1)

    shuffled = np.random.default_rng(seed).permutation(np.unique(groups))
    largest_first = shuffled[np.argsort(-group_shares[shuffled].max(axis=1), kind="stable")]

    part_shares = np.zeros((len(sizes), group_shares.shape[1]))
    part_of_group = np.zeros(image_count, dtype=np.int64)
    for group in largest_first:
        shares = group_shares[group]
        # The imbalance is the sum of part_shares**2 / sizes. This is half of what the group would add to it.
        costs = (part_shares + shares / 2) @ shares / sizes
        part = costs.argmin()
        part_of_group[group] = part
        part_shares[part] += shares
    return part_of_group[groups]
