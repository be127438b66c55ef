"""Checks the scripts on a GPU, and times them beside Trainer. Needs no network and no model. See docs/gpu.md."""
