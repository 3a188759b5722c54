"""What a transformer looks like and how it is trained, with the named presets."""

from dataclasses import dataclass
from typing import Literal

_CHOICES = {"positions": ("learned", "sinusoidal"), "norm": ("pre", "post"), "activation": ("gelu", "relu")}


def require_positive(**values: float) -> None:
    """Refuse any named value that is not above zero."""
    for name, value in values.items():
        if not 0 < value < float("inf"):
            raise ValueError(f"{name} must be positive and finite, not {value}")


@dataclass(frozen=True)
class Architecture:
    """The shape of a decoder-only transformer, apart from its vocabulary."""

    layers: int
    heads: int
    width: int
    context: int
    positions: Literal["learned", "sinusoidal"] = "learned"
    norm: Literal["pre", "post"] = "pre"
    tied: bool = False
    activation: Literal["gelu", "relu"] = "relu"
    inner: int | None = None  # The width inside each MLP, if not four times `width`.

    def __post_init__(self) -> None:
        require_positive(layers=self.layers, heads=self.heads, width=self.width, context=self.context)
        if self.inner is not None:
            require_positive(inner=self.inner)
        if self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}")


@dataclass(frozen=True)
class Recipe:
    """An architecture and the settings of AdamW that train it.

    The learning rate is constant, or with `decay_steps` falls along a cosine to a hundredth of itself.
    """

    architecture: Architecture
    batch: int
    learning_rate: float
    dropout: float = 0.0
    weight_decay: float = 0.1
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, learning_rate=self.learning_rate)
        if self.decay_steps is not None:
            require_positive(decay_steps=self.decay_steps)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")


PRESETS = {
    # The model of "Coherent Wave Dynamics and Language Generation of a Generative Pre-trained Transformer".
    "waves": Recipe(Architecture(layers=8, heads=6, width=192, context=128), 64, 1e-3, dropout=0.2),
    "tiny": Recipe(Architecture(layers=2, heads=2, width=32, context=32), 32, 2e-3),
    # For samples from a small HMM. Without the decay, the noise of the steps keeps it from the exact loss.
    "process": Recipe(Architecture(layers=3, heads=4, width=64, context=16), 64, 3e-3, decay_steps=2000),
}
