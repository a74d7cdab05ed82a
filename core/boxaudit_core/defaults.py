"""Defaults that the Python functions and the command line share.

This module imports nothing slow, so that `--help` can show them at once.
"""

from typing import Literal, get_args

SEED = 0

# audit
Method = Literal["calibrated", "uncalibrated", "loss", "score", "entropy", "pd"]
METHODS: tuple[Method, ...] = get_args(Method)
METHOD: Method = "calibrated"
# Batches in flight at once.
CONCURRENCY = 2

# The thresholds of the paper's methods, at the paper's values.
MIN_OBJECTNESS = 0.25
MIN_DETECTION_SCORE = 0.0
MATCH_IOU = 0.3
NMS_IOU = 0.5
MAX_PROPOSALS = 1000

# check
MAX_ERROR_RATE = 0.05

# label-studio and cvat
MIN_PROPOSAL_SCORE = 0.5

# describe
RECALL = 0.8
MARGIN = 0.05
ACCURACY = 0.9

# split
SPLIT_SIZES = (70, 15, 15)

# corrupt: the paper's share of labels that get an error
GAMMA = 0.2

# evaluate
MATCHING: Literal["overlap", "id"] = "overlap"
# The k of precision at k: against a truth, and for a review, where it is the paper's.
TOP = 100
REVIEWED_TOP = 200

# emnist-det
TRAIN_IMAGES = 20_000
TEST_IMAGES = 2_000
