"""The plots draw the numbers that they are given."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

import hmmfix as hf
from hmmfix import plots
from hmmfix.learn.checkpoint import Record
from hmmfix.plots.style import PALETTE


def test_states_are_shaded_where_the_path_has_them():
    (axis,) = plots.plot_states([1.5, np.nan, 3], [0, 0, 1]).axes
    np.testing.assert_allclose(axis.images[0].get_array()[0], [to_rgb(PALETTE[state]) for state in (0, 0, 1)])
    np.testing.assert_equal(axis.lines[0].get_ydata(), [1.5, np.nan, 3])
    assert (axis.get_xlabel(), axis.get_ylabel(), axis.get_xlim()) == ("position", "value", (0, 3))


def test_a_short_text_is_spelled_out():
    (axis,) = plots.plot_states("a b", [0, 1, 0]).axes
    assert [text.get_text() for text in axis.texts] == ["a", "␣", "b"]


def test_a_genome_is_drawn_as_its_share_of_g_and_c():
    (axis,) = plots.plot_states("ACGG" * 500 + "ATTC" * 500, np.arange(4000) // 2000).axes
    shares = axis.lines[0].get_ydata()
    np.testing.assert_allclose([shares[:40].mean(), shares[40:].mean()], [0.75, 0.25])


def test_a_million_steps_are_drawn_as_means_of_bins():
    ramp = np.linspace(0, 1, 10**6)
    posteriors = np.stack([ramp, 1 - ramp], 1)
    data, stacked = plots.plot_states(ramp, (ramp < 0.5).astype(int), posteriors=posteriors).axes
    x, y = stacked.collections[0].get_paths()[0].vertices.T
    assert len(x) < 10**4 and len(data.lines[0].get_xdata()) < 10**4
    np.testing.assert_allclose(y[y > 0], x[y > 0] / 10**6, atol=1e-3)


def test_many_states_are_drawn_as_a_map():
    posteriors = np.random.default_rng(0).dirichlet(np.ones(20), 50)
    np.testing.assert_allclose(plots.plot_posteriors(posteriors).axes[0].images[0].get_array(), posteriors.T)


def test_a_model_is_drawn_with_its_labels_as_text(tmp_path):
    labels = hf.Categorical([[0.25, 0.75], [1, 0]], [r"$\oops$", "\x1b[31m"])
    model = hf.HMM([1, 0], [[0.9, 0.1], [0.5, 0.5]], hf.Product({"$x^$": labels, "n": hf.Poisson([4, 9])}))
    figure = plots.plot_model(model)
    transitions, symbols, counts = figure.axes[:3]
    np.testing.assert_allclose(transitions.images[0].get_array(), model.transition)
    np.testing.assert_allclose(symbols.images[0].get_array(), labels.probs)
    np.testing.assert_allclose([bar[:, 0] for bar in counts.collections[0].get_segments()], [[2, 6], [6, 12]])
    plots.save_figure(figure, tmp_path / "model.png")  # Read as mathematics, the labels would raise here.
    assert all(axis.get_xlabel() and axis.get_ylabel() for axis in figure.axes[:3])


def test_a_history_has_a_line_for_each_phase():
    records = [("unrolled", 3.0), ("unrolled", 2.0), ("exact", 1.5)]
    (axis,) = plots.plot_history(
        [Record(phase, step, loss) for step, (phase, loss) in enumerate(records)]
    ).axes
    assert {line.get_label(): list(line.get_ydata()) for line in axis.lines} == {
        "unrolled": [3, 2],
        "exact": [2, 1.5],
    }


def test_a_batch_is_refused():
    with pytest.raises(ValueError, match="one sequence"):
        plots.plot_states(np.zeros((2, 5)), np.zeros((2, 5), int))


def test_a_tables_keys_label_the_steps(tmp_path):
    (tmp_path / "t.csv").write_text("day,x\n2025-03-02,2.5\n2025-03-01,1.5\n")
    data = hf.read_table(tmp_path / "t.csv", order_by="day")
    (axis,) = plots.plot_states(data.sequences[0], [0, 1], keys=data.keys(slice(None))).axes
    assert [label.get_text() for label in axis.get_xticklabels()] == ["2025-03-01", "2025-03-02"]


def test_results_of_frames_bring_their_dates_and_the_states_names():
    series = pd.Series([0.0, 0.1, 5.0, 5.1], pd.date_range("2025-01-01", periods=4))
    model = hf.HMM([0.5, 0.5], np.full((2, 2), 0.5), hf.Gaussian([0, 5], [1, 1])).named(["low", "high"])
    states = plots.plot_states(series, hf.frames.viterbi(model, series))
    for figure in (states, plots.plot_posteriors(hf.frames.smooth(model, series))):
        assert [text.get_text() for text in figure.legends[0].get_texts()] == ["low", "high"]
        assert figure.axes[-1].get_xticklabels()[0].get_text() == "2025-01-01"


def test_a_model_with_transition_covariates_is_drawn_by_its_emissions_and_names():
    moves = hf.LogisticTransition([[0, -2], [-1, 0]], [[0, 1], [1, 0]])
    (axis,) = plots.plot_model(hf.HMM([0.5, 0.5], moves, hf.Poisson([1, 9])).named(["camp", "travel"])).axes
    assert [label.get_text() for label in axis.get_yticklabels()] == ["camp", "travel"]
