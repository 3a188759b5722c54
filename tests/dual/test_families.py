import jax
import numpy as np
import pytest

import hmmfix as hf
from hmmfix.dual import shortcuts
from tests import reference
from tests.dual import families, paper

OTHERS = [
    name if name in ("gaussian", "conditional") else pytest.param(name, marks=pytest.mark.slow)
    for name in families.NAMES[1:]
]
F = np.array([1.0, -0.5, 0.25])


def assert_explains(found, case, tolerance, steps=None):
    expected = paper.explanation(case.mu, case.A, families.log_events(case)[:steps], F)
    for name, values in vars(expected).items():
        reference.assert_probabilities(getattr(found, name), values, tolerance)
    total = found.baseline + np.sum(np.asarray(found.contributions, np.float64))
    assert total == pytest.approx(expected.probability, abs=tolerance)


@pytest.mark.parametrize("name", OTHERS)
def test_the_map_the_backward_equation_and_the_layers_follow_the_definitions(name):
    guess = np.random.default_rng(0).dirichlet(np.ones(3), 12)
    with jax.enable_x64(True):
        case = families.example(name)
        mapped = hf.dual.apply_map(case.model, case.x, guess, **case.options)
        solved = hf.dual.solve_backward(case.model, case.x, guess, F, **case.options)
        layered = hf.dual.iterate(case.model, case.x, 12, start="token", **case.options)
    literal = (case.mu, case.A, *families.as_symbols(case))
    reference.assert_probabilities(mapped, paper.apply_map(*literal, guess), 1e-10)
    for found, expected in zip(solved, paper.backward(*literal, guess, F), strict=True):
        reference.assert_probabilities(found, expected, 1e-10)
    reference.assert_probabilities(
        layered.beliefs, np.exp(paper.log_beliefs(case.mu, case.A, case.logs))[1:], 1e-10
    )
    assert layered.converged and layered.error_by_layer[0] > 1e-4


@pytest.mark.parametrize(
    ("x64", "tolerance"), [(False, 5e-5), pytest.param(True, 1e-10, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "name", ["gaussian", *(pytest.param(name, marks=pytest.mark.slow) for name in families.NAMES[2:])]
)
def test_explanations_hold_on_outliers(name, x64, tolerance):
    for kind in reference.KINDS:
        for outlier in (None, 12, 40, 1000):
            with jax.enable_x64(x64):
                case = families.example(name, kind, 200, outlier)
                found = hf.explain(case.model, case.x, function=F, **case.options)
            assert_explains(found, case, tolerance)
            assert not found.contributions[~case.observed].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian", "poisson", "conditional"])
def test_long_rows_traces_and_maps_give_the_same_explanation(name):
    case = families.example(name, steps=4200, outlier=40)
    found = hf.explain(case.model, case.x, function=F, **case.options)
    assert_explains(found, case, 5e-5)
    assert not found.contributions[:-128].any()
    x, options = jax.tree.map(lambda array: array[:12], (case.x, case.options))
    assert_explains(jax.jit(hf.explain)(case.model, x, function=F, **options), case, 5e-5, 12)
    each = hf.explain_each(case.model, x, function=F, **options)
    assert_explains(
        each._make([each.probability[9], each.baseline[9], each.contributions[9, :9], 0]), case, 5e-5, 9
    )


@pytest.mark.slow
def test_shortcuts_take_densities_and_leave_a_bad_value_to_be_named(monkeypatch):
    case, verdicts, can_take = families.example("conditional", steps=9000), [], shortcuts.can_take
    log_pi = paper.log_beliefs(case.mu, case.A, case.logs)
    pi = np.exp(log_pi[1:])
    monkeypatch.setattr(
        shortcuts, "can_take", lambda *given: verdicts.append(can_take(*given)) or verdicts[-1]
    )
    reference.assert_probabilities(hf.dual.apply_map(case.model, case.x, pi, **case.options), pi)
    found = hf.dual.solve_backward(case.model, case.x, pi, F, **case.options)
    reference.assert_probabilities(found.u, paper.controls(case.A, families.log_events(case), log_pi, F))
    case.x[300] = np.inf
    with pytest.raises(ValueError, match="sequence 0, position 300"):
        hf.dual.solve_backward(case.model, case.x, pi, F, **case.options)
    assert verdicts == [True, True, False]


def test_what_needs_symbols_says_so():
    model, x = families.example("gaussian").model, np.zeros(3)
    for call, message in (
        (lambda: hf.explain(model, x, 0), "explaining a symbol"),
        (lambda: hf.explain_each(model, x), "without a state or a function"),
        (lambda: hf.dual.iterate(model, x, 1, kl=True), "kl=True"),
        (lambda: hf.dual.wiener(model, 1), "wiener"),
    ):
        with pytest.raises(ValueError, match=f"{message} needs probabilities of symbols"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["categorical", "conditional"])
@pytest.mark.parametrize("put", [np.asarray, jax.device_put])
def test_no_call_compiles_for_every_length(name, put, compilations):
    case = families.example(name, steps=64)
    for steps in range(64, 56, -1):
        x, guess, options = jax.tree.map(
            lambda a, n=steps: put(a[:n]), (case.x, np.ones((64, 3)), case.options)
        )
        hf.dual.apply_map(case.model, x, guess, **options)
        hf.dual.solve_backward(case.model, x, guess, F, **options)
        hf.dual.iterate(case.model, x, 2, **options)
        hf.explain(case.model, x, state=0, **options)
        hf.explain_each(case.model, x, state=0, **options)
        hf.layered_loss(case.model, x, 2, **options)
        if name == "categorical":
            hf.dual.predict_linear(case.model, x)
        if steps == 64:
            compilations.clear()
    assert not compilations
