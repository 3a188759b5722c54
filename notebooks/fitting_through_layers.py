# %% [markdown]
# # Fitting through the layers of N
#
# The map N reaches the exact belief in the limit of many layers. A model trained through a few layers is
# fitted to what those layers compute, which is the likelihood only where they have converged. This notebook
# measures the difference on a sticky chain, beside the exact gradient and EM, all from one start.
# It is small as it stands. Set `FULL_SIZE` for more data, steps and layers.

# %%
import jax
import numpy as np
import optax

import hmmfix as hf
from hmmfix.plots.style import new_figure, save_figure

FULL_SIZE = False
sequences, steps, depths = (256, 500, [1, 2, 4, 8, 16, 32]) if FULL_SIZE else (32, 150, [1, 8])

rng = np.random.default_rng(0)
emission = rng.dirichlet(np.ones(8), 6)
truth = hf.HMM(np.full(6, 1 / 6), 0.94 * np.eye(6) + 0.01, emission)
train, held_out = (
    np.asarray(hf.sample(jax.random.key(seed), truth, 256, sequences).observations) for seed in (0, 1)
)
start = hf.HMM(truth.initial, 0.4 * np.eye(6) + 0.1, (emission + rng.dirichlet(np.ones(8), 6)) / 2)


def excess_loss(model: hf.HMM) -> float:
    """Held-out nats a symbol above the true model's, under the exact filter."""
    return float(
        np.sum(hf.log_likelihood(truth, held_out) - hf.log_likelihood(model, held_out)) / held_out.size
    )


# %% [markdown]
# ## Layers, the exact gradient, and EM
#
# `polish=False` leaves out the exact phase with which an unrolled fit otherwise ends.

# %%
shared = {"start": start, "max_iterations": steps, "polish": False}
fits = {f"layers: {depth}": hf.fit(train, 6, method="unrolled", layers=depth, **shared) for depth in depths}
fits["exact gradient"] = hf.fit(train, 6, method="gradient", **shared)
fits["EM"] = hf.fit(train, 6, method="em", **shared)
for name, fit in fits.items():
    print(f"{name}: {excess_loss(fit.model):.4f} nats a symbol above the true model")

figure, (curves, bars) = new_figure(1, 2, (10, 4))
for name, fit in fits.items():
    losses = [record.loss for record in fit.history]
    curves.plot(np.linspace(0, 1, len(losses)), losses, label=name)
    bars.barh(name, excess_loss(fit.model), color=curves.lines[-1].get_color())
curves.set(xlabel="share of the fit", ylabel="nats a symbol", title="The loss that each fit minimises")
curves.legend()
bars.set(xlabel="nats a symbol above the true model", title="Exact held-out loss")
bars.invert_yaxis()
save_figure(figure, "fitting-through-layers.png")

# %% [markdown]
# ## The layered loss in a training loop of your own

# %%
optimizer = optax.adam(0.05)


@jax.jit
def update(params, state, obs):
    loss, slope = jax.value_and_grad(lambda p: hf.layered_loss(hf.from_unconstrained(p), obs, layers=4))(
        params
    )
    change, state = optimizer.update(slope, state)
    return optax.apply_updates(params, change), state, loss


params = hf.to_unconstrained(start)
state = optimizer.init(params)
for _ in range(steps):
    params, state, loss = update(params, state, train)
print(f"layered loss {loss:.4f}; {excess_loss(hf.from_unconstrained(params)):.4f} above the true model")
