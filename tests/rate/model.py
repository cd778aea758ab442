"""The rules of the learning rate in plain Python, written from their description."""

import math

import optax_ranger as orx


class Model:
    """It reads the settings' fields, and shares no code with the library."""

    def __init__(self, decay, warmup, schedule, unit):
        self.decay, self.warmup, self.schedule, self.unit = decay, warmup, schedule, unit
        self.done = {"updates": 0, "tokens": 0, "epochs": 0}
        self.warmup_from = dict(self.done)
        self.scale, self.decays, self.rate = 1.0, 0, None
        self.memory = 0  # updates since the optimizer was reset
        self.decayed_at_stall = False
        self.reset_stalls(best=True)

    def triggers(self, kind):
        return [trigger for trigger in self.decay.when if isinstance(trigger, kind)]

    @property
    def combined(self):
        counts = list(self.stalled.values())
        return {"first": counts[0], "any": max(counts), "all": min(counts)}[
            self.decay.monitor.combine
        ]

    def cut(self):
        if self.scale <= self.decay.min_scale:
            return False
        self.scale = max(self.scale * self.decay.factor, self.decay.min_scale)
        self.decays += 1
        if self.decay.reset_optimizer:
            self.memory = 0
        if self.decay.repeat_warmup:
            self.restart_warmup()
        return True

    def update(self):
        """Returns the step of a direction that counts the updates since its last reset."""
        self.rate = self.schedule(self.done[self.unit]) * self.scale
        if warmup := self.warmup:
            p = self.done[warmup.unit] - self.warmup_from[warmup.unit]
            p = p % warmup.length if warmup.cycle else p
            p += warmup.unit == "epochs"
            self.rate *= warmup.start + (1 - warmup.start) * min(1, p / warmup.length)
        self.memory += 1
        step = self.rate * self.memory
        self.done["updates"] += 1
        self.decayed_at_stall = False
        n = self.done["updates"]
        if any(n in range(t.start, n + 1, t.every) for t in self.triggers(orx.OnUpdate)):
            self.cut()
        return step

    def report_validation(self, values):
        before = self.combined
        monitor = self.decay.monitor
        for (name, mode), delta in zip(monitor.metrics, monitor.min_delta, strict=True):
            self.judge(name, values[name], 1 if mode == "max" else -1, delta)
        now = self.combined
        self.most_stalls = max(self.most_stalls, now)
        fired = False
        for i, trigger in enumerate(self.triggers(orx.OnStall)):
            if self.cooldown[i]:
                self.cooldown[i] -= 1
                self.forgiven[i] = now
                continue
            self.forgiven[i] = min(self.forgiven[i], now)
            if now > before and (now - self.forgiven[i]) % trigger.patience == 0:
                fired, self.cooldown[i] = True, trigger.cooldown
        if fired and self.cut():
            self.decayed_at_stall = True

    def judge(self, name, value, sign, delta):
        monitor, best = self.decay.monitor, self.best[name]
        if self.done["updates"] >= monitor.start_after:
            self.stalled[name] += 1
        if not math.isfinite(value):
            return
        if math.isinf(best):
            self.best[name], self.stalled[name] = value, 0
            return
        gain = sign * (value - best)
        needed = delta * abs(best) if monitor.relative else delta
        if gain > needed or (monitor.creep and 0 < gain == needed):
            self.best[name], self.stalled[name] = value, 0
        elif monitor.creep and gain > 0:
            self.best[name] = value

    def end_epoch(self):
        self.done["epochs"] += 1
        due = any(
            self.done["epochs"] >= (t.start or math.inf)
            or self.done["updates"] >= (t.or_after_updates or math.inf)
            or self.most_stalls >= (t.or_after_stalls or math.inf)
            for t in self.triggers(orx.OnEpochEnd)
        )
        if due and not self.decayed_at_stall:
            self.cut()
        self.decayed_at_stall = False

    def count_tokens(self, n):
        self.done["tokens"] += n

    def reset_stalls(self, best=False):
        metrics = self.decay.monitor.metrics
        self.stalled, self.most_stalls = {name: 0 for name, _ in metrics}, 0
        self.cooldown = [0] * len(self.decay.when)
        self.forgiven = [0] * len(self.decay.when)
        if best:
            self.best = {name: math.inf if mode == "min" else -math.inf for name, mode in metrics}

    def restart_warmup(self):
        self.warmup_from = dict(self.done)

    def status(self):
        return {
            "updates": self.done["updates"],
            "epoch": self.done["epochs"] + 1,
            "tokens": self.done["tokens"],
            "scale": self.scale,
            "decays": self.decays,
            "best": self.best,
            "stalled": self.stalled,
            "should_stop": self.combined >= (self.decay.monitor.stop_after or math.inf),
            "improved": self.combined == 0,
            "learning_rate": self.rate,
        }
