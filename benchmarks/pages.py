"""Writing figures into the docs."""

import re
from pathlib import Path

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def fill(page, **parts):
    """Replaces the text between `<!-- NAME -->` and `<!-- /NAME -->`."""
    text = (DOCS / page).read_text()
    for name, content in parts.items():
        pattern = rf"(<!-- {name} -->).*?(<!-- /{name} -->)"
        text = re.sub(pattern, lambda m, c=content: f"{m[1]}\n\n{c}\n\n{m[2]}", text, flags=re.S)
    (DOCS / page).write_text(text)


def median_and_range(ratio):
    """For a result of `timing.ratio`."""
    return "{:.2f} ({:.2f}–{:.2f})".format(*ratio)


def mean_and_range(values, digits=1):
    mean, low, high = (f"{f(values):.{digits}f}" for f in (np.mean, min, max))
    return f"{mean} ({low}–{high})"
