"""The table and the picture of `benchmarks.spikes` in docs/monitoring.md."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import RESULTS, pages

RESULT = RESULTS / "accuracy" / "spikes.json"
_PICTURE = pages.DOCS / "images" / "spikes.png"
_BIN = 10
# Each method's label, and the run without poison that it is compared with.
_ROWS = {
    "clean": ("No poison", None),
    "clean, clipped": ("No poison, with clipping", None),
    "none": ("No protection", "clean"),
    "apply_if_finite": ("`apply_if_finite` with clipping", "clean, clipped"),
    "skip_spikes": ("`skip_spikes`", "clean"),
    "Rollback": ("`Rollback(50)`", "clean"),
}


def curve(losses):
    """The mean training loss of every ten steps, without the NaNs."""
    bins = np.ma.masked_invalid(np.reshape(losses, (-1, _BIN)))
    return bins.mean(1).filled(np.nan).round(4).tolist()


def _seeds(values, form="{:.3f}"):
    if np.isnan(values).all():
        return "NaN"
    return f"{form} ({form} to {form})".format(np.mean(values), min(values), max(values))


def _row(runs, method):
    def of(method, figure):
        return np.array([run[figure] for run in runs[method]])

    label, clean = _ROWS[method]
    cells = [label, _seeds(of(method, "before_nan")), _seeds(of(method, "final"))]
    if clean is None:
        return [*cells, "", "", ""]
    lost = (", ".join(map(str, of(method, x))) for x in ("lost_wrongly", "lost_beside_poison"))
    return [*cells, _seeds(of(method, "final") - of(clean, "final"), "{:+.3f}"), *lost]


def _draw(result):
    curves = {
        name: np.array([run["curve"] for run in runs]) for name, runs in result["runs"].items()
    }
    steps = _BIN * np.arange(1, curves["clean"].shape[1] + 1)
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot(steps, curves["clean"].mean(0), color="black", label="No poison")
    for method, (label, clean) in _ROWS.items():
        if clean:
            (line,) = left.plot(steps, curves[method].mean(0), label=label.replace("`", ""))
            extra = curves[method] - curves[clean]
            right.plot(steps, extra.mean(0), color=line.get_color())
            right.fill_between(
                steps, extra.min(0), extra.max(0), color=line.get_color(), alpha=0.2, lw=0
            )
    left.set(ylabel="training loss, nats a byte", ylim=(1.7, 3))
    right.set(ylabel="above the same optimizer without poison")
    *spikes, nan = result["setup"]["poisoned"]
    for axes in (left, right):
        axes.set_xlabel("step")
        axes.grid(alpha=0.25, axis="y")
        for step in (*spikes, nan):
            axes.axvline(step, color="gray", linestyle=":", linewidth=1)
            name = "NaN" if step == nan else "×1,000"
            axes.text(step, 1.01, name, ha="center", transform=axes.get_xaxis_transform())
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(_PICTURE, dpi=90)


def write(result):
    header = ["Method", "Loss before the NaN", "Final loss", "Above the run without poison"]
    header += ["Clean steps lost wrongly", "Clean steps lost with a poisoned one"]
    rows = [_row(result["runs"], method) for method in _ROWS]
    pages.fill("monitoring.md", spikes=pages.table(header, rows))
    _draw(result)
