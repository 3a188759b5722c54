# %% [markdown]
# # Are a transformer's layers iterations toward a belief?
#
# For an HMM the belief is known exactly, and the map N reaches it layer by layer. This notebook trains a
# transformer on an HMM's samples and puts the same questions to both kinds of layer.
# It runs in seconds as it is. Set `FULL_SIZE` for the model of the docs and for real GPT-2.

# %%
from hmmfix import gpt, plots, probes, processes, studies

FULL_SIZE = False

hmm = processes.mess3()
preset, steps, sequences = ("process", 2000, 4096) if FULL_SIZE else ("tiny", 100, 128)
model = gpt.train(studies.hmm_data(hmm), gpt.PRESETS[preset], steps).model
text = "AABACCCCBCCAAAAB"

# %% [markdown]
# ## The lens
#
# Read each layer as if it were the last. If layers are iterations, their predictions approach the last one's.

# %%
lenses = studies.study_lens(model, text) | studies.study_lens(studies.FixedPointLayers(hmm, layers=4), text)
for name, lens in lenses.items():
    print(f"{name}: {lens.kl_by_layer.round(4)}, monotone: {lens.monotone}")
figures = {"lens": plots.plot_lens(lenses, model.decode)}

if FULL_SIZE:
    gpt2 = gpt.load("openai-community/gpt2")
    figures["gpt2-lens"] = plots.plot_lens(studies.study_lens(gpt2, "The capital of France is"), gpt2.decode)

# %% [markdown]
# ## The beliefs
#
# Fit a linear map from each layer to the exact beliefs, and score it on other sequences. The score means
# something only so far as it beats the controls: an untrained model, and the last three tokens alone.

# %%
probe, loss, exact_loss = studies.study_beliefs(model, hmm, sequences)
print(f"loss {loss:.4f}, against the exact filter's {exact_loss:.4f}")
print(f"R^2 by layer {probe.r2_by_layer.round(3)}, untrained {probe.r2_untrained_by_layer.round(3)}")
print(f"last three tokens: linear {probe.r2_recent_linear:.3f}, table {probe.r2_recent_table:.3f}")
figures |= {"beliefs": plots.plot_belief_scores(probe), "simplex": plots.plot_belief_simplex(probe)}

# %% [markdown]
# ## Attention, read backward
#
# Equation (7) says that attention's output, tested against any f, is a sum of its inputs tested against
# signals y. The HMM's backward equation splits its prediction over the past in the same way.

# %%
sublayer = model.attention_sublayer(text, layer=0)
f = sublayer.output[0]
y = probes.attention_signals(sublayer.attention[:, -1], sublayer.value, sublayer.mix, f)
print(f"both sides of (7): {(sublayer.output[-1] - sublayer.bias) @ f:.5f}, {(sublayer.input * y).sum():.5f}")

readings = studies.study_attention(model, hmm, text)
figures |= {
    "attention": plots.plot_attention(readings, model.decode),
    "signals": plots.plot_signals(readings),
}

# %%
for name, figure in figures.items():
    plots.save_figure(figure, f"layers-{name}.png")
