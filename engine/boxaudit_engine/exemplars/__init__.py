"""The labels of a dataset as appearance vectors, to compare any box with."""
