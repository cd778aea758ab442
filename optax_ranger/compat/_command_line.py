"""Finds the flags in a Marian command line, as it is pasted from a shell or a script."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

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
_SHORT_SETTING = re.compile(r"-[clo](=.*)?|-l[\d.].*")
_SHELL = re.compile(r"(.*/)?(ba|da|k|z)?sh|\$\{?SHELL\}?")
_SCRIPT_RUNNER = re.compile(rf"{_SHELL.pattern}|ssh|su|eval|sbatch")
# A number, a data file or a validation metric, none of which is the name of a program.
_VALUE = re.compile(
    r"""-?\.?\d[\d.,]*(e[-+]?\d+)?[a-zA-Z]{0,2} | .*\.(ya?ml|npz|spm|gz|txt|tsv|log)
      | cross-entropy|ce-[a-z-]+|perplexity|valid-script|translation|bleu(-detok|-segmented)?|chrf
    """,
    re.VERBOSE,
)
# Each is replaced by a vertical tab: a space between words, but still the end of a comment.
_CONTINUATION = re.compile(r"(\\|(?<=\s)[`^])[ \t]*(\n|\Z)")
_SUBSTITUTION = r"\$\([^()]*+\)|\$\{[^{}]*+\}|`[^`\n]*+`"
_VARIABLE = re.compile(rf"-{{0,2}}({_SUBSTITUTION}|\$[\w@*:]+|%\w+%|%[\d*]|\{{\{{?[\w.]+\}}+)++")
_LEXEME = re.compile(
    rf"""(?P<comment>(\v[ \t]*+)?\#[^\n\v]*+[\n\v]?)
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
    **dict.fromkeys(("config", *_SHORT), 1),
    **dict.fromkeys(("sync-sgd", "overwrite", "keep-best", "quiet", "quiet-translation"), 0),
    **dict.fromkeys(("mini-batch-fit", "lr-report", "tied-embeddings", "tied-embeddings-all"), 0),
}
# What precedes a line: a comment that ends in a backslash, or one that only follows a backslash.
_CUT, _REMARK = "#\\", "#"

_Line = tuple[str, list[str]]


def is_command(text: str) -> bool:
    """Returns whether `text` looks like a command line."""
    words = text.split()
    start = _program_end(words)
    return any(map(_FLAG.match, words)) or bool(start and _VARIABLE.search(" ".join(words[start:])))


def _segments(text: str) -> Iterator[_Line]:
    """Yields each separator, line break or comment with the words after it."""
    separator, is_target = ";", False
    words: list[str] = []
    for lexeme in _LEXEME.finditer(_CONTINUATION.sub("\v", text)):
        found = lexeme[0]
        if lexeme.lastgroup == "unclosed":
            raise ValueError(f"The command line has a {found} that is never closed.")
        if lexeme.lastgroup == "comment":
            found = _CUT if found[-1] == "\v" else _REMARK if found[0] == "\v" else "\n"
        if lexeme.lastgroup in ("separator", "comment"):
            yield separator, words
            separator, words = found, []
        # A ">" before a flag is the shell's continuation prompt.
        elif lexeme.lastgroup == "word" and (not is_target or _FLAG.match(found)):
            words += [] if re.fullmatch("`#[^`]*`", found) else [_unquoted(found)]
        is_target = lexeme.lastgroup == "redirect"
    yield separator, words


def _names_program(line: list[str], previous: list[str]) -> bool:
    if not line or _FLAG.match(line[0]):
        return False
    is_known = _program_end(line) or _OTHER_PROGRAM.fullmatch(line[0]) or _wraps_marian(line)
    return bool(is_known or line[:1] == previous[:1])


def _uses(words: Sequence[str], options: Collection[str]) -> bool:
    return any(word[:2] == "--" and word[2:].partition("=")[0] in options for word in words)


def _has_flags(words: Sequence[str]) -> bool:
    return any(map(_FLAG.match, words))


def words_of(text: str, options: Mapping[str, object]) -> list[str]:
    """Returns the words of Marian's command: the one that names it, or that uses its `options`."""
    blocks: list[tuple[list[str], list[_Line]]] = []
    for separator, words in _segments(text):
        if separator not in ("\n", _CUT, _REMARK) or _names_program(words, blocks[-1][0]):
            blocks.append(([], []))
            separator = ";"
        blocks[-1][0].extend(words)
        blocks[-1][1].append((separator, words))
    candidates = (
        [block for block in blocks if _program_end(block[0])]
        or [block for block in blocks if _wraps_marian(block[0])]
        or [block for block in blocks if _uses(block[0], options)]
        or [block for block in blocks if _has_flags(block[0])][:1]
    )
    if len(candidates) != 1:
        raise ValueError(f"config must be one Marian command, but holds {len(candidates)}.")
    for words, lines in blocks:
        is_stray = words and _FLAG.match(words[0])
        if lines is not candidates[0][1] and (
            is_stray or _uses(words, options) or _wraps_marian(words)
        ):
            warn(f"{brief(' '.join(words))} is taken as another command, and is ignored.")
    return _command_among(candidates[0][1], options)


def _command_among(lines: list[_Line], options: Mapping[str, object]) -> list[str]:
    """Returns Marian's command among lines that may continue it or start unknown programs."""
    commands: list[_Line] = []
    # For each command, the words that are read although a shell would not have passed them.
    doubtful: list[list[str]] = []
    last_use = max((i for i, (_, words) in enumerate(lines) if _uses(words, options)), default=-1)
    is_doubtful = False
    for i, (separator, words) in enumerate(lines):
        may_continue = bool(commands) and separator != _CUT
        continues = may_continue and _continues(commands[-1][1], words, options)
        if continues is False or (continues is None and i > last_use):
            commands.append((separator, []))
            doubtful.append([])
            is_doubtful = False
        elif separator == _REMARK or (continues is None and len(words) > 1):
            is_doubtful = True
        commands[-1][1].extend(words)
        doubtful[-1] += words if is_doubtful else []

    def likeness(i: int) -> tuple[bool, bool, bool]:
        separator, words = commands[i]
        is_marian = _uses(words, options) or _has_flags(words[:1])
        is_named = bool(_program_end(words)) or _wraps_marian(words)
        return is_named, is_marian and separator != _CUT, _has_flags(words)

    chosen = max(range(len(commands)), key=likeness)
    for i, (separator, words) in enumerate(commands):
        if i == chosen:
            continue
        if separator == _CUT and (_has_flags(words) or any(map(_VARIABLE.fullmatch, words))):
            warn(
                f"{' '.join(words)!r} is ignored. It follows a comment, where a shell ends the "
                "command, so it never reached Marian. Delete the comment to have it read."
            )
        elif _uses(words, options) or any(map(_SHORT_SETTING.fullmatch, words)):
            warn(
                f"{' '.join(words)!r} is taken as another command, and is ignored. If it is part "
                "of Marian's, join their lines with a backslash."
            )
    if _has_flags(doubtful[chosen]):
        warn(
            f"{' '.join(doubtful[chosen])!r} is read as part of Marian's command, although a "
            "shell ends the command at the comment or line break before it. Delete it if it never "
            "reached Marian, or else join the lines with a backslash and no comment between them."
        )
    return commands[chosen][1]


def _continues(command: list[str], line: list[str], options: Mapping[str, object]) -> bool | None:
    """Returns whether `line` continues `command`, whose backslashes may have been lost in pasting.

    None means that it may be the value of a flag about which nothing is known.
    """
    if not line or _FLAG.match(line[0]) or _VALUE.fullmatch(line[0]):
        return True
    if _VARIABLE.fullmatch(line[0]) and all(word[:2] == "--" for word in line[1:2]):
        return True
    for given, word in enumerate(reversed(command[-2:])):
        if _FLAG.match(word):
            name = word.lstrip("-")
            if name in options:
                # Unlike a number, text in place of a value can be told from a program only here.
                is_text = isinstance(options[name], str) or name in ("task", "valid-metrics")
                return is_text and not given
            if name in _VALUE_COUNTS:
                return given < _VALUE_COUNTS[name]
            return False if given or "=" in name else None
    return False


def _script(words: Sequence[str]) -> str | None:
    """Returns the text that a command such as `bash -c "..."` or `ssh host "..."` runs."""
    is_run = is_shell = False
    for previous, word in zip(["", *words], words, strict=False):
        word = word.removeprefix("--wrap=")
        if is_shell and re.fullmatch("-[a-z]*c", previous):
            return word
        if is_run and _names_marian(word) and is_command(word):
            return word
        if _PROGRAM.fullmatch(previous) and _FLAG.match(word):
            break  # The rest are Marian's own arguments.
        is_run = is_run or bool(_SCRIPT_RUNNER.fullmatch(word))
        is_shell = bool(_SHELL.fullmatch(word) or (is_shell and _FLAG.match(word)))
    return None


def _names_marian(script: str) -> bool:
    return any(map(_PROGRAM.fullmatch, re.split(r"""[\s;&|"']+""", script)))


def _wraps_marian(words: Sequence[str]) -> bool:
    return _names_marian(_script(words) or "")


def unwrapped(words: Sequence[str], options: Mapping[str, object]) -> Sequence[str]:
    """Returns Marian's command, also if `words` pass it to a shell as one quoted word."""
    while not _uses(words, options) and (script := _script(words)) is not None:
        if not is_command(script):
            raise ValueError(
                f"The shell is given {brief(script)} to run, which holds none of Marian's flags. "
                "Pass Marian's own command, with its variables written out."
            )
        words = words_of(script.replace("\\$", "$"), options)
    return words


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
