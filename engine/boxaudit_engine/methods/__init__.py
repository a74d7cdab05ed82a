"""The ways of ranking an image's boxes by how likely each is a label error."""
