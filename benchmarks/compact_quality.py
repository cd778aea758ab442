"""Final quality with compact states beside float32 ones, on Fashion-MNIST and on text.

    python -m benchmarks.compact_quality /usr/share/datasets/fashion-mnist

The folder is as for `benchmarks.fashion`. A seed has the same weights and batches in both runs.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp

import optax_ranger as orx
from benchmarks import fashion, language, report

_EPOCHS, _TEXT_STEPS = 6, 500
_SETTINGS = [
    ("radam", "float32"),
    ("lamb", "float32"),
    ("ranger", "float32"),
    ("ranger", "bfloat16"),
]
_IMAGE_RATES = {"radam": 3e-3, "lamb": 1e-2, "ranger": 1e-2}
_TEXT_RATES = {"radam": 2e-2, "lamb": 3e-2, "ranger": 3e-2}


def _optimizer(name, dtype, compact, rate, steps):
    kernels = orx.exclude(min_ndim=2)
    options = {"trust_mask": kernels} if name == "lamb" else {}
    schedule = orx.warmup_linear_decay_schedule(rate, steps)
    tx = getattr(orx, name)(schedule, weight_decay=0.01, mask=kernels, compact=compact, **options)
    return tx if dtype == "float32" else orx.with_master_weights(tx, compact=compact)


def _on_images(name, dtype, compact, data):
    tx = _optimizer(name, dtype, compact, _IMAGE_RATES[name], _EPOCHS * len(data[0][0]) // 128)
    return fashion.accuracies(lambda _: tx, [0], 128, _EPOCHS, data, jnp.dtype(dtype))["test"][0]


def _on_text(name, dtype, compact):
    tx = _optimizer(name, dtype, compact, _TEXT_RATES[name], _TEXT_STEPS)
    options = {"dtype": jnp.dtype(dtype), "steps": _TEXT_STEPS}
    return [round(language.train(tx, seed, **options), 4) for seed in range(fashion.SEEDS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder of the gzipped IDX files")
    data = fashion.read(parser.parse_args().folder)
    result = {"jax": jax.__version__, "text": language.text_digest(), "rows": []}
    for name, dtype in _SETTINGS:
        row = {"optimizer": name, "weights": dtype}
        for storage, compact in {"plain": False, "compact": True}.items():
            row[f"{storage}_accuracy"] = _on_images(name, dtype, compact, data)
            row[f"{storage}_loss"] = _on_text(name, dtype, compact)
        print(row, flush=True)
        result["rows"].append(row)
        report.COMPACT_QUALITY.write_text(json.dumps(result) + "\n")
    report.write_compact_quality()


if __name__ == "__main__":
    main()
