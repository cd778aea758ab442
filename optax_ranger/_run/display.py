"""What a run shows: log lines, and a progress bar."""

import importlib.util
import logging
import sys
from typing import Any

import numpy as np

from optax_ranger._checkpoint import processes
from optax_ranger._run.history import Row
from optax_ranger._run.probe import Number, RateValues

logger = logging.getLogger("optax_ranger")

_MOST_SHOWN = 3


def _text(value: Number, digits: int) -> str:
    if np.ndim(value):
        return f"[{', '.join(_text(member, digits) for member in value)}]"
    return f"{value:.{digits}g}"


class Display:
    """The primary process's output. The others stay silent."""

    def __init__(self, progress: bool | None) -> None:
        self._speaks = processes.is_primary()
        self._in_notebook = "ipykernel" in sys.modules
        if progress is None:
            progress = self._in_notebook or bool(sys.stderr and sys.stderr.isatty())
        self._wants_bar = progress and self._speaks
        self._bar: Any = None
        self._shown: Row = {}

    def open(self, done: int, total: int | None) -> None:
        """Shows the bar, if one is wanted."""
        if self._wants_bar:
            # Without ipywidgets, tqdm.auto draws the same text bar, after a warning.
            widgets = self._in_notebook and importlib.util.find_spec("ipywidgets")
            module = importlib.import_module("tqdm.auto" if widgets else "tqdm")
            self._bar = module.tqdm(initial=done, total=total, unit="step", dynamic_ncols=True)

    def say(self, line: str, level: int = logging.INFO) -> None:
        """Logs a line. With a bar, it is shown even if logging is not set up."""
        if not self._speaks:
            return
        if self._bar is None:
            logger.log(level, "%s", line)
        elif logger.isEnabledFor(level):
            with self._bar.external_write_mode(file=sys.stderr):
                logger.log(level, "%s", line)
        else:
            self._bar.write(line, file=sys.stderr)

    def tell_decay(
        self, step: int, group: str, cause: str, rate: RateValues, old: Number, new: Number
    ) -> None:
        """Logs a decay of one group's learning rate, or of its scale where that is all we know."""
        what = f"{group} {'scale' if rate.last is None else 'rate'}".lstrip()
        stalls = "" if rate.stalls is None else f", stalls {_text(rate.stalls, 9)}"
        self.say(
            f"step {step}: decay on {cause}: {what} {_text(old, 4)} -> {_text(new, 4)}{stalls}"
        )

    def advance(self) -> None:
        """Counts a step."""
        if self._bar is not None:
            self._bar.update()

    def show(self, row: Row, stalls: Number | None) -> None:
        """Puts the newest loss, rate and stall count beside the bar."""
        if self._bar is None:
            return
        self._shown |= row
        own = ("step", "epoch", "decay", "learning_rate", "rollback")
        names = [name for name in self._shown if name.partition("/")[0] not in own]
        names.sort(key=lambda name: ("loss" not in name, name))
        values = {name: self._shown[name] for name in names[:_MOST_SHOWN]}
        values |= {"rate": self._shown.get("learning_rate"), "stalls": stalls}
        texts = {name: _text(value, 3) for name, value in values.items() if value is not None}
        self._bar.set_description(f"epoch {self._shown['epoch']}", refresh=False)
        self._bar.set_postfix(texts, refresh=False)

    def close(self) -> None:
        """Leaves the bar as it stands."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None
