"""Reads JSON and YAML as people save and paste them, within limits on size and depth."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from optax_ranger.compat._settings import brief

if TYPE_CHECKING:
    import yaml

MAX_BYTES = 1_000_000
_MAX_DEPTH = 32
_MAX_NODES = 100_000
_YAML_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_YAML_TAG + tag for tag in ("bool", "float", "int", "map", "null", "seq", "str")}
_FENCE = re.compile(r"^[ \t]*(```|~~~)[`~]*[ \t]*[\w+-]*[ \t]*$", re.MULTILINE)
_INLINE_CODE = re.compile(r"\s*+`++([^`]++)`++\s*+")
# A model card lists the dict after "- optimizer:".
_DICT_START = re.compile(r"\s*+(?:(?:[-*] +)?optimizer: *)?(?=[{\[])")
_CARD_OPTIMIZER = re.compile(r"^[ \t]*+(?:[-*] +)?optimizer:", re.MULTILINE)
# The line that follows it, which does not affect the update.
_CARD_PRECISION = re.compile(r"^[ \t]*+(?:[-*] +)?training_precision: *\w+[ \t]*$", re.MULTILINE)
_PYTHON_SPELLING = re.compile(
    r"""(?P<unchanged>"(?:[^"\\]|\\.)*+"?)
      | '(?P<text>(?:[^'\\]|\\.)*+)'
      | np\.(?:float|int)\d\d\((?P<number>[-+.\de]+)\)
      | ,(?=\s*+[])}]) | [()] | True | False | None""",
    re.VERBOSE,
)
_JSON_SPELLING = {",": "", "(": "[", ")": "]", "True": "true", "False": "false", "None": "null"}

# A dict, JSON text, a dict as Python prints it, or the path of a file that holds either text.
JsonConfig = Mapping[str, object] | str | os.PathLike[str]


def check_size(where: str, content: str | bytes) -> None:
    """Raises if `content` is too large to be a configuration."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"{where} is over 1 MB, which is too large for a configuration.")


def tidy(text: str) -> str:
    """Removes byte-order marks, no-break spaces, carriage returns and Markdown's code marks."""
    text = text.replace("\ufeff", "").replace("\u00a0", " ")
    text = _FENCE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    return inline[1] if (inline := _INLINE_CODE.fullmatch(text)) else text


def is_file(text: str) -> bool:
    """Returns whether `text` is the path of an existing file."""
    return "\0" not in text and os.path.isfile(os.path.expanduser(text))


def read(path: str) -> str:
    """Returns the text in a file."""
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(MAX_BYTES + 1)
    check_size(path, data)
    # Settings are ASCII, so a comment or a path in a legacy code page may be misread harmlessly.
    return tidy(data.decode(json.detect_encoding(data), errors="replace"))


def _as_json(token: re.Match[str]) -> str:
    if token["text"] is None:
        return token["unchanged"] or token["number"] or _JSON_SPELLING[token[0]]
    return '"' + token["text"].replace("\\'", "'").replace('"', '\\"') + '"'


def from_json(config: JsonConfig) -> dict[str, object]:
    """Returns the settings in `config`. Python's spelling is rewritten as JSON, never evaluated."""
    if isinstance(config, Mapping):
        return dict(config)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a dict, JSON text or a path, got {brief(config)}.")
    where = os.fspath(config)
    check_size("config", where)
    text = tidy(where)
    is_text = _DICT_START.match(text) or "\n" in text or not text.strip()
    if isinstance(config, str) and is_text and not is_file(config):
        where = "config"
    else:
        text = read(where)
    if (count := len(_CARD_OPTIMIZER.findall(text))) > 1:
        raise ValueError(f"{where} has {count} 'optimizer:' lines. Pass only the one to translate.")
    text = _CARD_PRECISION.sub("", text)
    if start := _DICT_START.match(text):
        text = re.sub(r"\S", " ", start[0]) + text[start.end() :]
    try:
        settings = json.loads(_PYTHON_SPELLING.sub(_as_json, text))
    except RecursionError:
        raise ValueError(f"{where} nests too deeply for a configuration.") from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            raise ValueError(
                f"{where} is not valid JSON: it must hold one dict and nothing else, but goes on "
                f"with {brief(error.doc[error.pos :])} at line {error.lineno}."
            ) from None
        raise ValueError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{where} must hold one JSON object, got {brief(settings)}.")
    return settings


def from_yaml(source: str, text: str) -> dict[str, object]:
    """Returns the mapping in `text`. Values stay strings, since Marian's types are not YAML's."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    text = text.replace("\t", "  ")
    try:
        _check_bounds(source, yaml.parse(text, loader))
        documents = [document for document in yaml.load_all(text, loader) if document]
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ValueError(f"{source} is not valid YAML: {reason}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        found = brief(documents[0]) if len(documents) == 1 else f"{len(documents)} documents"
        raise ValueError(
            f"{source} must hold one set of lines like 'learn-rate: 0.1', got {found}."
        )
    return documents[0]


def _check_bounds(source: str, events: Iterable["yaml.Event"]) -> None:
    """Counts the nodes as if aliases were written out, before anything is built."""
    import yaml

    total = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in events:
        where = f"{source}, line {event.start_mark and event.start_mark.line + 1},"
        if (tag := getattr(event, "tag", None)) not in {None, "!", *_PLAIN_TAGS}:
            raise ValueError(f"{where} has the tag {brief(tag)}; write a plain value.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise ValueError(f"{where} has an alias to itself or to no anchor.")
            total += sizes[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        if len(unclosed) > _MAX_DEPTH:
            raise ValueError(f"{where} nests too deeply for a configuration.")
        if total > _MAX_NODES:
            raise ValueError(f"{where} expands to over {_MAX_NODES:,} values.")
