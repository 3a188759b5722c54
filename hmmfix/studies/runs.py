"""The probes applied to models: each function gathers the arrays that one probe reads."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

import hmmfix as hf
from hmmfix import gpt
from hmmfix.gpt.config import require_positive
from hmmfix.gpt.tokenizers import Characters
from hmmfix.model import HMM
from hmmfix.probes.logit_lens import Lens, lens
from hmmfix.probes.regression import BeliefProbe, probe_beliefs
from hmmfix.probes.signals import Readings, attention_signals
from hmmfix.probes.wave_summary import Waves, waves
from hmmfix.probes.waveforms import find_word

from .subjects import Layered, emission_matrix, exact_beliefs, exact_loss, sample_symbols, tokenizer_of

_LONGEST_WINDOW = 128


class BeliefStudy(NamedTuple):
    probe: BeliefProbe
    loss: float  # the model's, in nats a token
    exact_loss: float  # the exact filter's, on the same tokens


def window_of(model: Layered) -> int:
    """Return the length of the sequences that studies feed a model: its context, but at most 128."""
    return min(model.architecture.context, _LONGEST_WINDOW) if isinstance(model, gpt.GPT) else _LONGEST_WINDOW


def study_lens(model: Layered, text: str | ArrayLike) -> dict[str, Lens]:
    """Return the lens on a text; for a transformer, both with and without its final layer norm.

    Each reading is compared with the last layer read in the same way, so both curves end at 0.
    """
    hidden = model.hidden_states(text)
    if not isinstance(model, gpt.GPT):
        return {"layers of N": lens(hidden, model.unembed)}
    return {
        "with the final norm": lens(hidden, model.unembed),
        "without it": lens(hidden, partial(model.unembed, final_norm=False)),
    }


def sample_tokens(
    model: Layered, length: int, seed: int = 0, progress: Callable[[str, int, int], None] | None = None
) -> np.ndarray:
    """Return one sequence that the model generates."""
    if isinstance(model, gpt.GPT):
        return gpt.generate(model, length, seed=seed, progress=progress)
    return sample_symbols(model.hmm, seed, 1, length)[0]


def snapshots(model: Layered, text: str | ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Cut a text into whole windows, and return the input of every block on them and their tokens."""
    tokens = model.encode_one(text)
    window = max(1, min(window_of(model), len(tokens)))
    tokens = tokens[: len(tokens) // window * window].reshape(-1, window)
    return np.ascontiguousarray(model.hidden_states(tokens)[:, :, :-1]), tokens


def study_waves(model: Layered, text: str | ArrayLike, word: str | None = None, seed: int = 0) -> Waves:
    """Run the wave probes on the blocks' inputs as the model reads a text."""
    run = None if word is None else model.encode_one(word)
    hidden, tokens = snapshots(model, text)
    if run is not None and not len(find_word(tokens, run)):
        raise ValueError(f"the word {word!r} does not occur in the text")
    return waves(hidden, tokens, run, seed)


def lone_waveforms(model: Layered, token: int) -> np.ndarray:
    """Return the blocks' inputs `[layers, channels]` when the context holds one token and nothing else."""
    return snapshots(model, [token])[0][0, 0]


def _require_same_symbols(model: Layered, hmm: HMM) -> None:
    if isinstance(model, gpt.GPT):
        vocabulary, ours = model.vocabulary, model.tokenizer
    else:
        vocabulary, ours = emission_matrix(model.hmm).shape[1], tokenizer_of(model.hmm)
    symbols, theirs = emission_matrix(hmm).shape[1], tokenizer_of(hmm)
    if vocabulary != symbols:
        raise ValueError(f"the model has {vocabulary} tokens but the HMM has {symbols} symbols")
    if isinstance(ours, Characters) and isinstance(theirs, Characters) and ours != theirs:
        raise ValueError(f"the model's alphabet is {ours.alphabet!r} but the HMM's is {theirs.alphabet!r}")


def study_beliefs(
    model: Layered, hmm: HMM, sequences: int = 512, recent: int = 3, seed: int = 0
) -> BeliefStudy:
    """Probe a model for the HMM's filtered beliefs, on sequences drawn from the HMM."""
    _require_same_symbols(model, hmm)
    require_positive(sequences=sequences)
    # Training draws its batches with seeds from 0 to 2^31 - 1, so these sequences are new to the model.
    windows = sample_symbols(hmm, 2**31 + seed % 2**31, sequences, window_of(model) + 1)
    tokens = windows[:, :-1]
    hidden, untrained = model.hidden_states(tokens), None
    if isinstance(model, gpt.GPT):
        untrained = gpt.GPT.untrained(model.architecture, model.vocabulary, seed=seed).hidden_states(tokens)
    probe = probe_beliefs(hidden, hf.filter(hmm, tokens).filtered, tokens, untrained, recent)
    log_p = log_softmax(model.unembed(hidden[:, :, -1]).astype(np.float64), axis=-1)
    loss = -np.take_along_axis(log_p, windows[:, 1:, None], -1).mean()
    return BeliefStudy(probe, float(loss), exact_loss(hmm, windows))


def study_attention(
    model: gpt.GPT,
    hmm: HMM,
    text: str | ArrayLike | None = None,
    symbol: int | None = None,
    layer: int = 0,
    seed: int = 0,
) -> Readings:
    """Set both models' accounts of one prediction side by side.

    By default the text is drawn from the HMM, and the symbol is the one that the HMM finds likeliest.
    The test function is the symbol's column of C for the HMM, and its unembedding for the transformer.
    """
    _require_same_symbols(model, hmm)
    if text is None:
        text = sample_symbols(hmm, seed, 1, window_of(model))[0]
    tokens, emission = model.encode_one(text), emission_matrix(hmm)
    beliefs = exact_beliefs(hmm, tokens)
    symbol = int(np.argmax(beliefs[-1] @ emission) if symbol is None else model.encode([symbol])[0])
    sublayer = model.attention_sublayer(tokens, layer)
    unembedding = model.unembed(np.eye(model.architecture.width, dtype=np.float32), final_norm=False)
    return Readings(
        tokens,
        symbol,
        model.attention(tokens)[:, :, -1].mean(1),
        np.asarray(hf.explain(hmm, tokens, symbol).contributions),
        layer,
        attention_signals(sublayer.attention[:, -1], sublayer.value, sublayer.mix, unembedding[:, symbol]),
        np.asarray(hf.dual.solve_backward(hmm, tokens, beliefs, emission[:, symbol]).y),
    )
