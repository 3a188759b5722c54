# %% [markdown]
# # Quick start
#
# A casino sometimes swaps its fair die for one that favours sixes. From the rolls alone, we will find when
# it does, predict the next roll, explain that prediction, and learn the casino's habits.

# %%
import numpy as np

import hmmfix as hf

casino = hf.HMM(
    initial=[0.5, 0.5],
    transition=[[0.95, 0.05], [0.10, 0.90]],
    emission=hf.Categorical([[1 / 6] * 6, [0.1] * 5 + [0.5]], alphabet="123456"),
)
states, rolls = map(np.asarray, hf.sample(0, casino, length=500, batch=40))

# %% [markdown]
# ## Which die?
#
# The filter sees only the rolls so far. The smoother and Viterbi's path see them all.

# %%
guesses = {
    "filter": hf.filter(casino, rolls).filtered.argmax(-1),
    "smoother": hf.smooth(casino, rolls).smoothed.argmax(-1),
    "Viterbi": hf.viterbi(casino, rolls).path,
}
for name, guess in guesses.items():
    print(f"{name}: right at {np.mean(guess == states):.1%} of the rolls")

# %% [markdown]
# ## What comes next, and why?

# %%
past = "2416663666"
print("next roll:", hf.predict(casino, past)[-1].round(3))
why = hf.explain(casino, past, "6")
print(f"P(6) = {why.probability:.3f} = {why.baseline:.3f} + the sum of", why.contributions.round(3))

# %% [markdown]
# ## Learn the model from the rolls

# %%
fit = hf.fit(rolls[:30], num_states=2, starts=4)
print("transitions, in either order of the states:", np.round(fit.model.transition, 3), sep="\n")
for name, model in {"true": casino, "fitted": fit.model}.items():
    print(f"{name} model: {-hf.log_likelihood(model, rolls[30:]).mean() / 500:.4f} nats a held-out roll")

hf.save("casino.safetensors", fit.model)
print(hf.load("casino.safetensors").num_states, "states read back")
