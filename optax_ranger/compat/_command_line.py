"""Finds the flags in a Marian command line, as it is pasted from a shell or a script."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence

from optax_ranger.compat._settings import brief, warn

_SHORT = {"c": "config", "l": "learn-rate", "o": "optimizer"}
# Web pages turn "--" into a dash. Such a word is still a flag, so that it can be refused by name.
_FLAG = re.compile(r"[-–—]{1,3}[A-Za-z]")
_PROGRAM = re.compile(r"(.*[/\\])?(py)?marian([-_]train)?(\.exe)?|\$\{?marian\w*\}?", re.I)
_OTHER_PROGRAM = re.compile(
    r"""(.*[/\\])?(marian-(decoder|scorer|server|vocab|conv)|python[\d.]*|(ba|z)?sh|perl|sacrebleu)
      | echo|printf|cd|ls|z?cat|cp|mv|rm|ln|mkdir|touch|gzip|tar|wc|sed|grep|export|exit|fi|done
      | \w+=.*""",
    re.VERBOSE,
)
_CONTINUATION = re.compile(r"(\\|(?<=\s)[`^])[ \t]*(\n|\Z)")
_SUBSTITUTION = r"\$\([^()]*+\)|\$\{[^{}]*+\}|`[^`\n]*+`"
_VARIABLE = re.compile(rf"-{{0,2}}({_SUBSTITUTION}|\$[\w@*:]+|%\w+%|%[\d*]|\{{\{{?[\w.]+\}}+)++")
_LEXEME = re.compile(
    rf"""(?P<comment>\#[^\n]*)
      | (?P<redirect>[\d&]?[<>]+&?)
      | (?P<separator>[|;&]+|\n)
      | (?P<word>(?:{_SUBSTITUTION}|[^\s'"\\|;&<>]|\\.|'[^']*+'|"(?:[^"\\]|\\.)*+")++)
      | (?P<unclosed>\S)""",
    re.VERBOSE | re.DOTALL,
)
# A backslash before anything but a space or a quote is taken as part of a Windows path.
_PATH_BACKSLASH = re.compile(r"""('[^']*'|\\[ '"\\])|\\""")
# How many values these common options take. A variable in their place cannot hide more flags.
_VALUE_COUNTS = {
    **dict.fromkeys(("train-sets", "t", "vocabs", "v", "valid-sets", "dim-vocabs"), 2),
    **dict.fromkeys(("model", "m", "pretrained-model", "type", "devices", "d", "seed"), 1),
    **dict.fromkeys(("workspace", "w", "tempdir", "T", "log", "valid-log", "cpu-threads"), 1),
    **dict.fromkeys(("valid-freq", "save-freq", "disp-freq", "after", "after-epochs"), 1),
    **dict.fromkeys(("mini-batch", "maxi-batch", "max-length", "valid-script-path"), 1),
}


def is_command(text: str) -> bool:
    """Returns whether `text` looks like a command line."""
    words = text.split()
    start = _program_end(words)
    return any(map(_FLAG.match, words)) or bool(start and _VARIABLE.search(" ".join(words[start:])))


def _segments(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each separator or line break with the words after it."""
    separator, is_target = ";", False
    words: list[str] = []
    for lexeme in _LEXEME.finditer(_CONTINUATION.sub(" ", text)):
        if lexeme.lastgroup == "unclosed":
            raise ValueError(f"The command line has a {lexeme[0]} that is never closed.")
        if lexeme.lastgroup == "separator":
            yield separator, words
            separator, words = lexeme[0], []
        # A ">" before a flag is the shell's continuation prompt.
        elif lexeme.lastgroup == "word" and (not is_target or _FLAG.match(lexeme[0])):
            words.append(_unquoted(lexeme[0]))
        is_target = lexeme.lastgroup == "redirect"
    yield separator, words


def _names_program(line: list[str], previous: list[str]) -> bool:
    if not line or _FLAG.match(line[0]):
        return False
    return bool(_program_end(line) or _OTHER_PROGRAM.fullmatch(line[0]) or line[:1] == previous[:1])


def words_of(text: str, options: Collection[str]) -> list[str]:
    """Returns the words of Marian's command: the one that names it, or that uses its `options`."""
    commands: list[list[str]] = []
    for separator, words in _segments(text):
        # Backslashes get lost in pasting, so a line continues the last unless it names a program.
        if separator != "\n" or _names_program(words, commands[-1]):
            commands.append([])
        commands[-1] += words

    def uses_options(words: list[str]) -> bool:
        return any(word[:2] == "--" and word[2:].partition("=")[0] in options for word in words)

    candidates = (
        [words for words in commands if _program_end(words)]
        or list(filter(uses_options, commands))
        or [words for words in commands if any(map(_FLAG.match, words))][:1]
    )
    if len(candidates) != 1:
        raise ValueError(f"config must be one Marian command, but holds {len(candidates)}.")
    for words in filter(uses_options, commands):
        if words is not candidates[0]:
            warn(f"{brief(' '.join(words))} is taken as another command, and is ignored.")
    return candidates[0]


def _unquoted(word: str) -> str:
    if not re.search(r"""['"\\]""", word):
        return word
    return "".join(shlex.split(_PATH_BACKSLASH.sub(lambda found: found[1] or r"\\", word)))


def _program_end(words: Sequence[str]) -> int:
    """Returns where Marian's arguments begin, after a launcher's, or 0 if it is not named."""
    if words and _FLAG.match(words[0]):
        return 0
    for i, word in enumerate(words):
        is_value = i > 0 and words[i - 1].startswith("--") and "=" not in words[i - 1]
        if _PROGRAM.fullmatch(word) and not is_value:
            return i + 1
    return 0


def flags_of(words: Sequence[str], options: Collection[str]) -> dict[str, list[str]]:
    """Maps each flag's long name to its values. The last use counts, except that files add up.

    It warns about words that may stand for settings, unless they are values of `options`, which
    the caller checks.
    """
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    name, start = "", _program_end(words)
    for word in words[start:]:
        if not _FLAG.match(word):
            is_value = name in options or len(values) < _VALUE_COUNTS.get(name.lstrip("-"), 0)
            if _VARIABLE.fullmatch(word) and not is_value:
                warn(
                    f"{brief(word)} is not expanded, so any optimizer settings in it are missing. "
                    "Write out its value in the command line."
                )
            elif start and not name and word != "train":
                warn(f"{brief(word)} follows no flag, and is ignored.")
            values.append(word)
            continue
        name, _, attached = word.partition("=")
        if short := re.fullmatch(r"-([clo])|-(l)([\d.].*)", name):
            name, attached = _SHORT[short[1] or short[2]], short[3] or attached
        name = name.removeprefix("--")
        values = flags[name] = flags.get(name, []) if name == "config" else []
        if attached:
            values.append(attached)
    return flags
