"""The names of folders, metrics, leaves and settings are shown as text, whatever is in them."""

import contextlib
import importlib.metadata
import io
import json
import os

import matplotlib
import numpy as np
import pytest

import optax_ranger as orx

CONTROLS = "a\nb\r\x1b[2J\x9b\u202e\u2028"
ESCAPED = r"a\nb\r\x1b[2J\x9b\u202e\u2028"


def logged_run(directory, name):
    with orx.Run(directory, np.zeros(1), range(2), epochs=1) as run:
        for value in run:
            run.state = run.state + 1
            run.log(**{name: 100.0**value})
    return directory


def is_plain(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("folder", "name", "shown"),
    [
        ("run_$LR_$SEED", "$x^$", "$x^$"),
        ("50%_{a}#", r"\$a$b$", r"\$a$b$"),
        ("run", CONTROLS, ESCAPED),
    ],
)
def test_plot_finds_no_formula_in_a_name(call, tmp_path, folder, name, shown):
    directory = logged_run(tmp_path / folder, name)
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        assert call("plot", directory, "-o", tmp_path / "out.svg")[0] == 0
    picture = (tmp_path / "out.svg").read_text()
    assert f">{folder}</text>" in picture
    assert f">{shown}</text>" in picture


def test_inspect_and_diff_escape_control_characters(call, tmp_path):
    directory = tmp_path / CONTROLS
    for step in (1, 2):
        named = {CONTROLS: step}
        orx.save(directory, step, named, metrics={"loss": 1, **named}, config=named)
    out = call("inspect", directory)[1]
    assert (is_plain(out), out.count("\n"), out.count(ESCAPED)) == (True, 4, 3)
    out = call("inspect", directory, "--json")[1]
    assert is_plain(out)
    assert json.loads(out)["checkpoints"][0]["config"] == {CONTROLS: 1}
    out = call("diff", directory / "1", directory / "2")[1]
    assert (is_plain(out), out.count("\n"), out.count(ESCAPED)) == (True, 6, 5)


@pytest.mark.parametrize("command", ["inspect", "plot"])
@pytest.mark.parametrize(
    ("name", "shown"), [(CONTROLS, ESCAPED), (os.fsdecode(b"caf\xe9"), r"caf\udce9")]
)
def test_errors_escape_control_characters(call, tmp_path, command, name, shown):
    code, _, err = call(command, tmp_path / name)
    assert (code, err.count("\n")) == (2, 1)
    assert f"{tmp_path}/{shown} " in err


def test_a_name_that_the_output_cannot_encode_is_escaped(call, tmp_path):
    orx.save(tmp_path, 1, {"w": 1}, metrics={"loss": 1, "β": 2})
    assert "β=2" in call("inspect", tmp_path)[1]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        call("inspect", tmp_path)
    assert rb"\u03b2=2" in out.detach().getvalue()


@pytest.mark.parametrize(("flag", "shown"), [("--help", "inspect"), ("--version", orx.__version__)])
def test_help_and_version_need_no_installation(call, capsys, monkeypatch, flag, shown):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(SystemExit, match="0"):
        call(flag)
    assert shown in capsys.readouterr().out
