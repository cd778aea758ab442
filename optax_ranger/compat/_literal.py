"""Reads a dict from JSON, from what Python prints, or from YAML. Nothing is evaluated."""

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping

from optax_ranger.compat import _files
from optax_ranger.compat._settings import brief

# A dict, JSON text, YAML text, a dict as Python prints it, or the path of a file with such text.
DictConfig = Mapping[str, object] | str | os.PathLike[str]

# A model card lists the dict after "- optimizer:". The line after it does not affect the update.
_CARD = re.compile(r"^[ \t]*+(?:[-*] +)?(?:optimizer:|training_precision: *\w+)", re.MULTILINE)
_CLASS_NAME = re.compile(r"(?:\w++[.>])*+(?!(?:ya?ml|json|txt)$)\w+")
_HYDRA_YAML = re.compile(r"^[ \t]*+_target_:", re.MULTILINE)
# Blank lines, comments and the marks that open a YAML document.
_PREAMBLE = r"(?:\s++|[#%].*+|---)*+"
# JSON and Python quote a dict's keys. YAML need not, and also has lines like "lr: 0.1".
_QUOTED_DICT = re.compile(_PREAMBLE + r"\{(?!\s*+[\w.-]++\s*+:)")
_YAML_MAPPING = re.compile(_PREAMBLE + r"(?:\{|[^\n:{\[]++:(?!\S))")
_MAX_PYTHON = 200_000  # characters: Python's parser is far slower than JSON's
_JSON_WORDS = {"true": True, "false": False, "null": None}


def is_class_name(config: object) -> bool:
    """Returns whether `config` is a name such as "torch.optim.RAdam", and not text or a path."""
    return isinstance(config, str) and bool(_CLASS_NAME.fullmatch(_files.pasted(config) or ""))


def read(config: DictConfig) -> dict[str, object]:
    """Returns the settings in `config`."""
    if isinstance(config, Mapping):
        return dict(config)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(
            f"config must be a dict, JSON or YAML text, or a path, got {brief(config)}."
        )
    source, text = "config", _files.pasted(config)
    if text is None or (_files.may_be_path(text) and "{" not in text and not _is_yaml(text)):
        source, text = os.fspath(config), _files.read(config)
    if _is_yaml(text):
        return {key: _with_nulls(x) for key, x in _files.from_yaml(source, text).items()}
    return _parse(source, _CARD.sub("", text))


def _is_yaml(text: str) -> bool:
    """Returns whether `text` begins as YAML does, and not as JSON, Python or a model card."""
    if _HYDRA_YAML.search(text):
        return True
    return bool(_YAML_MAPPING.match(text)) and not _QUOTED_DICT.match(_CARD.sub("", text))


def _with_nulls(value: object) -> object:
    """Returns a value from YAML, with None for each of its spellings at any depth."""
    if isinstance(value, dict):
        return {key: _with_nulls(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if _files.is_null(value) else value


def _parse(source: str, text: str) -> dict[str, object]:
    try:
        settings = _value(text)
    except (RecursionError, MemoryError):  # The parser raises the second when its stack is full.
        raise _files.too_deep(source) from None
    except (SyntaxError, TypeError, ValueError) as error:
        reason = re.sub(r"<unknown>, |: <ast\..*", "", str(error))
        raise ValueError(
            f"{source} must hold one dict of plain values and nothing else, in JSON or as Python "
            f"prints it: {reason}."
        ) from None
    if not isinstance(settings, dict):
        raise ValueError(f"{source} must hold one dict, got {brief(settings)}.")
    _check_depth(source, settings)
    return settings


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if len(text) > _MAX_PYTHON:
            raise ValueError(f"over {_MAX_PYTHON:,} characters, it must be JSON. {error}") from None
        # Python allows no indentation here. Blank lines stay, for the line numbers in its errors.
        indentation = text[: len(text) - len(text.lstrip())]
        tree = ast.parse("\n" * indentation.count("\n") + text.strip(), mode="eval")
        return ast.literal_eval(_PlainValues().visit(tree))


class _PlainValues(ast.NodeTransformer):
    """Makes constants of JSON's words, and of NumPy's numbers such as `np.float32(0.1)`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Attribute(ast.Name("np"), name), [number], []):
                return number if re.fullmatch(r"(float|int)\d\d", name) else node
        return node


def _check_depth(source: str, settings: dict[str, object]) -> None:
    level: list[Iterable[object]] = [settings]
    for _ in range(_files.MAX_DEPTH):
        contents = (node.values() if isinstance(node, dict) else node for node in level)
        level = [x for items in contents for x in items if isinstance(x, dict | list | tuple)]
    if level:
        raise _files.too_deep(source)
