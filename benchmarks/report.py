"""The docs' tables and charts, from results/. `python -m benchmarks.report` redraws them."""

import json
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import RESULTS
from benchmarks.transformer import SIZES

FASHION = RESULTS / "accuracy" / "fashion-mnist.json"
COMPACT_QUALITY = RESULTS / "accuracy" / "compact.json"
_DOCS = Path(__file__).parents[1] / "docs"
_NAMES = {"adam": "Adam", "adamw": "AdamW", "lamb": "LAMB", "radam": "RAdam", "ranger": "Ranger"}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _fill(page, **parts):
    """Replaces the text between `<!-- NAME -->` and `<!-- /NAME -->`."""
    text = (_DOCS / page).read_text()
    for name, content in parts.items():
        pattern = rf"(<!-- {name} -->).*?(<!-- /{name} -->)"
        text = re.sub(pattern, lambda m, c=content: f"{m[1]}\n\n{c}\n\n{m[2]}", text, flags=re.S)
    (_DOCS / page).write_text(text)


def _spread(ratio):
    return "{:.2f} ({:.2f}–{:.2f})".format(*ratio)


def _label(result):
    heap = ", heap retained" if result["heap"] == "retained" else ""
    return f"{result['device']}, JAX {result['jax']}{heap}"


def _steps_section(result):
    times = ["Tree", "Optimizer", "Ours, ms", "Optax, ms", "Times as fast"]
    header = [*times, "Scratch, ours / Optax", "Share of limit", "Compile, s, ours / Optax"]
    rows = [
        [
            row["tree"],
            _NAMES[row["optimizer"]],
            *_times(row, "optax"),
            f"{row['ours_scratch']:.2f} / {row['optax_scratch']:.2f}",
            f"{row['share_of_limit']:.0%}",
            f"{row['ours_compile_s']:.1f} / {row['optax_compile_s']:.1f}",
        ]
        for row in sorted(result["steps"], key=lambda row: list(SIZES).index(row["tree"]))
    ]
    over = ", ".join(
        f"{_spread(row['over_radam'])} at {row['tree']}"
        for row in result["steps"]
        if "over_radam" in row
    )
    facts = f"Optax {result['optax']}. A copy moves {result['copy_gb_per_s']:,.0f} GB/s."
    facts += f" Our Ranger's time over our RAdam's: {over}." if over else ""
    parts = [f"### {_label(result)}", facts, _table(header, rows)]
    alone = [
        [row["tree"], _NAMES[row["optimizer"]], *_times(x, "optax"), f"{x['share_of_limit']:.0%}"]
        for row in result["steps"]
        if (x := row.get("on_device"))
    ]
    if alone:
        parts += ["On the device alone:", _table([*times, "Share of limit"], alone)]
    return "\n\n".join(parts)


def _speed_chart(results):
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    width = 0.8 / len(results)
    for axes, name in zip(panels, ("ranger", "lamb", "radam"), strict=True):
        for i, result in enumerate(results):
            rows = [row for row in result["steps"] if row["optimizer"] == name]
            x = [list(SIZES).index(row["tree"]) + (i + 0.5) * width - 0.4 for row in rows]
            median, low, high = np.array([row["speedup"] for row in rows]).T
            errors = {"yerr": [median - low, high - median], "error_kw": {"linewidth": 0.8}}
            axes.bar(x, median, width, label=_label(result), **errors)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=_NAMES[name], xticks=range(len(SIZES)), xticklabels=list(SIZES))
    panels[0].set_ylabel("times as fast as Optax")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=9
    )
    figure.savefig(_DOCS / "images" / "speed.png", dpi=90)


def _overhead_rows(result):
    run, saves = result["run"], result["checkpoints"]
    yield [
        f"`Run` with `key` and `log`, over {run['steps']:,} steps of {run['bare_us']:.0f} µs",
        f"{run['added_us']:.0f} µs a step ({run['first_quarter_us']:.0f} in the first quarter, "
        f"{run['last_quarter_us']:.0f} in the last); at most {run['most_live_arrays']} live arrays",
    ]
    for action, row in saves.items():
        yield [
            f"`{action}` of 1 GB, over plain Orbax ({row['orbax_s']} s)",
            f"time {_spread(row['time'])}, peak memory {_spread(row['memory'])}",
        ]
    yield ["`import optax_ranger`, over `import optax, flax`", _spread(result["imports"])]


def write_speed():
    results = [json.loads(path.read_text()) for path in RESULTS.glob("*.json")]
    results.sort(key=lambda r: (r["device"], [-int(n) for n in r["jax"].split(".")[:3]], r["heap"]))
    timed = [result for result in results if "steps" in result]
    training = [
        [
            _label(r),
            f"{x['tree']}, {x['tokens']} tokens",
            _NAMES[x["optimizer"]],
            *_times(x, "optax"),
        ]
        for r in results
        for x in r.get("training", [])
    ]
    torch = [
        [_label(r), x["tree"], _peer(r, x), *_times(x, "torch")]
        for r in timed
        for x in r["steps"]
        if "torch_ms" in x and r["heap"] == "default"
    ]
    overheads = [[_label(r), *row] for r in results if "imports" in r for row in _overhead_rows(r)]
    times = ["Ours, ms", "Theirs, ms", "Times as fast"]
    _fill(
        "performance.md",
        steps="\n\n".join(map(_steps_section, timed)),
        training=_table(["Machine", "Model and batch", "Optimizer", *times], training),
        torch=_table(["Machine", "Tree", "Peer", *times], torch),
        overheads=_table(["Machine", "What", "Cost"], overheads),
    )
    _speed_chart(timed)


def _peer(result, row):
    is_lamb = row["optimizer"] == "lamb"
    return f"timm {result['timm']} `Lamb`" if is_lamb else f"PyTorch {result['torch']} `RAdam`"


def _times(row, peer):
    ratio = row["speedup" if peer == "optax" else "speedup_over_torch"]
    return f"{row['ours_ms']:.4g}", f"{row[f'{peer}_ms']:.4g}", _spread(ratio)


def _seeds(values):
    return f"{np.mean(values):.1f} ({min(values):.1f}–{max(values):.1f})"


def _tuned(grid):
    """The rate with the best mean validation accuracy, and its test accuracies."""
    best = int(np.argmax(np.mean(grid["validation"], axis=1)))
    return grid["rates"][best], grid["test"][best]


def _band(axes, x, values, name):
    values = np.asarray(values)
    axes.plot(x, values.mean(1), marker="o", label=_NAMES[name])
    axes.fill_between(x, values.min(1), values.max(1), alpha=0.2)


def write_fashion():
    result = json.loads(FASHION.read_text())
    by_rate = result["by_rate"]
    tuned = {
        name: {int(size): _tuned(grid) for size, grid in sizes.items()}
        for name, sizes in result["by_batch_size"].items()
    }
    rates, sizes = by_rate["adam"]["rates"], list(tuned["lamb"])
    _fill(
        "accuracy.md",
        rates=_table(
            ["Rate", *map(_NAMES.get, by_rate)],
            [
                [f"{rate:.2g}", *(_seeds(grid["test"][i]) for grid in by_rate.values())]
                for i, rate in enumerate(rates)
            ],
        ),
        batches=_table(
            ["Batch size", *(part for name in tuned for part in (_NAMES[name], "at rate"))],
            [
                [
                    size,
                    *(
                        cell
                        for best in tuned.values()
                        for cell in (_seeds(best[size][1]), f"{best[size][0]:.2g}")
                    ),
                ]
                for size in sizes
            ],
        ),
    )
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, grid in by_rate.items():
        _band(left, rates, grid["test"], name)
    for name, best in tuned.items():
        _band(right, sizes, [test for _, test in best.values()], name)
    left.set(xscale="log", xlabel="constant learning rate", ylabel="test accuracy, %")
    right.set(
        xscale="log", xlabel="batch size, each at its best rate", xticks=sizes, xticklabels=sizes
    )
    right.minorticks_off()
    for axes in (left, right):
        axes.grid(alpha=0.25)
        axes.legend()
    figure.savefig(_DOCS / "images" / "fashion-mnist.png", dpi=90)


if __name__ == "__main__":
    write_speed()
    write_fashion()
