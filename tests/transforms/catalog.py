"""Every public transformation, with settings that bring all of it into eight updates."""

from collections.abc import Callable
from typing import NamedTuple

import optax
import pytest

import optax_ranger as orx
from tests.transforms import formulas, helpers


class Case(NamedTuple):
    factory: Callable
    formula: Callable  # from the numbers to the optimizer of one leaf
    numbers: dict  # the arguments that may be traced, each with two values
    static: dict
    is_compact: bool = False
    shapes: tuple = ()  # arguments that are numbers, and that inject_hyperparams must leave alone

    @property
    def tolerance(self):
        """As `assert_close` takes it. The codes of a compact first moment are a 16th apart."""
        return 1 / 16 if self.is_compact else 2e-6

    def assert_close(self, actual, expected):
        helpers.assert_close(actual, expected, self.tolerance)

    def values(self, which=0):
        return {name: pair[which] for name, pair in self.numbers.items()}

    def make(self, **changes):
        return self.factory(**{**self.static, **self.values(), **changes})

    def expected(self, **changes):
        return self.formula(**{**self.values(), **changes})


def _halved_every_third(done):
    return 0.5 ** (done // 3)


_DECAY = orx.LRDecay(0.5, when=[orx.OnUpdate(3, 3)])
_RATE = {"learning_rate": (0.1, 0.03)}
_ADAM = {
    "b1": (0.8, 0.5),
    "b2": (0.9, 0.99),
    "eps": (1e-2, 1e-8),
    "eps_root": (1e-3, 0.0),
    "weight_decay": (0.1, 0.0),
}
_RADAM = {**_ADAM, "threshold": (5.0, 4.0)}
_SYNC = {"sync_period": (3, 2), "slow_step_size": (0.6, 0.3)}
_VARIANT = {"nesterov": True, "amsgrad": True, "eps_before_correction": True}

CASES = {
    "radam": Case(
        orx.radam, lambda **n: formulas.radam(**n, **_VARIANT), {**_RATE, **_RADAM}, _VARIANT
    ),
    "lamb": Case(orx.lamb, formulas.lamb, {**_RATE, **_ADAM}, {}),
    "ranger": Case(
        orx.ranger,
        lambda learning_rate, **n: formulas.ranger(
            lambda done: learning_rate * _halved_every_third(done), centralize=True, **n
        ),
        {**_RATE, **_RADAM, **_SYNC},
        {"centralize": True, "lr_decay": _DECAY},
    ),
    "lookahead": Case(
        orx.lookahead,
        lambda **n: formulas.lookahead(lambda: formulas.radam(0.1), reset_state=True, **n),
        _SYNC,
        {"fast_optimizer": orx.radam(0.1), "reset_state": True},
    ),
    "slow momentum": Case(
        orx.lookahead,
        lambda **n: formulas.lookahead(lambda: formulas.radam(0.1), **n),
        {**_SYNC, "slow_momentum": (0.5, 0.8)},
        {"fast_optimizer": orx.radam(0.1)},
    ),
    "primal_averaging": Case(
        orx.primal_averaging,
        lambda **n: formulas.primal_averaging(formulas.radam(0.1, weight_decay=0.1), **n),
        {"mu_x": (0.8, 0.99), "mu_y": (0.7, 0.2)},
        {"tx": orx.radam(0.1, weight_decay=0.1)},
    ),
    "scale_by_radam": Case(
        orx.scale_by_radam,
        lambda **n: formulas.scale_by_radam(unrectified="skip", **n),
        _RADAM,
        {"unrectified": "skip"},
    ),
    "scale_by_lamb": Case(
        orx.scale_by_lamb,
        lambda **n: formulas.scale_by_lamb(norm_bounds=(0.1, 1.5), trust_bounds=(0.2, 1), **n),
        _ADAM,
        {"norm_bounds": (0.1, 1.5), "trust_bounds": (0.2, 1)},
    ),
    "centralize_gradients": Case(
        orx.centralize_gradients,
        lambda min_ndim: lambda g, p: formulas.centralized(g, min_ndim),
        {"min_ndim": (2, 3)},
        {},
    ),
    "with_master_weights": Case(
        orx.with_master_weights,
        lambda: formulas.with_master_weights(formulas.radam(0.1)),
        {},
        {"tx": orx.radam(0.1)},
    ),
    "skip_spikes": Case(
        orx.skip_spikes,
        lambda sigmas, max_consecutive: formulas.radam(0.1),
        {"sigmas": (6.0, 3.0), "max_consecutive": (10, 2)},
        {"tx": orx.radam(0.1)},
        shapes=("window",),
    ),
    "with_diagnostics": Case(
        orx.with_diagnostics, lambda: formulas.radam(0.1), {}, {"tx": orx.radam(0.1)}
    ),
    "smooth_params": Case(
        orx.smooth_params, lambda rate: formulas.identity(), {"rate": (1e-4, 0.7)}, {}
    ),
    "scatter_rows": Case(orx.scatter_rows, formulas.identity, {}, {}),
    "scale_by_lr_decay": Case(
        orx.scale_by_lr_decay,
        lambda: formulas.with_rate(formulas.identity(), lambda done: -_halved_every_third(done)),
        {},
        {"lr_decay": _DECAY},
    ),
    "with_learning_rate": Case(
        orx.with_learning_rate,
        lambda learning_rate: formulas.with_rate(
            formulas.identity(),
            lambda done: learning_rate * min(1, 0.2 + done / 5) * _halved_every_third(done),
        ),
        _RATE,
        {
            "direction": optax.identity(),
            "warmup": orx.Warmup(4, start=0.2),
            "lr_decay": orx.LRDecay(0.5, when=[orx.OnUpdate(3, 3)], reset_optimizer=True),
        },
    ),
}
_COMPACT_RADAM = {"amsgrad": True, "nesterov": True}
CASES |= {
    "compact ranger": CASES["ranger"]._replace(
        numbers={**CASES["ranger"].numbers, "slow_momentum": (0.5, 0.0)},
        static={**CASES["ranger"].static, "compact": True},
        is_compact=True,
    ),
    "compact lamb": Case(
        orx.lamb,
        formulas.lamb,
        {**_RATE, **_ADAM},
        {"compact": True, "record_trust_ratios": True},
        is_compact=True,
    ),
    "compact master weights": Case(
        orx.with_master_weights,
        lambda: formulas.with_master_weights(formulas.radam(0.1, **_COMPACT_RADAM)),
        {},
        {"tx": orx.radam(0.1, compact=True, **_COMPACT_RADAM), "compact": True},
        is_compact=True,
    ),
}

every_transformation = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
