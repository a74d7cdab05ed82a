"""The default method. `scorer.py` lists its steps for one image, and `model/calibrating.py` those of fitting it."""
