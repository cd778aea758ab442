"""What `plot` draws from the rows of a history."""

import io
import math

import pytest

from optax_ranger._cli import plot


def marks_in(figure):
    return {
        lines.get_label(): [segment[0, 0] for segment in lines.get_segments()]
        for lines in figure.axes[0].collections
    }


def curves_in(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.lines}


def drawn(rows, best=None, first_step=1):
    rows = [{"step": step, "epoch": 1, **row} for step, row in enumerate(rows, first_step)]
    figure = plot.draw(rows, [], best, "run")
    figure.savefig(io.BytesIO(), dpi=20)
    return figure


def test_rollbacks_and_skipped_steps_are_marked():
    rows = [{"loss": 1.0, "skipped": count} for count in (1, 1, 2, 0, 0, 1)]
    rows[3]["rollback"] = 0
    figure = drawn(rows)
    assert marks_in(figure) == {"rollback": [4], "skipped step": [1, 3, 6]}
    (discarded,) = figure.axes[0].patches
    assert (discarded.get_x(), discarded.get_width()) == (0, 4)
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "skipped"]


def test_the_learning_rates_of_all_groups_share_the_last_panel():
    rates = {"learning_rate": 3.0, "learning_rate/body": 2.0, "learning_rate/head": 1.0}
    figure = drawn([{"train/loss": 1.0, "train/accuracy": 0.5, **rates}] * 2)
    assert len(figure.axes) == 3
    assert curves_in(figure.axes[-1]) == {"learning_rate": [3, 3], "body": [2, 2], "head": [1, 1]}


def test_each_member_of_a_leading_axis_has_a_curve():
    rows = [
        {"loss": [1.0, 2.0], "skipped": [0, 0]},
        {"loss": [0.5, math.inf], "skipped": [0, 1], "val_loss": [3.0, 4.0], "decay": "stall"},
    ]
    figure = drawn(rows)
    assert curves_in(figure.axes[0]) == {
        "loss[0]": [1.0, 0.5],
        "loss[1]": [2.0, math.inf],
        "val_loss[0]": [3.0],
        "val_loss[1]": [4.0],
    }
    assert marks_in(figure) == {"decay": [2], "skipped step": [2]}


def test_a_validation_before_the_first_step_is_drawn_and_can_be_the_best():
    figure = drawn([{"val_loss": 1.0}, {"loss": 2.0}], best=0, first_step=0)
    assert marks_in(figure) == {"best": [0]}
    assert [list(line.get_xdata()) for line in figure.axes[0].lines] == [[1], [0]]


def test_hundreds_of_trust_ratios_share_a_panel():
    (axes,) = drawn([{f"trust_ratio/layer_{i}/kernel": 1.0 for i in range(200)}] * 2).axes
    assert len(axes.lines) == 200
    assert axes.get_legend().get_title().get_text() == "8 of 200 curves"


@pytest.mark.parametrize("row", [{}, {"loss": math.nan}, {"x" * 300: 1.0}, {"_private": 1.0}])
def test_every_logged_name_is_in_the_legend_whatever_its_values(row):
    (axes,) = drawn([row] * 2).axes
    assert [text.get_text()[:4] for text in axes.get_legend().get_texts()] == [n[:4] for n in row]
