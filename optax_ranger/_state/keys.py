"""A leaf's path as the text that names it in a checkpoint."""

import re
import urllib.parse

from optax_ranger._core import trees
from optax_ranger._core.trees import Path

_EMPTY_NAME = "%"


def key_of(path: Path) -> str:
    """A path as text. Orbax joins names by dots, so `a.b` would collide with `a/b` unescaped."""
    return "/".join(
        re.sub(r"[%./\\\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", name) or _EMPTY_NAME
        for name in path
    )


def path_of(key: str) -> Path:
    """The inverse of `key_of`."""
    names = key.split("/") if key else []
    return tuple("" if name == _EMPTY_NAME else urllib.parse.unquote(name) for name in names)


def show(key: str) -> str:
    """A key as it appears in messages."""
    return trees.show(path_of(key))
