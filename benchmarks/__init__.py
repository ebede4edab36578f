"""Measurements, as ratios taken side by side in one run. Run each from the repository's root with `python -m`."""
