from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from hmmfix import gpt
from hmmfix.gpt.step import optimiser, train_step
from hmmfix.gpt.transformer import forward

RECIPE = gpt.Recipe(gpt.Architecture(layers=1, heads=2, width=16, context=8), 16, 1e-2, dropout=0.1)
TEXT = "abacad" * 100


@pytest.mark.slow
def test_learns_what_needs_attention():
    # After "a", only the letter before it tells what comes next: a bigram model cannot beat log(3) / 2.
    run = gpt.train(gpt.text_data(TEXT), RECIPE, 200)
    assert run.validation_loss < 0.15
    assert run.model.decode(gpt.generate(run.model, 10, "ab", temperature=0)) == "acadabacad"


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    data, path = gpt.text_data(TEXT), tmp_path / "run"
    whole = gpt.train(data, RECIPE, 9, validate_every=4)
    gpt.train(data, RECIPE, 4, checkpoint=path)
    gpt.train(data, RECIPE, 9, checkpoint=path, resume=True, validate_every=4)
    resumed = gpt.load_training(path)
    assert [entry["step"] for entry in resumed.history] == [4, 8, 9]
    assert resumed.history == whole.history
    jax.tree.map(np.testing.assert_array_equal, gpt.load(path).weights, whole.model.weights)

    for arguments, message in [
        ((gpt.text_data(TEXT[::-1]), RECIPE, 12), "other data"),
        ((data, replace(RECIPE, batch=4), 12), "batch 16, not 4"),
        ((data, RECIPE, 5), "already at step 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpt.train(*arguments, checkpoint=path, resume=True)
    gpt.save(path, whole.model)
    assert gpt.load(path).tokenizer == gpt.Characters("abcd")
    with pytest.raises(ValueError, match="no training state"):
        gpt.load_training(path)


@pytest.mark.slow
def test_a_batch_in_pieces_has_the_whole_batchs_loss_and_gradient():
    recipe = replace(RECIPE, dropout=0)
    model = gpt.GPT.untrained(recipe.architecture, 4)
    windows = np.random.default_rng(0).integers(4, size=(16, 9))

    def loss(weights):
        log_p = jax.nn.log_softmax(forward(recipe.architecture, weights, windows[:, :-1]).logits)
        return -jax.numpy.take_along_axis(log_p, windows[:, 1:, None], -1).mean()

    expected, gradient = jax.jit(jax.value_and_grad(loss))(model.weights)
    assert gpt.mean_loss(model, windows) == pytest.approx(float(expected), abs=1e-6)
    state = optimiser(recipe).init(model.weights)
    _, state, found = train_step(recipe, 4, model.weights, state, windows, jax.random.key(0))
    assert float(found) == pytest.approx(float(expected), abs=1e-6)
    clip = max(1, np.sqrt(sum(np.sum(np.square(part)) for part in gradient.values())))
    for name, moment in optax.tree.get(state, "mu").items():
        np.testing.assert_allclose(moment, 0.1 * np.asarray(gradient[name]) / clip, atol=1e-7)


def test_training_never_sees_the_held_out_end():
    data = gpt.text_data("a" * 90 + "b" * 10)
    assert not data.draw(np.random.default_rng(0), 2000, 4).any()
    assert data.validation(4).tolist() == [[1] * 4] * 3


@pytest.mark.slow
def test_bad_data_and_divergence_are_named(tmp_path):
    with pytest.raises(ValueError, match="too short"):
        gpt.train(gpt.text_data("abc" * 10), RECIPE, 1)
    with pytest.raises(ValueError, match="outside 0 to 1"):
        gpt.train(gpt.sampled_data(lambda seed, *size: np.full(size, 2), 2), RECIPE, 1)
    data, path = gpt.text_data(TEXT), tmp_path / "run"
    run = gpt.train(data, RECIPE, 1)
    run.model.weights["output.weight"] *= np.inf
    gpt.save(path, run)
    with pytest.raises(ValueError, match="diverged at step 2"):
        gpt.train(data, RECIPE, 5, checkpoint=path, resume=True)
    assert gpt.load_training(path).step == 1
