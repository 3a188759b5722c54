"""Files of format version 1, as release 0.1.0 wrote them, and what may replace a checkpoint."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hmmfix import gpt

FORMATS = Path(__file__).parent / "formats"
RECIPE = gpt.Recipe(gpt.Architecture(1, 2, 4, 4), 4, 1e-2, dropout=0.1, decay_steps=10)
DATA = gpt.text_data("abacad" * 20)
# What release 0.1.0 computed: the logits after three steps, and the loss of an unbroken run of six.
LOGITS = [0.13739198, -0.15273347, 0.05458030, -0.07672328]
LOSS_AT_SIX = 1.32713294


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copy(FORMATS / "version-1-checkpoint.safetensors", tmp_path / "run")


@pytest.mark.parametrize("kind", ["model", "checkpoint"])
def test_version_1_opens_whole(kind):
    model = gpt.load(FORMATS / f"version-1-{kind}.safetensors")
    assert (model.architecture, model.tokenizer) == (RECIPE.architecture, gpt.Characters("abcd"))
    np.testing.assert_allclose(model.logits("abac")[-1], LOGITS, atol=1e-6)


@pytest.mark.slow
def test_training_resumes_from_version_1(checkpoint):
    before = gpt.load_training(checkpoint)
    assert (before.recipe, before.seed, before.step) == (RECIPE, 5, 3)
    run = gpt.train(DATA, RECIPE, 6, seed=5, checkpoint=checkpoint, resume=True)
    assert [entry["step"] for entry in run.history] == [3, 6]
    assert run.validation_loss == pytest.approx(LOSS_AT_SIX, abs=1e-5)


@pytest.mark.parametrize("length", [{"steps": 2}, {"steps": 100, "validate_every": 2}])
def test_a_longer_run_is_not_replaced_even_for_a_while(checkpoint, length):
    with pytest.raises(FileExistsError, match="holds a run of 3 steps"):
        gpt.train(DATA, RECIPE, checkpoint=checkpoint, **length)
    assert gpt.load_training(checkpoint).step == 3


def test_a_finished_model_is_not_replaced(tmp_path):
    model = shutil.copy(FORMATS / "version-1-model.safetensors", tmp_path / "model")
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        gpt.train(DATA, RECIPE, 100, checkpoint=model)


@pytest.mark.slow
def test_overwrite_starts_afresh(checkpoint):
    gpt.train(DATA, RECIPE, 2, checkpoint=checkpoint, overwrite=True)
    assert gpt.load_training(checkpoint).step == 2
