# %% [markdown]
# # Hidden states as waves
#
# The analyses of *Coherent Wave Dynamics and Language Generation of a Generative Pre-trained Transformer*.
# As it is, this runs in seconds on a made-up text. For the paper's setting, point `TEXT_FILE` at Tiny
# Shakespeare; that takes hours on a small CPU.

# %%
from pathlib import Path

import numpy as np

from hmmfix import gpt, plots, probes, studies

TEXT_FILE = None

if TEXT_FILE:
    text, preset, stops, length = Path(TEXT_FILE).read_text("utf-8-sig"), "waves", (100, 1000, 6500), 20_000
else:
    words = ["you", "your", "the", "king", "queen", "shall", "speak", "not", "of", "love", "and", "war"]
    text, preset, stops, length = (
        " ".join(np.random.default_rng(0).choice(words, 4000)),
        "tiny",
        (40, 200),
        1000,
    )

# %% [markdown]
# ## Train, stopping on the way to generate

# %%
data, samples = gpt.text_data(text), {}
for steps in stops:
    run = gpt.train(
        data, gpt.PRESETS[preset], steps, checkpoint="waves.safetensors", resume=bool(samples), overwrite=True
    )
    samples[f"{steps} steps"] = sample = run.model.decode(gpt.generate(run.model, length))
    print(f"{steps} steps, validation loss {run.validation_loss:.2f}: {sample[:60]!r}")
model = run.model

# %% [markdown]
# ## Waves
#
# A waveform is one hidden state drawn across its channels. An untrained model that reads the same text shows
# how much of the pattern comes from the architecture alone.

# %%
waves = studies.study_waves(model, sample)
untrained = gpt.GPT.untrained(model.architecture, model.vocabulary, model.tokenizer)
for name, found in (("trained", waves), ("untrained", studies.study_waves(untrained, sample))):
    print(f"{name}: cosine with layer 0 {found.similarity.round(2)}")
    print(f"  spread over mean of {model.decode(found.word)!r}: {found.word_waveform.relative_spread:.2f}")

figures = plots.wave_figures(waves, model.decode)
figures["waveforms"] = plots.plot_waveforms(studies.lone_waveforms(model, model.encode(" ")[0]))

# %% [markdown]
# ## Spelling
#
# A Fano factor below 1 is narrower than Poisson. Where the same words in a random order are as narrow, the
# cause is the room that words take up, and not any coherence between them.

# %%
vocabulary = probes.vocabulary_of(gpt.split_text(text)[0])
results = {name: probes.spelling(sample, vocabulary) for name, sample in samples.items()}
for name, result in results.items():
    print(f"{name}: {result.misspelled_share:.0%} misspelled")
    print(f"  correct words: Fano {result.correct.fano}, shuffled {result.correct.shuffled_fano}")
figures["spelling"] = plots.plot_spelling(results)

# %%
for name, figure in figures.items():
    plots.save_figure(figure, f"waves-{name}.png")
