"""`check`: a gate for a batch of labels."""
