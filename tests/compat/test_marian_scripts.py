"""Scripts, against the arguments that Bash passes to a stand-in for Marian."""

import os
import re
import shutil
import subprocess

import pytest

from tests.compat.test_marian_input import program

# Each script, with the arguments that reach Marian and the words that a warning must name.
SCRIPTS = {
    "a commented-out line": (
        "marian -l 2 \\\n#  --lr-decay 0.5 \\\n  --clip-norm 3 \\\n  --lr-warmup 4\n",
        "-l 2",
        "--clip-norm 3 --lr-warmup 4",
    ),
    "two commented-out lines": (
        "marian -l 2 \\\n  # --seed 1 \\\n  # --lr-decay 0.5\n  -o sgd\n",
        "-l 2",
        "-o sgd",
    ),
    "a comment after a flag": ("marian -l 2 # why \\\n --clip-norm 3", "-l 2", "--clip-norm 3"),
    "a variable after a comment": ("marian -l 2 \\\n# -o sgd \\\n $MORE", "-l 2", "$MORE"),
    "a comment at the end": ("marian -l 2 \\\n# -o sgd \\\n\nother-tool -x", "-l 2", None),
    "a comment above": ("# marian -l 1 \\\nmarian -l 2 \\\n -o sgd", "-l 2 -o sgd", None),
    "a comment in backticks": ("marian -l 2 \\\n `# -l 1` \\\n -o sgd", "-l 2 -o sgd", None),
    "a quoted hash": ("marian -m 'a #b' \\\n -l 2", "-m a #b -l 2", None),
    "a later command": ("marian -l 2\nother-tool -l 5", "-l 2", "other-tool -l 5"),
    "a later long flag": ("marian -l 2\nother-tool --clip-norm 5", "-l 2", "--clip-norm 5"),
    "a command after a switch": ("marian -l 2 --sqlite\nother-tool -l 5", "-l 2 --sqlite", "-l 5"),
    "a command after a bare option": (
        "marian --exponential-smoothing\n./other-tool \\\n -c a.yml",
        "--exponential-smoothing",
        "./other-tool -c a.yml",
    ),
    "a command after a list": (
        "marian --valid-metrics bleu\nother-tool\nother-tool --lr 5",
        "--valid-metrics bleu",
        None,
    ),
    "a command in a variable": ("marian -l 2\n$TOOL -l 5", "-l 2", "$TOOL -l 5"),
    "a shell": ('srun bash -c "marian -l 2 \\\n --clip-norm 3"', "-l 2 --clip-norm 3", None),
    "a shell with a script": ("bash -e -c 'cd .; marian -l 2 | wc -l' > log", "-l 2", None),
    "a shell in a shell": ("""other-tool\nsrun sh -c "bash -ec 'marian -l 2'" """, "-l 2", None),
    "a comment in a shell": ("bash -c 'marian -l 2 \\\n# -l 1 \\\n -o sgd'", "-l 2", "-o sgd"),
}


@pytest.mark.parametrize("form", SCRIPTS)
def test_bash_passes_the_listed_arguments(form, tmp_path):
    script, arguments, _ = SCRIPTS[form]
    for name, body in {"marian": 'echo "$@" >> passed', "srun": '"$@"', "other-tool": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "TOOL": "other-tool"}
    subprocess.run([shutil.which("bash"), "-c", script], cwd=tmp_path, env=env, check=False)
    assert (tmp_path / "passed").read_text() == arguments + "\n"


@pytest.mark.parametrize("form", SCRIPTS)
def test_a_script_gives_the_optimizer_of_those_arguments(form):
    script, arguments, named = SCRIPTS[form]
    expected = program(arguments.split())
    if named is None:
        assert program(script) == expected
        return
    with pytest.warns(UserWarning, match=f"{re.escape(named)}' is .*ignored") as caught:
        assert program(script) == expected
    assert len(caught) == 1


@pytest.mark.parametrize("start", ["", "./train "])
@pytest.mark.parametrize("rest", ["\\\n# --seed 1 \\\n", "\nother-tool "])
def test_a_command_that_does_not_name_marian_ends_at_the_same_place(start, rest):
    with pytest.warns(UserWarning, match="--clip-norm 3' is .*ignored"):
        assert program(f"{start}--learn-rate 2 {rest}--clip-norm 3") == program("-l 2")


@pytest.mark.parametrize("between", ["\\\n  # Clipping\n", "--transformer-ffn-activation\nswish "])
def test_flags_that_are_read_although_a_shell_would_not_pass_them_are_named(between):
    with pytest.warns(UserWarning, match="--clip-norm 3' is read as part of Marian's command"):
        assert program(f"marian -l 2 {between}--clip-norm 3") == program("-l 2 --clip-norm 3")
