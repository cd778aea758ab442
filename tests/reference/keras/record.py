"""Records trajectories and configs from the real Keras. This file does not use optax_ranger.

KERAS_BACKEND=jax python record.py keras3    # needs keras, jax and h5py
python record.py transformers                # needs transformers 4, tensorflow and tf-keras
"""

import gzip
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

PARAMS = {"dense/kernel": [[0.5, -1.0], [2.0, 0.25]], "dense/bias": [0.125, -0.375]}
_random = np.random.default_rng(0)
GRADS = [
    {
        name: (_random.normal(size=np.shape(p)) * 0.9**t).round(3).tolist()
        for name, p in PARAMS.items()
    }
    for t in range(24)
]


def keras3_cases(keras):
    optimizers, schedules = keras.optimizers, keras.optimizers.schedules
    fractional = {
        "exponential": schedules.ExponentialDecay(0.1, 2.5, 0.5),
        "staircase": schedules.ExponentialDecay(0.1, 2.5, 0.5, staircase=True),
        "inverse_time": schedules.InverseTimeDecay(0.1, 3.75, 2.0, staircase=True),
        "polynomial": schedules.PolynomialDecay(0.1, 17.5, 0.01, power=2.0),
        "cosine": schedules.CosineDecay(0.0, 12.5, 0.1, warmup_target=0.1, warmup_steps=4.5),
        "piecewise": schedules.PiecewiseConstantDecay((4.5, 11.0), (0.1, 0.05, 0.01)),
    }
    for name, schedule in fractional.items():
        yield f"sgd_{name}", optimizers.SGD(schedule)
    cosine, piecewise = fractional["cosine"], fractional["piecewise"]
    yield "sgd_accumulated", optimizers.SGD(piecewise, 0.9, True, gradient_accumulation_steps=2)
    yield "adam_accumulated", optimizers.Adam(cosine, clipnorm=0.5, gradient_accumulation_steps=3)
    yield "adam_no_epsilon", optimizers.Adam(0.1, epsilon=0.0, clipvalue=1e-6)
    yield "adamw_default", optimizers.AdamW()
    options = {"amsgrad": True, "global_clipnorm": 0.5, "gradient_accumulation_steps": 4}
    yield "adamw_accumulated", optimizers.AdamW(cosine, 0.3, 0.8, 0.7, 0.01, **options)
    yield "lamb", optimizers.Lamb(0.05)


def saved_with_a_model(keras, optimizer):
    """The configs in a .keras file and in an .h5 file."""
    import h5py

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(optimizer, loss="mse")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        model.save(f"{folder}/model.h5")
        with (
            zipfile.ZipFile(f"{folder}/model.keras") as new,
            h5py.File(f"{folder}/model.h5") as old,
        ):
            whole = json.loads(new.read("config.json"))
            training_config = json.loads(old.attrs["training_config"])
    return {
        "model": whole,
        "compile_config": whole["compile_config"],
        "training_config": training_config,
    }


def write(name, source, forms, optimizer, variables, tensor):
    expected = []
    for gradient in GRADS:
        optimizer.apply_gradients([(tensor(gradient[n]), v) for n, v in variables.items()])
        expected.append({n: v.numpy().tolist() for n, v in variables.items()})
    case = {"source": source, "forms": forms, "params": PARAMS, "grads": GRADS}
    text = json.dumps({**case, "expected": expected})
    Path(__file__).with_name(f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def keras3():
    import keras

    for name, optimizer in keras3_cases(keras):
        forms = {
            "serialized": keras.optimizers.serialize(optimizer),
            "printed": str(optimizer.get_config()),
        }
        copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
        forms |= saved_with_a_model(keras, copy)
        if name == "adamw_default":
            scaled = keras.optimizers.LossScaleOptimizer(copy)
            forms["loss_scaled"] = keras.optimizers.serialize(scaled)
        variables = {n: keras.Variable(np.float32(p)) for n, p in PARAMS.items()}
        source = f"Keras {keras.__version__}, {keras.backend.backend()} backend"
        write(f"keras3_{name}", source, forms, optimizer, variables, keras.ops.convert_to_tensor)


def transformers():
    import tensorflow as tf
    import tf_keras
    import transformers
    from transformers.optimization_tf import AdamWeightDecay, create_optimizer

    names = {"exclude_from_weight_decay": ["dense"], "include_in_weight_decay": ["kernel"]}
    cases = {
        "create_optimizer": create_optimizer(0.1, 20, 4, weight_decay_rate=0.3)[0],
        "included": AdamWeightDecay(0.1, epsilon=0.01, weight_decay_rate=0.3, **names),
    }
    source = f"Transformers {transformers.__version__}, TensorFlow {tf.__version__}"
    for name, optimizer in cases.items():
        scaled = tf_keras.mixed_precision.LossScaleOptimizer(optimizer)
        forms = {
            "printed": str(transformers_card(optimizer)),
            "loss_scaled": str(transformers_card(scaled)),
        }
        variables = {n: tf.Variable(p, name=n) for n, p in PARAMS.items()}
        write(f"transformers_{name}", source, forms, optimizer, variables, tf.constant)


def transformers_card(optimizer):
    """The optimizer as Transformers puts it on a model card."""
    import types

    from transformers.modelcard import extract_hyperparameters_from_keras

    return extract_hyperparameters_from_keras(types.SimpleNamespace(optimizer=optimizer))[
        "optimizer"
    ]


if __name__ == "__main__":
    {"keras3": keras3, "transformers": transformers}[sys.argv[1]]()
