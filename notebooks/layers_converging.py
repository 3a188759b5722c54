# %% [markdown]
# # Layers that converge, and layers that do not
#
# The exact beliefs are the only fixed point of the map N, so one can try to reach them as a transformer
# might: guess, and apply N a few times. How many times depends on how long the chain remembers.
# Set `FULL_SIZE` for the dimensions of a small character-level transformer.

# %%
import numpy as np

import hmmfix as hf

FULL_SIZE = False

d, symbols, steps = (384, 65, 256) if FULL_SIZE else (16, 8, 64)
rng = np.random.default_rng(0)
dense, emission = rng.dirichlet(np.ones(d), d), rng.dirichlet(np.full(symbols, 0.1), d)
transitions = {
    "dense": dense,
    "0.5 on the diagonal": 0.5 * np.eye(d) + 0.5 * dense,
    "0.9 on the diagonal": 0.9 * np.eye(d) + 0.1 * dense,
    "two successors": 0.5 * (np.eye(d)[rng.permutation(d)] + np.eye(d)[rng.permutation(d)]),
}
models = {name: hf.HMM(np.full(d, 1 / d), transition, emission) for name, transition in transitions.items()}
texts = {name: np.asarray(hf.sample(0, model, steps).observations) for name, model in models.items()}

# %% [markdown]
# ## The filter is a fixed point

# %%
for name, model in models.items():
    pi = hf.filter(model, texts[name]).predicted
    print(f"{name}: N moves it by {abs(hf.dual.apply_map(model, texts[name], pi) - pi).max():.0e}")

# %% [markdown]
# ## Layers from a guess
#
# Layer k makes step k exact, so T layers suffice. A chain that forgets quickly needs far fewer.


# %%
def layers_needed(run):
    within = run.error_by_layer <= 1e-5
    return within.argmax() + 1 if within.any() else f"more than {len(within)}"


runs = {name: hf.dual.iterate(model, texts[name], steps, kl=True) for name, model in models.items()}
for name, model in models.items():
    from_tokens = hf.dual.iterate(model, texts[name], steps, start="token")
    print(
        f"{name}: {layers_needed(runs[name])} layers from uniform, {layers_needed(from_tokens)} from tokens"
    )
hf.plots.save_figure(hf.plots.plot_layers(runs), "layers.png")

# %% [markdown]
# ## Why each layer projects
#
# N is not a contraction. Without clipping and renormalising, the guess can leave the simplex far behind.

# %%
for name, model in models.items():
    guess, largest = np.full((steps, d), 1 / d), 0.0
    for _ in range(32):
        guess = hf.dual.apply_map(model, texts[name], guess)
        if not (largest := np.maximum(largest, abs(guess).max())) < 1e6:
            break
    print(f"{name}: the largest entry of an unprojected guess is {largest:.2g}")
