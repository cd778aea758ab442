"""Warnings that point at the user's line, and that can wait until a save is under way."""

import sys
import warnings
from types import FrameType


def warn(message: str) -> None:
    """Issues a `UserWarning` at the innermost line outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("optax_ranger."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class Notes:
    """Warnings that are held back, since a filter may turn one into an error that costs a save."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._topics: set[object] = set()

    def add(self, message: str, topic: object = None) -> None:
        """Queues a warning, unless one was given on this topic before."""
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            self._waiting.append(message)

    def tell(self) -> None:
        """Issues the warnings that are waiting."""
        while self._waiting:
            warn(self._waiting.pop(0))
