# %% [markdown]
# # Explaining predictions on real text
#
# Fit an HMM to the English that ships with Python, and ask which letters its predictions rest on.
# Set `FULL_SIZE` for a model that has learned more spelling.

# %%
import re
from pydoc_data.topics import topics

import numpy as np

import hmmfix as hf

FULL_SIZE = False

states, size, iterations = (64, 300_000, None) if FULL_SIZE else (12, 20_000, 100)
english = re.sub("[^a-z]+", " ", " ".join(topics.values()).lower())
model = hf.fit(
    english[:size], states, starts=1, max_iterations=iterations, alphabet=sorted(set(english))
).model
alphabet = model.alphabet
held_out = alphabet.encode(english[size : size + 2000])

# %% [markdown]
# ## One prediction
#
# The baseline is the prediction had nothing been read. Each letter then adds its contribution, and the sum
# is exact. A contribution is not the effect of deleting the letter.

# %%
past = "the value of the expressio"
why = hf.explain(model, past, "n")
print(f"P(n) = {why.probability:.4f} = {why.baseline:.4f} + {why.contributions.sum():.4f}")
for position in np.argsort(-abs(why.contributions))[:4]:
    print(f"  {past[position]!r} at {position}: {why.contributions[position]:+.4f}")
hf.plots.save_figure(hf.plots.plot_explanation(why, past, "next = n"), "explanation.png")

# %% [markdown]
# ## Any function of the state
#
# The chance of a vowel is the mean of one.

# %%
vowel = np.asarray(model.emission.probs)[:, alphabet.encode("aeiou")].sum(1)
why = hf.explain(model, "the str", function=vowel)
print(f"P(vowel) = {why.probability:.3f} = {why.baseline:.3f} + the sum of", why.contributions.round(3))

# %% [markdown]
# ## Every prediction at once
#
# This is the model's counterpart of an attention map. Its diagonals say how far back the model reads.

# %%
phrase = "the value of the expression"
hf.plots.save_figure(hf.plots.plot_contribution_map(hf.explain_each(model, phrase), phrase), "map.png")
terms = hf.explain_each(model, held_out[:256]).contributions
for lag in (1, 2, 3, 5, 8):
    print(f"{lag} back: mean size {abs(np.diagonal(terms, -lag)).mean():.1e}")

# %% [markdown]
# ## What nonlinearity buys
#
# A contribution depends on the letters around it. The best predictor whose weights cannot is Wiener's.
# It is the best for the model's own samples, so compare the two on those as well as on English.

# %%
for name, obs in {"English": held_out, "samples": np.asarray(hf.sample(0, model, 2000).observations)}.items():
    truth = np.eye(len(alphabet))[obs[1:]]
    exact, linear = (
        ((call(model, obs)[:-1] - truth) ** 2).sum(1).mean() for call in (hf.predict, hf.dual.predict_linear)
    )
    print(f"{name}: squared error {exact:.4f} exact, {linear:.4f} linear")
