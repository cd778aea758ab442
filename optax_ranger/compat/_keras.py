"""An optimizer from the serialized form of a Keras one."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import optax

from optax_ranger._core.masks import exclude
from optax_ranger._optimizers import lamb, radam
from optax_ranger._rate.decay import LRDecay
from optax_ranger._rate.schedules import warmup_linear_decay_schedule
from optax_ranger._rate.stages import with_learning_rate
from optax_ranger._transforms.lookahead import lookahead
from optax_ranger.compat import _files, _keras_parts
from optax_ranger.compat._compose import accumulated, chain
from optax_ranger.compat._keras_schedules import scalar_or_schedule
from optax_ranger.compat._settings import Settings, brief, warn

_Optimizer: TypeAlias = optax.GradientTransformationExtraArgs

_CLIPS = {"clipvalue": None, "clipnorm": None, "global_clipnorm": None}
_COMMON = {
    "learning_rate": 1e-3,
    "decay": None,
    **_CLIPS,
    "use_ema": False,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
}
_ADAM = {**_COMMON, "beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "weight_decay": None}
_LOOKAHEAD = {"optimizer": None, "sync_period": 6, "slow_step_size": 0.5, **_CLIPS}
_IGNORED = ("name", "jit_compile", "is_legacy_optimizer", "ema_momentum", "ema_overwrite_frequency")
_OLD_NAMES = {"lr": "learning_rate", "weight_decay_rate": "weight_decay"}
_ASSUMED_NAMES = ("bias", "layernorm")


def from_keras(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    lr_decay: LRDecay | None = None,
    **overrides: Any,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer that `tf.keras.optimizers.serialize` describes.

    It takes TensorFlow Addons' `RectifiedAdam`, `LAMB` and `Lookahead`, Keras's `Adam` and `SGD`,
    and the TF2 `Lamb` that has `lambda_`. Names and patterns that exclude parameters are looked
    for in the "/"-joined paths of the JAX parameters.

    Args:
        config: `{"class_name": ..., "config": {...}}` as a dict, as JSON text or in a JSON file.
        lr_decay: A decay to apply, such as that from `plateau_from_keras`.
        **overrides: Settings to replace, under Keras's names. They reach the optimizer inside a
            `Lookahead`. `learning_rate` may be an Optax schedule.

    Raises:
        ValueError: A setting is malformed, unknown, or changes the update and is not supported.

    Examples:
        >>> sgd = {"class_name": "SGD", "config": {"learning_rate": 0.5}}
        >>> config = {"class_name": "Addons>Lookahead", "config": {"optimizer": sgd}}
        >>> tx = orx.compat.from_keras(config, learning_rate=0.25)
        >>> w = jnp.array(1.0)
        >>> float(tx.update(jnp.array(1.0), tx.init(w), w)[0])
        -0.25
    """
    kind, given = _unpack(_files.from_json(config), (*_CLASSES, "Lookahead"))
    overrides = _renamed(overrides)
    if kind != "Lookahead":
        return _build(kind, given | overrides, lr_decay)
    own = {name: overrides.pop(name) for name in _LOOKAHEAD if name in overrides}
    outer = Settings(kind, given | own, _LOOKAHEAD, (*_IGNORED, "learning_rate", "decay"))
    kind, given = _unpack(outer["optimizer"], tuple(_CLASSES))
    for name in _CLIPS:
        if given.pop(name, None) and name not in own:
            warn(
                f"Addons' Lookahead never applies the {name} of the optimizer inside it, and "
                f"neither does this. Pass {name}=... to from_keras to clip."
            )
    period, step = outer.whole("sync_period", 1), outer.number("slow_step_size", least=0, most=1)
    fast = _build(kind, given | overrides, lr_decay)
    return lookahead(chain(*_clipping(outer), fast), period, step)


def _renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    old = {new: settings[name] for name, new in _OLD_NAMES.items() if name in settings}
    return {name: value for name, value in settings.items() if name not in _OLD_NAMES} | old


def _unpack(serialized: Any, kinds: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """The class, without the package that registered it, and its settings."""
    if isinstance(serialized, str):
        serialized = {"class_name": serialized}
    settings = serialized.get("config", {}) if isinstance(serialized, Mapping) else None
    if not isinstance(settings, Mapping) or "class_name" not in serialized:
        raise ValueError(
            "An optimizer must be given as {'class_name': ..., 'config': {...}}, which "
            f"tf.keras.optimizers.serialize returns; got {brief(serialized)}."
        )
    name = serialized["class_name"]
    kind = name.rpartition(">")[2] if isinstance(name, str) else None
    kind = {"adam": "Adam", "sgd": "SGD"}.get(kind or "", kind)
    if kind is None or kind not in kinds:
        raise ValueError(f"class_name must be one of {', '.join(kinds)}; got {brief(name)}.")
    return kind, _renamed(settings)


def _build(kind: str, given: dict[str, Any], lr_decay: LRDecay | None) -> _Optimizer:
    build, defaults = _CLASSES[kind]
    s = Settings(kind, given, defaults, _IGNORED)
    if s.flag("use_ema"):
        raise s.unsupported("use_ema", "Pass use_ema=False, and chain smooth_params after it.")
    clipping = _clipping(s)
    if len(clipping) > 1 and kind in ("Adam", "SGD") and s["decay"] is None:
        # Only the legacy optimizers, which have `decay`, apply more than one.
        raise ValueError(f"{kind} takes only one of {', '.join(_CLIPS)}.")
    batches = s.whole("gradient_accumulation_steps") if s["gradient_accumulation_steps"] else 1
    tx = accumulated(chain(*clipping, build(s, lr_decay)), batches or 1, mean=True)
    if s.amount("loss_scale_factor"):
        warn(
            "Keras's loss_scale_factor is up to your training code: pass unscaled gradients, as "
            "flax.training.dynamic_scale.DynamicScale returns them."
        )
    return tx


def _clipping(s: Settings) -> list[optax.GradientTransformation]:
    stages: tuple[Callable[[float], optax.GradientTransformation], ...]
    stages = optax.clip, _keras_parts.clip_each_norm, optax.clip_by_global_norm
    limits = map(s.amount, _CLIPS)
    return [stage(limit) for stage, limit in zip(stages, limits, strict=True) if limit]


def _at(rate: optax.ScalarOrSchedule, count: Any) -> Any:
    return rate(count) if callable(rate) else rate


def _rate(s: Settings) -> optax.ScalarOrSchedule:
    rate, decay = scalar_or_schedule("learning_rate", s["learning_rate"]), s.amount("decay")
    return (lambda count: _at(rate, count) / (1 + decay * count)) if decay else rate


def _moments(s: Settings) -> tuple[float, float, float]:
    """`b1`, `b2` and `eps`, for which Keras takes None as its own default."""
    b1, b2 = (s.number(name, least=0, below=1) for name in ("beta_1", "beta_2"))
    return b1, b2, s.amount("epsilon") or 1e-7


def _weight_decay(s: Settings) -> optax.ScalarOrSchedule:
    value = s["weight_decay"]
    return 0.0 if value is None else scalar_or_schedule("weight_decay", value)


def _mask(s: Settings, name: str) -> Callable[[Any], Any] | None:
    try:
        patterns = [re.compile(pattern) for pattern in s.items(name)]
    except (re.error, TypeError) as error:
        raise ValueError(f"{name} must hold regular expressions: {error}.") from None
    return exclude(*patterns) if patterns else None


def _weight_decay_stages(s: Settings) -> list[optax.GradientTransformation]:
    decay = s.amount("weight_decay")
    if not decay:
        return []
    return [optax.add_decayed_weights(decay, _mask(s, "exclude_from_weight_decay"))]


def _rectified_adam(s: Settings, lr_decay: LRDecay | None) -> _Optimizer:
    rate = peak = _rate(s)
    if total := s.amount("total_steps"):
        shape = total, s.number("warmup_proportion", least=0, most=1), s.amount("min_lr")

        def ramp(count: jax.typing.ArrayLike) -> Any:
            return warmup_linear_decay_schedule(_at(peak, count), *shape)(count)  # type: ignore[arg-type]

        rate = ramp
    return radam(
        rate,
        *_moments(s),
        threshold=s.number("sma_threshold", least=4),
        amsgrad=s.flag("amsgrad"),
        weight_decay=_weight_decay(s),
        lr_decay=lr_decay,
    )


def _addons_lamb(s: Settings, lr_decay: LRDecay | None) -> _Optimizer:
    mask = _mask(s, "exclude_from_weight_decay")
    return lamb(
        _rate(s),
        *_moments(s),
        weight_decay=_weight_decay(s),
        mask=mask,
        trust_mask=_mask(s, "exclude_from_layer_adaptation") or mask,
        lr_decay=lr_decay,
    )


def _tf2_lamb(s: Settings, lr_decay: LRDecay | None) -> _Optimizer:
    s.require_default("amsgrad")
    if s.amount("weight_decay"):
        # Keras 3 has a class of the same name, which decays outside the trust ratio.
        raise s.unsupported("weight_decay", "LAMB's own decay, inside the ratio, is lambda_.")
    decay, names = s.amount("lambda_"), s.items("excluded_names")
    if decay and s["excluded_names"] is None:
        names = list(_ASSUMED_NAMES)
        warn(
            f"Lamb's config leaves out excluded_names, so the default {names} is assumed. "
            "Pass excluded_names=[...] to from_keras to say which they were."
        )
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"excluded_names must hold parts of names, got {brief(names)}.")
    mask = exclude(*names) if names else None
    return lamb(_rate(s), *_moments(s), weight_decay=decay, mask=mask, lr_decay=lr_decay)


def _adam(s: Settings, lr_decay: LRDecay | None) -> _Optimizer:
    adam = _keras_parts.scale_by_adam(*_moments(s), s.flag("amsgrad"))
    return with_learning_rate(chain(adam, *_weight_decay_stages(s)), _rate(s), lr_decay=lr_decay)


def _sgd(s: Settings, lr_decay: LRDecay | None) -> _Optimizer:
    momentum = s.number("momentum", least=0, most=1)
    plain = chain(optax.identity(), *_weight_decay_stages(s))
    step = with_learning_rate(plain, _rate(s), lr_decay=lr_decay)
    if not momentum:
        return step
    if s.amount("weight_decay"):
        raise s.unsupported("weight_decay", "It is supported only without momentum.")
    velocity = optax.trace(momentum, nesterov=s.flag("nesterov"))
    if lr_decay is not None and lr_decay.reset_optimizer:
        # A reset reaches only the direction.
        return with_learning_rate(velocity, _rate(s), lr_decay=lr_decay)
    # Keras's velocity holds past steps, rate included, so a new rate takes effect gradually.
    return optax.chain(step, velocity)


_EXCLUDED = {"exclude_from_weight_decay": None}
_RECTIFIED = {"sma_threshold": 5.0, "total_steps": 0, "warmup_proportion": 0.1, "min_lr": 0.0}
_MOMENTUM = {"learning_rate": 0.01, "momentum": 0.0, "nesterov": False, "weight_decay": None}
_CLASSES: dict[str, tuple[Callable[[Settings, LRDecay | None], _Optimizer], dict[str, Any]]] = {
    "RectifiedAdam": (_rectified_adam, {**_ADAM, "amsgrad": False, **_RECTIFIED}),
    "LAMB": (
        _addons_lamb,
        {**_ADAM, "epsilon": 1e-6, **_EXCLUDED, "exclude_from_layer_adaptation": None},
    ),
    "Lamb": (_tf2_lamb, {**_ADAM, "amsgrad": False, "lambda_": None, "excluded_names": None}),
    "Adam": (_adam, {**_ADAM, "amsgrad": False, **_EXCLUDED}),
    "SGD": (_sgd, {**_COMMON, **_MOMENTUM, **_EXCLUDED}),
}
