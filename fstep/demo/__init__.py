"""A byte-level transformer trained on real text: `python -m fstep.demo`."""
