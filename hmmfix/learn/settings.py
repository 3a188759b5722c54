"""The options of a fit, and their checks. An option that cannot apply is an error."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hmmfix import memory
from hmmfix.alphabet import Alphabet
from hmmfix.emissions.naming import Asked
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.storage import PathLike

if TYPE_CHECKING:
    import optax

METHODS = ("auto", "em", "stepwise", "gradient", "unrolled")
DURATIONS = ("negative-binomial", "free")
MOST_STATES, MOST_CLONED_STATES = 8192, 131072


@dataclass(frozen=True)
class Prior:
    """Dirichlet priors, given as the counts that they add (the concentration minus 1).

    `initial` and `transition` are numbers or arrays of those shapes. `sticky` is added to the diagonal,
    and `emission` to each outcome of a categorical or Bernoulli emission.
    """

    initial: ArrayLike = 0.0
    transition: ArrayLike = 0.0
    emission: float = 0.0
    sticky: float = 0.0

    def counts(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        counts = np.asarray(getattr(self, part), np.float64)
        if counts.shape not in ((), shape) or not (np.isfinite(counts) & (counts >= 0)).all():
            either = f"a number or an array of shape {shape}" if shape else "a number"
            raise ValueError(f"the prior's {part} must be {either}, finite and not negative")
        return np.broadcast_to(counts, shape)


@dataclass(frozen=True)
class Settings:
    """The arguments of `fit`, apart from the observations."""

    num_states: int
    emission: Asked = "auto"
    method: str = "auto"
    seed: int = 0
    covariates: Any = None
    lags: int | None = None
    offset: str | int | None = None
    shared: Collection[str] = ()
    transition_covariates: Any = None
    structure: str | None = None
    durations: str | None = None
    start: HMM | None = None
    starts: int | None = None
    frozen: Collection[str] = ()
    stationary: bool = False
    prior: Prior | None = None
    labels: Any = None
    validation: Any = None
    validation_covariates: Any = None
    validation_transition_covariates: Any = None
    alphabet: Alphabet | Iterable[str] | None = None
    unknown: str | None = None
    components: int | None = None
    trials: int | None = None
    layers: int | None = None
    optimizer: "optax.GradientTransformation | None" = None
    polish: bool = True
    max_iterations: int | None = None
    tolerance: float = 1e-8
    checkpoint: PathLike | None = None
    progress: Callable[[str, int, int], object] | None = None

    def __post_init__(self) -> None:
        # A NumPy integer would not do as the size of a compiled array.
        object.__setattr__(self, "num_states", require_whole("num_states", self.num_states, 1))
        require_whole("seed", self.seed)
        if self.trials is not None and np.ndim(self.trials):
            raise ValueError("`trials` is one number; if they vary, pass two columns: successes and failures")
        for name in ("starts", "components", "trials", "layers", "max_iterations", "lags"):
            if (value := getattr(self, name)) is not None:
                require_whole(name, value, name != "lags")
        if self.finds_clones:
            self._check_cloned()
        # A start with structure needs no d x d array.
        elif not isinstance(self.start, HMM) or self.start.dynamics.has_one_matrix:
            self._check_size()
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance is {self.tolerance}, but it cannot be negative")
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise ValueError(f"prior must be an hmmfix.Prior, not {type(self.prior).__name__}")
        if isinstance(self.start, HMM) and self.start.dynamics.sets_initial:
            object.__setattr__(self, "stationary", True)
        if (
            self.stationary
            and self.transition_covariates is not None
            and self.prior
            and np.any(self.prior.initial)
        ):
            raise ValueError("a stationary start that follows the transition covariates takes no prior")
        if self.stationary and "initial" in self.frozen_names:
            raise ValueError("the initial law cannot be both frozen and stationary")
        self._check_validation()
        self._check_method()
        self._check_start()
        self._check_durations()

    @property
    def frozen_names(self) -> frozenset[str]:
        return frozenset([self.frozen] if isinstance(self.frozen, str) else self.frozen)

    @property
    def adds_durations(self) -> bool:
        """Whether the fit turns a plain chain into one with explicit durations."""
        return self.durations is not None and not (self.start and self.start.dynamics.duration_name)

    def starting_from(self, model: HMM) -> "Settings":
        """Return the settings for a further stage, without the options that `model` settles."""
        settled = ("structure", "durations", "starts", "lags", "offset", "alphabet", "unknown", "components")
        unset = dict.fromkeys((*settled, "trials"))
        return replace(self, start=model, emission="auto", shared=(), **unset)  # type: ignore[arg-type]

    @property
    def finds_clones(self) -> bool:
        """Whether the fit lays out a cloned model by itself. A cloned `start` is fitted like any other."""
        return self.structure == "cloned" and self.start is None

    def _check_cloned(self) -> None:
        if self.num_states > MOST_CLONED_STATES:
            raise ValueError(
                f"num_states is {self.num_states:,}, but a cloned fit takes at most {MOST_CLONED_STATES:,}"
            )
        free = (
            "num_states seed structure validation alphabet unknown polish max_iterations checkpoint progress"
        )
        alike: dict[str, list[object]] = {
            "emission": ["categorical", ["categorical"]],
            "method": ["stepwise"],
            "starts": [1],
            "lags": [0],
        }
        for option in fields(self):
            given = getattr(self, option.name)
            is_plain = isinstance(given, str | int | float | list | tuple)
            allowed = [option.default, [], *alike.get(option.name, [])]
            if not (given is None or option.name in free.split() or (is_plain and given in allowed)):
                raise ValueError(
                    f'structure="cloned" fits one column of symbols by stepwise EM from its own start, '
                    f"so this `{option.name}` cannot apply"
                )

    def _check_size(self) -> None:
        if self.num_states > MOST_STATES:
            raise ValueError(
                f"num_states is {self.num_states:,}, but fit takes at most {MOST_STATES:,}: use fewer, "
                'structure="cloned" for text, or train a larger model with hf.em_step'
            )
        memory.require(400 * self.num_states**2, f"fitting {self.num_states:,} states", "use fewer states")

    def _check_durations(self) -> None:
        own = self.start.dynamics.duration_name if self.start else None
        if (law := self.durations or own) is None:
            return
        if law not in DURATIONS or own not in (None, law):
            raise ValueError(f"durations is {law!r}, but it must be {own or ' or '.join(DURATIONS)}")
        obstacles = {
            "one state, which is never left": self.num_states == 1,
            "a stationary start: a sequence starts with a new visit": self.stationary,
            "transition covariates": self.transition_covariates is not None,
            'method="unrolled"': self.method == "unrolled",
            "a sticky prior: they say how long a state stays": self.prior and np.any(self.prior.sticky),
            "a frozen transition that has none": not own
            and any("transition" in n for n in self.frozen_names),
        }
        for what, is_there in obstacles.items():
            if is_there:
                raise ValueError(f"explicit durations do not go with {what}")

    def _check_validation(self) -> None:
        for name in ("covariates", "transition_covariates"):
            is_needed = self.validation is not None and getattr(self, name) is not None
            if is_needed != (getattr(self, f"validation_{name}") is not None):
                raise ValueError(
                    f"`validation_{name}` must be given if, and only if, `validation` and `{name}` are"
                )

    def _check_method(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}, but it must be one of {', '.join(METHODS)}")
        if self.layers is not None and self.method != "unrolled":
            raise ValueError('`layers` needs method="unrolled"')
        if self.optimizer is not None and self.method not in ("gradient", "unrolled"):
            raise ValueError('an optimizer needs method="gradient" or method="unrolled"')
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise ValueError("optimizer must be an optax optimiser, such as optax.adam(0.05)")

    def _check_start(self) -> None:
        if (start := self.start) is None:
            if self.frozen_names:
                raise ValueError("frozen parts take their values from `start`, which was not given")
            return
        if not isinstance(start, HMM):
            raise ValueError(f"start must be an hmmfix.HMM, not {type(start).__name__}")
        if start.num_states != self.num_states:
            raise ValueError(f"num_states is {self.num_states}, but start has {start.num_states} states")
        if start.dynamics.num_moves and ("transition" not in self.frozen_names or self.stationary):
            raise ValueError(
                "fit needs one transition matrix, but the start's vary by step: if they are known, pass "
                'frozen="transition" and no stationary start; to learn them, pass transition_covariates'
            )
        if self.shared or self.offset is not None:
            raise ValueError("the start settles `shared` and `offset`: give them to its emission instead")
        if (self.starts or 1) > 1:
            raise ValueError(f"`start` is the only start, so starts cannot be {self.starts}")
        for name, own in self._settled_by(start).items():
            if (given := self._comparable(name)) not in (None, "auto") and given not in own:
                raise ValueError(
                    f"`{name}` is {getattr(self, name)!r}, but the start, which settles it, differs"
                )

    def _settled_by(self, start: HMM) -> dict[str, list[Any]]:
        """List, for each option that shapes the model, the values that agree with the start."""
        families = start.emission.by_column()
        alphabets = [family.alphabet for family in families if family.alphabet]
        # A family of single numbers has no "full" form to tell from the plain one.
        names = [
            (family.fit_name(),)
            if family.event_shape or "family" in family.options()
            else (*family.fit_names,)
            for family in families
        ]
        return {
            "emission": [
                (name,) * count for name in set.intersection(*map(set, names)) for count in (1, len(names))
            ]
            + [tuple(family.fit_name() for family in families), (families[0].fit_name(),)],
            "alphabet": [
                labels for a in alphabets for labels in (a.labels, a.labels[:-1] if a.unknown else ())
            ],
            "unknown": [alphabet.unknown for alphabet in alphabets],
            "trials": [family.options().get("trials") for family in families],
            "components": [family.options().get("components") for family in families],
            "structure": [start.dynamics.fit_name()],
            "lags": [start.emission.regressors.lags],
        }

    def _comparable(self, name: str) -> Any:
        given = getattr(self, name)
        if name == "alphabet" and given is not None:
            return (given if isinstance(given, Alphabet) else Alphabet(given)).labels
        if name == "emission" and given != "auto":
            each = (
                given.values()
                if hasattr(given, "values")
                else given
                if isinstance(given, list | tuple)
                else [given]
            )
            return tuple(
                one if isinstance(one, str) else one.saved_as or one.__name__.lower() for one in each
            )
        return given
