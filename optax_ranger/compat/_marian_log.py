"""Recovers the YAML that Marian prints at the start of its log, one line to an entry."""

import re
from collections.abc import Collection

_TAG = "[config]"
_HAS_OPTION = re.compile(r"^[^#\n]*?\[config\] +[\w-]+:", re.MULTILINE)
# An entry also begins at a timestamp, so a log can be read after its line breaks were lost.
_BOUNDARY = re.compile(
    r"\n|\[[^][\n]{0,20}\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d[^][\n]{0,40}\]|(?=\[config\])"
)
_OPTION = re.compile(r"([\w-]+):( |$)")


def is_log(text: str) -> bool:
    """Returns whether `text` has a line such as `[config] lr-decay: 0.5`."""
    return _HAS_OPTION.search(text) is not None


def yaml_in(log: str, options: Collection[str]) -> str:
    """Returns the `[config]` entries as YAML, with any of `options` that have lost their tag."""
    lines = []
    for entry in map(str.strip, _BOUNDARY.split(log)):
        line = entry.removeprefix(_TAG).removeprefix(" ")
        is_tagged = entry.startswith(_TAG)
        if option := _OPTION.match(line):
            if is_tagged or option[1] in options:
                lines.append(line)
            elif option[1].islower():  # It may be followed by a list, or be no YAML at all.
                lines.append(f"{option[1]}:")
        elif line.startswith(("- ", "[]")) and (is_tagged or lines):
            lines.append(f"  {line}")
        elif is_tagged and line.startswith(" "):  # The other entries are remarks.
            lines.append(line)
    return "\n".join(lines)
