"""What each state class of Optax holds. A test fails when Optax has one that is missing here.

Classes share a role only where their fields are the same quantities: AdaBelief's `nu` has Adam's
name, and another meaning.
"""

import jax
import jax.numpy as jnp

from optax_ranger._core import schema
from optax_ranger._core.schema import (
    BUFFER,
    CLOCK,
    DIAGNOSTIC,
    INNER,
    KEY,
    MOMENT,
    ORIGIN,
    PROGRESS,
    SETTING,
    STATISTIC,
    Field,
)


def _optax(name: str, role: str | None = None, /, **fields: Field) -> None:
    schema.register(f"optax.{name}", role or name, **fields)


def _all(field: Field, names: str) -> dict[str, Field]:
    return dict.fromkeys(names.split(), field)


# Optax keeps the moments of AdaMax and ADOPT in Adam's class.
SHARED_ADAM = "optax.ScaleByAdamState"
# These hold sums of whatever they are fed: gradients before the rate, and steps after it.
LINEAR = {"optax.TraceState", "optax.EmaState", "optax.ScaleByOptimisticGradientState"}
# These feed their inner optimizer gradients in another basis.
PROJECTING = {"optax.GaLoreState"}


def _evaluation_point(z: jax.Array, at: schema.Context) -> jax.Array:
    return (jnp.asarray(at.param, z.dtype) - (1 - at.field("b1")) * z) / at.field("b1")


def _base_iterate(x: jax.Array, at: schema.Context) -> jax.Array:
    return x + (jnp.asarray(at.param, x.dtype) - x) / (1 - at.field("b1"))


_optax("EmptyState")

# Wrappers
_optax("MaskedState", "masked", inner_state=INNER)
_optax("PartitionState", inner_states=INNER)
_optax("SplitRealAndImaginaryState", inner_state=INNER)
_optax("LookaheadState", fast_state=INNER, steps_since_sync=PROGRESS)
_optax("ConditionallyMaskState", inner_state=INNER, step=PROGRESS)
_optax("ConditionallyTransformState", inner_state=INNER, step=PROGRESS)
_optax(
    "ApplyIfFiniteState",
    inner_state=INNER,
    **_all(PROGRESS, "notfinite_count last_finite total_notfinite"),
)
_optax(
    "MultiStepsState",
    "accumulation",
    inner_opt_state=INNER,
    acc_grads=BUFFER,
    **_all(PROGRESS, "mini_step gradient_step skip_state"),
)
_optax("InjectHyperparamsState", "hyperparams", inner_state=INNER, count=CLOCK, hyperparams=SETTING)
_optax(
    "InjectStatefulHyperparamsState",
    "hyperparams",
    inner_state=INNER,
    count=CLOCK,
    hyperparams=SETTING,
    hyperparams_states=PROGRESS,
)
_optax("SAMState", opt_state=INNER, adv_state=INNER, steps_since_sync=PROGRESS, cache=BUFFER)
_optax("GaLoreState", base_optimizer_state=INNER, count=STATISTIC, projector=STATISTIC)
_optax("MechanicState", base_optimizer_state=INNER, x0=ORIGIN, **_all(STATISTIC, "count r m v s"))
_ITERATE = schema.Codec(_evaluation_point, _base_iterate, needs_param=True)
_optax(
    "ScheduleFreeState",
    base_optimizer_state=INNER,
    b1=SETTING,
    z=schema.weights("slow").encoded(_ITERATE),
    **_all(PROGRESS, "weight_sum step_count max_lr"),
)

# Schedules, noise and records
_optax("ScaleByScheduleState", count=CLOCK)
_optax("WrappedScheduleState", count=CLOCK)
_optax("WeightDecaySchedule", count=CLOCK)
_optax("AddNoiseState", count=CLOCK, rng_key=KEY)
_optax("DifferentiallyPrivateAggregateState", rng_key=KEY)
_optax("HutchinsonState", key=KEY)
_optax("ApplyEvery", count=PROGRESS, grad_acc=BUFFER)
_optax(
    "ReduceLROnPlateauState",
    **_all(PROGRESS, "scale best_value plateau_count cooldown_count count avg_value"),
)
_optax("ZeroNansState", found_nan=DIAGNOSTIC)
_optax("SnapshotState", measurement=DIAGNOSTIC)
_optax("MonitorState", measurements=DIAGNOSTIC, measure_states=DIAGNOSTIC)
_optax("AccumulateAvgUpdatesState", micro_step=PROGRESS, ready=PROGRESS, avg_grad=BUFFER)
_optax(
    "PerElementMeanAndSumSqDiffGradsState",
    **_all(PROGRESS, "micro_step ready"),
    **_all(BUFFER, "mean_grads sum_sq_diff_grads"),
)
_optax(
    "PerElementMeanAndVarianceEMAState",
    ema_decay=SETTING,
    **_all(DIAGNOSTIC, "count mean_grads_ema variance_grads_ema"),
)

# Moments. One that does not have its parameter's shape counts as a statistic.
_optax("ScaleByAdamState", "adam", count=STATISTIC, mu=MOMENT, nu=MOMENT)
_optax(
    "ScaleByAmsgradState",
    "adam",
    count=STATISTIC,
    mu=MOMENT,
    nu=MOMENT,
    nu_max=MOMENT.named("largest bias-corrected nu"),
)
_optax("TraceState", trace=MOMENT)
_optax("EmaState", count=STATISTIC, ema=MOMENT)
_optax("ScaleByBeliefState", count=STATISTIC, mu=MOMENT, nu=MOMENT)
_optax("ScaleByLionState", count=STATISTIC, mu=MOMENT)
_optax("ScaleByNovogradState", count=STATISTIC, mu=MOMENT, nu=STATISTIC)
_optax("ScaleByRssState", sum_of_squares=MOMENT)
_optax("ScaleByRmsState", nu=MOMENT)
_optax("ScaleByRmsWithCountState", count=STATISTIC, nu=MOMENT)
_optax("ScaleByRStdDevState", mu=MOMENT, nu=MOMENT)
_optax("ScaleByRStdDevWithCountState", count=STATISTIC, mu=MOMENT, nu=MOMENT)
_optax("ScaleByAdaDeltaState", e_g=MOMENT, e_x=MOMENT)
_optax("ScaleByAdanState", t=STATISTIC, **_all(MOMENT, "m v n g"))
_optax("ScaleByRpropState", step_sizes=MOMENT, prev_updates=MOMENT)
_optax("ScaleBySM3State", mu=STATISTIC, nu=MOMENT)
_optax("FactoredState", **_all(STATISTIC, "count v_row v_col v"))
_optax("ScaleByOptimisticGradientState", is_initial_step=STATISTIC, previous_gradient=MOMENT)
_optax("MuonState", count=STATISTIC, mu=MOMENT, ns_coeffs=SETTING)
_optax("SophiaState", count=STATISTIC, mu=MOMENT, nu=MOMENT, hessian_fn_state=INNER)
_optax(
    "ScaleByLBFGSState",
    **_all(MOMENT, "params updates"),
    **_all(STATISTIC, "count diff_params_memory diff_updates_memory weights_memory"),
)
for _name in ("ScaleByBacktrackingLinesearchState", "ScaleByZoomLinesearchState"):
    _optax(_name, info=DIAGNOSTIC, **_all(STATISTIC, "learning_rate value grad"))
_optax(
    "ScaleByDistanceOverGradientsState",
    init_params=ORIGIN,
    **_all(STATISTIC, "max_dist grad_sum_of_squares"),
)
_optax("DoGState", init_params=ORIGIN, **_all(STATISTIC, "is_init_step max_dist sum_sq_norm_grads"))
_optax("DoWGState", init_params=ORIGIN, **_all(STATISTIC, "weighted_sq_norm_grads estim_sq_dist"))
_optax(
    "COCOBState",
    init_particles=ORIGIN,
    **_all(MOMENT, "cumulative_gradients scale subgradients reward"),
)

# These give their count to a schedule, so a reset must not rewind it.
_optax("ScaleByAdemamixState", count=STATISTIC, count_m2=PROGRESS, **_all(MOMENT, "m1 m2 nu"))
_optax("ScaleBySimplifiedAdEMAMixState", t=PROGRESS, m=MOMENT, n=MOMENT)
_optax("MadgradState", count=PROGRESS, x0=ORIGIN, grad_sum_sq=MOMENT, s=MOMENT)
_optax("MomoState", count=PROGRESS, exp_avg=MOMENT, **_all(STATISTIC, "barf gamma lb"))
_optax(
    "MomoAdamState",
    count=PROGRESS,
    **_all(MOMENT, "exp_avg exp_avg_sq"),
    **_all(STATISTIC, "barf gamma lb"),
)
for _name, _more in (("DAdaptAdamWState", {}), ("ProdigyState", {"params0": ORIGIN})):
    _optax(
        _name,
        count=PROGRESS,
        **_all(MOMENT, "exp_avg exp_avg_sq grad_sum"),
        **_all(STATISTIC, "estim_lr numerator_weighted"),
        **_more,
    )
