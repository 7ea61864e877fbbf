"""Which model to fit. The paper's four are {constant, Z-driven} transitions by {no, searched} networks."""

import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack, get_args

import numpy as np

from jaxregime.parts.emissions.network import Search
from jaxregime.parts.emissions.network_scores import Score
from jaxregime.tables.cuts import CutRule
from jaxregime.tables.families import as_family

MOST_REGIMES = 256
MOST_Z_LEVELS = 100
MOST_LAGS = MOST_COMPONENTS = 256
UNKNOWN = "unknown"  # as `regimes`
AUTO = "auto"  # as `z`, unless a column has that name

Regimes = int | Iterable[int] | Literal["unknown"]
Edge = tuple[Hashable, Hashable]
Emission = Any  # a family, a mapping from column to family, or None
Columns = Hashable | list[Hashable]
Initial = Literal["stationary", "free", "uniform"] | Sequence[float] | None
Duration = Literal["poisson", "negative_binomial", "geometric", "table"]
Cuts = CutRule | Mapping[Hashable, CutRule] | None


class SharedOptions(TypedDict, total=False):
    emission: Emission  # a family for every column, or a mapping from column to family
    initial: Initial
    cuts: Cuts  # a rule for every continuous column, or a mapping from column to rule
    censored: bool  # with durations, whether a series may start within a spell
    lags: int  # on how many earlier rows the normal columns are regressed
    mean_adjusted: bool  # whether each lag is measured from the mean of its own regime, as Hamilton does
    regressors: Columns  # given columns on which the normal columns are regressed
    covariates: Columns  # given columns that drive the move to the next row
    components: int  # of a mixture
    tied: str | Iterable[Hashable] | Mapping[str, Any]  # parameters or regressors that do not switch
    fixed: Mapping[str, Any]  # values by the name of the parameter; NaN is left free
    allowed: Any  # "left_to_right", or a matrix of the moves that may happen
    known: Hashable  # a column that gives the regime of some rows


class Options(SharedOptions, total=False):
    duration: Duration | None


class NetworkOptions(Options, total=False):
    max_parents: int | None
    required: Iterable[Edge]  # (parent, child), in every regime
    forbidden: Iterable[Edge]
    score: Score
    search: Search


@dataclass(frozen=True)
class Spec:
    regimes: tuple[int, ...]  # empty if their number is unknown
    z: Hashable | None = None
    networks: bool = False
    emission: Emission = None
    initial: Initial = None
    cuts: Cuts = None
    max_parents: int | None = None
    required: tuple[Edge, ...] = ()
    forbidden: tuple[Edge, ...] = ()
    score: Score = "bd"
    search: Search = "auto"
    duration: Duration | None = None
    censored: bool = True
    lags: int = 0
    mean_adjusted: bool = False
    regressors: tuple[Hashable, ...] = ()
    covariates: tuple[Hashable, ...] = ()
    components: int = 2
    tied: tuple[Hashable, ...] | Mapping[str, Any] = ()
    fixed: Mapping[str, Any] | None = None
    allowed: Any = None
    known: Hashable | None = None

    def __post_init__(self) -> None:
        if isinstance(self.initial, str):
            if self.initial not in ("stationary", "free", "uniform"):
                raise ValueError(
                    f"initial must be 'stationary', 'free', 'uniform' or probabilities; got {self.initial!r}."
                )
        elif self.initial is not None and self.regimes != np.shape(self.initial):
            raise ValueError(
                f"initial needs one probability per regime, and one number of regimes; got {self.initial}."
            )
        if self.duration not in (None, *get_args(Duration)):
            raise ValueError(
                f"Unknown duration {self.duration!r}. Choose from {', '.join(get_args(Duration))}."
            )
        if not isinstance(self.censored, bool) or not (self.censored or self.duration):
            raise ValueError(f"censored is True or, with a duration, False; got {self.censored!r}.")
        if self.max_parents is not None:
            check_count("max_parents", self.max_parents, least=0)
        check_count("lags", self.lags, least=0, most=MOST_LAGS)
        check_count("components", self.components, most=MOST_COMPONENTS)
        if self.mean_adjusted and (not self.lags or self.regressors or self.duration):
            raise ValueError("mean_adjusted needs lags, and takes neither regressors nor a duration.")
        structured = self.z is not None or self.networks or self.covariates or self.mean_adjusted
        if not self.regimes and (structured or self.tied or self.fixed or self.initial or self.names_regimes):
            raise ValueError(
                "An unknown number of regimes goes with hmm or hsmm, and with none of z, covariates, "
                "mean_adjusted, initial, tied, fixed, allowed and known."
            )
        if not isinstance(self.fixed, Mapping | None):
            raise ValueError(f"fixed maps names of parameters to their values; got {self.fixed!r}.")
        if len(self.regimes) > 1 and any(map(np.ndim, (self.fixed or {}).values())):
            raise ValueError("Values that are fixed regime by regime need one number of regimes.")
        if self.allowed is not None and not self.is_left_to_right:
            shape = np.shape(self.allowed)
            if shape != self.regimes * 2 or not np.any(self.allowed, axis=1).all():
                raise ValueError(
                    "allowed is 'left_to_right' or, for one number of regimes, a square matrix that allows "
                    f"a move from each; got {self.allowed!r}."
                )

    @property
    def is_left_to_right(self) -> bool:
        return isinstance(self.allowed, str) and self.allowed == "left_to_right"

    @property
    def names_regimes(self) -> bool:
        """Whether the user has told the regimes apart, so that they keep their numbers."""
        by_values = any(np.ndim(value) for value in (self.fixed or {}).values())
        by_rules = self.allowed is not None or self.known is not None
        return by_values or by_rules or not isinstance(self.initial, str | None)

    @property
    def name(self) -> str:
        family = [["", "SDO-"], ["MULTI-", "GBN-"]][self.networks][self.z is not None]
        return family + ("HMM" if self.duration is None else "HSMM")


def check_count(name: str, value: Any, *, least: int = 1, most: float = np.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {bounds}; got {value!r}.")
    return int(value)


def _edges(name: str, edges: Iterable[Edge]) -> tuple[Edge, ...]:
    edges = list(edges)
    for edge in edges:
        if not isinstance(edge, tuple | list) or len(edge) != 2:
            raise ValueError(f"{name} takes a list of (parent, child) pairs; got {edge!r} in it.")
    return tuple((parent, child) for parent, child in edges)


def _build(regimes: Regimes, z: Hashable | None, networks: bool, options: Mapping[str, Any]) -> Spec:
    allowed = (NetworkOptions if networks else Options).__annotations__
    if unknown := set(options) - set(allowed):
        raise TypeError(f"Unknown option {min(unknown)!r}. This model takes {', '.join(allowed)}.")
    listed = regimes if isinstance(regimes, Iterable) and not isinstance(regimes, str) else [regimes]
    is_unknown = isinstance(regimes, str) and regimes == UNKNOWN
    counts = (
        [] if is_unknown else sorted({check_count("regimes", count, most=MOST_REGIMES) for count in listed})
    )
    if not counts and not is_unknown:
        raise ValueError(f"regimes holds no number to choose from; got {regimes!r}.")
    edges = {name: _edges(name, options[name]) for name in ("required", "forbidden") if name in options}
    own: dict[str, Any] = {
        name: dict(value) if isinstance(value, Mapping) else value for name, value in options.items()
    }
    for name in {"regressors", "covariates", "tied"} & set(own):
        if not isinstance(given := own[name], Mapping):
            several = isinstance(given, Iterable) and not isinstance(given, str)
            own[name] = tuple(given) if several else (given,) * (given is not None)
    if isinstance(emission := own.get("emission"), Mapping):
        own["emission"] = {name: family and as_family(family) for name, family in emission.items()}
    elif emission is not None:
        own["emission"] = as_family(emission)
    if isinstance(own.get("fixed"), Mapping):
        own["fixed"] = {name: np.array(value, float) for name, value in own["fixed"].items()}
    return Spec(tuple(counts), z, networks, **{**own, **edges})


def _needed(z: Hashable) -> Hashable:
    if z is None:
        raise ValueError("z must name the column that drives the transitions.")
    return z


def hmm(regimes: Regimes, **options: Unpack[Options]) -> Spec:
    """Columns depend on the regime alone."""
    return _build(regimes, None, False, options)


def hsmm(
    regimes: Regimes,
    duration: Duration = "negative_binomial",
    *,
    z: Hashable | None = None,
    **options: Unpack[SharedOptions],
) -> Spec:
    """Each spell's length follows the law `duration`. Column `z`, if given, shifts the hazard of leaving."""
    return _build(regimes, z, False, {**options, "duration": duration})


def sdo_hmm(regimes: Regimes, z: Hashable, **options: Unpack[Options]) -> Spec:
    """Column `z` at row t drives the move to row t + 1. With "auto", the fit chooses a column, or none."""
    return _build(regimes, _needed(z), False, options)


def multi_hmm(regimes: Regimes, **options: Unpack[NetworkOptions]) -> Spec:
    """Each regime has its own learned Bayesian network."""
    return _build(regimes, None, True, options)


def gbn_hmm(regimes: Regimes, z: Hashable, **options: Unpack[NetworkOptions]) -> Spec:
    """Each regime has its own learned Bayesian network, and column `z` drives the moves."""
    return _build(regimes, _needed(z), True, options)


def four_models(regimes: Regimes, z: Hashable, **options: Unpack[Options]) -> list[Spec]:
    """The HMM, SDO-HMM, MULTI-HMM and GBN-HMM with the same options, for `fit` to choose among."""
    counts = hmm(regimes).regimes  # an iterator can be read only once
    return [
        _build(counts, each, networks, options) for networks in (False, True) for each in (None, _needed(z))
    ]


def as_list(spec: Spec | Sequence[Spec]) -> list[Spec]:
    specs: list[Any] = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not specs or not all(isinstance(each, Spec) for each in specs):
        raise TypeError(f"spec must come from a builder, such as hmm(2), or be a list of such; got {spec!r}.")
    if not all(each.regimes for each in specs):
        raise ValueError(
            "An unknown number of regimes is for posterior. To fit, give a range to choose from."
        )
    return specs
