"""Fine-tune weights from a safetensors file with LAMB, a new head and layer-wise learning rates.

    python examples/finetune_lamb.py [--small] [--dir runs/finetune] [--weights FILE]

Stop it at any time and start it again: it ends with the same bits. So that it needs no download,
it first makes the file if there is none, by training on the digits 0 to 4. It then fine-tunes on
the digits 5 to 9. It needs the extras `demo` and `export`.

The data comes with scikit-learn. It is UCI's Optical Recognition of Handwritten Digits, by
E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict
from safetensors.flax import save_file
from sklearn.datasets import load_digits

import optax_ranger as orx

LAYERS = ["layer_0", "layer_1", "head"]


class Classifier(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        for name in LAYERS[:-1]:
            x = nn.gelu(nn.Dense(self.width, name=name)(x))
        return nn.Dense(5, name="head")(x)


def load_five_digits(first):
    x, y = load_digits(return_X_y=True)
    chosen = (first <= y) & (y < first + 5)
    return (x[chosen] / 16).astype(np.float32), (y[chosen] - first).astype(np.int32)


def loss_of(params, apply_fn, batch):
    logits = apply_fn({"params": params}, batch[0])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
    return loss, {"loss": loss, "accuracy": (logits.argmax(1) == batch[1]).mean()}


@jax.jit
def train_step(state, batch):
    grads, metrics = jax.grad(loss_of, has_aux=True)(state.params, state.apply_fn, batch)
    return state.apply_gradients(grads=grads), metrics


@jax.jit
def evaluate(state, batch):
    return loss_of(state.params, state.apply_fn, batch)[1]


def pretrain(model, params, path):
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))
    batch = load_five_digits(first=0)
    for _ in range(100):
        state, _ = train_step(state, batch)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")  # A kill must not leave half of the file.
    save_file(flatten_dict(state.params, sep="."), partial)
    partial.rename(path)


def make_optimizer(steps):
    """Gives each layer half the learning rate of the one above it."""
    matrices = orx.exclude("bias")
    groups = {}
    for depth, name in enumerate(reversed(LAYERS)):
        schedule = orx.warmup_linear_decay_schedule(0.1 * 0.5**depth, steps)
        groups[name] = orx.lamb(
            schedule,
            weight_decay=0.01,
            mask=matrices,
            trust_mask=matrices,
            record_trust_ratios=True,
        )
    labels = {name: name for name in LAYERS}
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default="runs/finetune", help="the folder for checkpoints")
    parser.add_argument("--small", action="store_true", help="train a tiny model for a few steps")
    parser.add_argument("--weights", type=Path, help="the pretrained weights")
    args = parser.parse_args()
    width, steps = (16, 18) if args.small else (128, 300)

    x, y = load_five_digits(first=5)
    data, held_out = orx.Batches((x[:-128], y[:-128]), 128), (x[-128:], y[-128:])
    model = Classifier(width)
    initial = jax.jit(model.init)(jax.random.key(0), x[:1])["params"]
    weights = args.weights or Path(f"runs/pretrained-{width}.safetensors")
    if not args.weights and not weights.exists():
        pretrain(model, initial, weights)

    # The pretrained weights go into the new state. On a resume, the checkpoint replaces them.
    params = orx.load_params(weights, initial, fresh=["head"])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=make_optimizer(steps))
    config = {"weights": str(weights), "schedule_steps": steps}
    monitor = orx.StallMonitor({"accuracy": "max"})

    with orx.Run(args.dir, state, data, steps=steps, config=config, monitor=monitor) as run:
        run.validate(evaluate(run.state, held_out))  # This is step 0, and is ignored on a resume.
        for batch in run:
            run.state, metrics = train_step(run.state, batch)
            run.log(**metrics, **orx.diagnostics(run.state))
            if run.last_in_epoch:
                run.validate(evaluate(run.state, held_out))

    scores = [row["val_accuracy"] for row in run.history if "val_accuracy" in row]
    print(f"Fine-tuning took the accuracy from {scores[0]:.3f} to {scores[-1]:.3f}.")


if __name__ == "__main__":
    main()
