"""Commands on a dataset's files that need no model."""
