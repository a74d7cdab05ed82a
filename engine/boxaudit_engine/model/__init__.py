"""A model as a whole: its folds, fitting it, and its folder."""
