"""Reviewers' decisions, the fixes that follow from them, and a team's labelling policy."""
