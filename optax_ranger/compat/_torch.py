"""Builds an optimizer from the keyword arguments of a PyTorch optimizer."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias, cast

import jax
import optax

from optax_ranger._core.masks import exclude
from optax_ranger._optimizers import lamb, radam
from optax_ranger._rate.decay import LRDecay
from optax_ranger._transforms.centralize import centralize_gradients
from optax_ranger._transforms.lookahead import lookahead
from optax_ranger.compat import _files
from optax_ranger.compat._compose import chain
from optax_ranger.compat._settings import Settings, brief, number, warn

_Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
_Mask: TypeAlias = Callable[[optax.Params], optax.Params]
_Name: TypeAlias = str | re.Pattern[str]

# Choices of kernel, and the bookkeeping in `optimizer.defaults` and in a parameter group.
_IGNORED = (
    *("foreach", "capturable", "differentiable"),
    *("params", "param_names", "initial_lr", "step", "step_counter", "max_lr_snapshot"),
)


def from_torch(
    name: str,
    config: _files.JsonConfig,
    *,
    no_decay: _Name | Collection[_Name] | _Mask | None = None,
    lr_decay: LRDecay | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Builds the optimizer that PyTorch builds from the same keyword arguments.

    Args:
        name: "RAdam" for `torch.optim.RAdam`, "Lamb" for timm's, or "Ranger" for Less Wright's.
        config: The keyword arguments, or `optimizer.defaults`, as a dict or as text. Omitted ones
            have the defaults of that class.
        no_decay: The parameters of a group with `weight_decay=0`: a name, a compiled pattern or
            a list of them, as for `exclude`; or a mask such as `exclude(min_ndim=2)`.
        lr_decay: A learning-rate decay to apply, such as the one from `plateau_from_torch`.

    Raises:
        ValueError: A setting is malformed, is unknown, or changes the update in a way that is not
            supported.

    Examples:
        >>> config = {"lr": 0.5, "weight_decay": 0.5, "decoupled_weight_decay": True}
        >>> tx = orx.compat.from_torch("RAdam", config, no_decay=["bias"])
        >>> params = {"kernel": jnp.array(1.0), "bias": jnp.array(1.0)}
        >>> updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
        >>> float(updates["kernel"]), bool(updates["bias"] == 0)
        (-0.25, True)
    """
    kind = next((kind for kind in _CLASSES if kind.lower() == str(name).lower()), None)
    if kind is None:
        raise ValueError(f"name must be one of {', '.join(_CLASSES)}; got {brief(name)}.")
    build, defaults = _CLASSES[kind]
    settings = Settings(kind, _files.from_json(config), defaults, _IGNORED)
    if settings.get("initial_lr") not in (None, settings["lr"]):
        warn(
            f"lr differs from initial_lr={brief(settings.get('initial_lr'))}, so a scheduler has "
            "changed it. The scheduler is not carried over: pass an Optax schedule as lr, or "
            "pass lr_decay."
        )
    return build(settings, _mask(no_decay), lr_decay)


def _mask(no_decay: _Name | Collection[_Name] | _Mask | None) -> _Mask | None:
    if no_decay is None or callable(no_decay):
        return no_decay
    names = list(no_decay) if isinstance(no_decay, list | tuple | set | frozenset) else [no_decay]
    if not all(isinstance(name, str | re.Pattern) and name for name in names):
        raise TypeError(
            "no_decay must be a name, a compiled pattern, a list of them, or a mask from "
            f"exclude(); got {brief(no_decay)}."
        )
    return exclude(*cast(list[_Name], names))


def _basics(s: Settings) -> tuple[optax.ScalarOrSchedule, float, float, float]:
    """Returns the learning rate, `b1`, `b2` and `eps`."""
    if len(s.items("betas")) != 2:
        raise ValueError(f"betas must be two numbers, got {brief(s['betas'])}.")
    b1, b2 = (number("betas", beta, least=0, below=1) for beta in s.items("betas"))
    rate = cast(optax.Schedule, s["lr"]) if callable(s["lr"]) else s.number("lr", least=0)
    return rate, b1, b2, s.number("eps", least=0)


def _radam(s: Settings, mask: _Mask | None, lr_decay: LRDecay | None) -> _Optimizer:
    stages = [optax.scale(-1.0)] if s.flag("maximize") else []
    decay, is_decoupled = s.amount("weight_decay"), s.flag("decoupled_weight_decay")
    if decay and not is_decoupled:
        stages.append(optax.add_decayed_weights(decay, mask))
    tx = radam(
        *_basics(s),
        eps_before_correction=True,
        weight_decay=decay if is_decoupled else 0.0,
        mask=mask,
        lr_decay=lr_decay,
    )
    return chain(*stages, tx)


def _no_leaves(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda _: False, params)


def _lamb(s: Settings, mask: _Mask | None, lr_decay: LRDecay | None) -> _Optimizer:
    s.require_default("bias_correction", "grad_averaging", "caution", "decoupled_decay")
    decay = s.amount("weight_decay")
    # timm adapts only the parameters that it decays.
    adapted = mask if decay else _no_leaves
    tx = lamb(
        *_basics(s),
        weight_decay=decay,
        mask=mask,
        trust_mask=None if s.flag("always_adapt") else adapted,
        trust_bounds=(None, 1.0) if s.flag("trust_clip") else None,
        lr_decay=lr_decay,
    )
    if s["max_grad_norm"] is None:
        return tx
    return optax.chain(optax.clip_by_global_norm(s.number("max_grad_norm", above=0)), tx)


def _ranger(s: Settings, mask: _Mask | None, lr_decay: LRDecay | None) -> _Optimizer:
    s.require_default("gc_loc")
    stages = [centralize_gradients(4 if s.flag("gc_conv_only") else 2)] if s.flag("use_gc") else []
    fast = radam(
        *_basics(s),
        threshold=s.number("N_sma_threshhold", least=4),
        eps_before_correction=True,
        weight_decay=s.amount("weight_decay"),
        mask=mask,
        lr_decay=lr_decay,
    )
    return lookahead(chain(*stages, fast), s.whole("k", 1), s.number("alpha", least=0, most=1))


_RADAM = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "decoupled_weight_decay": False,
    "maximize": False,
}
_LAMB = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-6,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "trust_clip": False,
    "always_adapt": False,
    "bias_correction": True,
    "grad_averaging": True,
    "caution": False,
    "decoupled_decay": False,
    "corrected_weight_decay": False,  # has no effect without decoupled_decay
}
_RANGER = {
    "lr": 1e-3,
    "betas": (0.95, 0.999),
    "eps": 1e-5,
    "weight_decay": 0.0,
    "alpha": 0.5,
    "k": 6,
    "N_sma_threshhold": 5,  # the original's spelling
    "use_gc": True,
    "gc_conv_only": False,
    "gc_loc": True,
}
_CLASSES: dict[str, tuple[Callable[..., _Optimizer], Mapping[str, object]]] = {
    "RAdam": (_radam, _RADAM),
    "Lamb": (_lamb, _LAMB),
    "Ranger": (_ranger, _RANGER),
}
