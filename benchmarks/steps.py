"""One jitted `update` and `apply_updates`, with donation, beside Optax's."""

import jax
import jax.numpy as jnp
import optax

import optax_ranger as orx
from benchmarks import timing, transformer

RATE, DECAY, SYNC_PERIOD = 1e-3, 0.01, 6
# The least that a step can move, in arrays of the parameters' size.
TRAFFIC = {"radam": 7, "ranger": 9 + 1 / SYNC_PERIOD, "lamb": 10}


def ours(name, compact=False):
    decay = orx.LRDecay(0.5, when=[orx.OnStall(3), orx.OnEpochEnd(25)])
    options = {"weight_decay": DECAY} if name == "lamb" else {}
    options |= {"compact": True} if compact else {}
    return getattr(orx, name)(RATE, lr_decay=decay, **options)


def theirs(name):
    if name == "lamb":
        return optax.lamb(RATE, weight_decay=DECAY)
    return (
        optax.lookahead(optax.radam(RATE), SYNC_PERIOD, 0.5)
        if name == "ranger"
        else optax.radam(RATE)
    )


def optimizer(who, name):
    """That of "optax", or "ours": also "compact", or inside "master" weights."""
    if who == "master":
        return orx.with_master_weights(ours(name))
    return theirs(name) if who == "optax" else ours(name, compact=who == "compact")


def held(who, name, params):
    """The parameters as that optimizer takes them."""
    return optax.LookaheadParams(params, params) if (who, name) == ("optax", "ranger") else params


def step_of(tx, gradient=lambda params, inputs: inputs):
    """`step((params, opt_state), inputs)`. `gradient` makes the gradients of `inputs`."""

    def step(state, inputs):
        params, opt_state = state
        fast = params.fast if isinstance(params, optax.LookaheadParams) else params
        updates, opt_state = tx.update(gradient(fast, inputs), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step


def compiled(tx, params, inputs, *gradient):
    """The `step_of` `tx`, on a copy of `params`."""
    params = jax.tree.map(jnp.copy, params)
    return timing.Compiled(step_of(tx, *gradient), (params, tx.init(params)), inputs)


def contender(who, name, params, *inputs):
    """The `compiled` step of an `optimizer`."""
    return compiled(optimizer(who, name), held(who, name, params), *inputs)


def _compare(ready, name, weights, rounds):
    """A row of figures for one optimizer, from its `ready` contenders."""
    seconds = timing.interleaved(ready, SYNC_PERIOD, rounds)
    row = {"optimizer": name, "speedup": timing.ratio(seconds["optax"], seconds["ours"])}
    if "compact" in seconds:
        row["compact_over_plain"] = timing.ratio(seconds["compact"], seconds["ours"])
    for who, step in ready.items():
        row[f"{who}_ms"] = timing.milliseconds(seconds[who])
        row[f"{who}_temporary"] = round(step.scratch_bytes / weights, 3)
        row[f"{who}_compile_s"] = round(step.compile_seconds, 2)
    return row


def _bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def optimizer_steps(size, contenders=("ours", "optax", "compact")):
    """Yields a row of figures for each optimizer."""
    params, grads = transformer.parameters(size), transformer.parameters(size, seed=1)
    for name in TRAFFIC:
        ready = {who: contender(who, name, params, grads) for who in contenders}
        if (size, name) == ("small leaves", "radam"):
            state = jax.tree.map(jnp.copy, params), ours(name).init(params)
            ready["idle"] = timing.Compiled(lambda state, grads: state, state, grads)
        yield {"tree": size} | _compare(ready, name, _bytes(params), 3 if size == "300M" else 7)


def training_steps():
    """The same within a whole training step, on 256 tokens."""
    params = transformer.parameters("3M")
    tokens = jax.random.randint(jax.random.key(0), (4, 65), 0, len(params["embedding"]))
    for name in TRAFFIC:
        ready = {
            who: contender(who, name, params, tokens, jax.grad(transformer.loss))
            for who in ("ours", "optax")
        }
        yield {"tree": "3M, in training"} | _compare(ready, name, _bytes(params), 7)
