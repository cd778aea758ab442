"""Benchmarks and experiments. Each module says how to run it; docs/ holds the figures."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results"
