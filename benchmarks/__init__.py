"""Measurements, as ratios taken side by side in one run: `python -m benchmarks`. docs/performance.md has the method."""
