"""The names that `emission=` takes."""

from typing import Any

import jax
import numpy as np

from jaxregime.parts.emissions.family import AbstractFamily
from jaxregime.parts.emissions.from_numpyro import FromNumpyro
from jaxregime.parts.emissions.gamma import Gamma, ZeroInflatedGamma
from jaxregime.parts.emissions.poisson import PoissonCounts
from jaxregime.parts.emissions.student_t import StudentT
from jaxregime.parts.emissions.von_mises import VonMises

Family = str | AbstractFamily

NODE = "linear_gaussian"  # a continuous node of a network
NORMAL = (NODE, "gaussian", "diagonal_gaussian")
MIXTURES = ("gaussian_mixture", "diagonal_gaussian_mixture")
# Each with the values from which a fit's first steps begin.
_LAWS: dict[str, tuple[type, tuple[float, ...]]] = {
    "student_t": (StudentT, (0, 1, 8)),
    "poisson": (PoissonCounts, (1,)),
    "gamma": (Gamma, (1, 1)),
    "zero_inflated_gamma": (ZeroInflatedGamma, (1, 1, 0.1)),
    "von_mises": (VonMises, (0, 1)),
}
FAMILIES = (*NORMAL, *MIXTURES, *_LAWS, "bernoulli", "categorical")


def prototype(name: str) -> AbstractFamily | None:
    """The named family for one regime and one column, if it is an `AbstractFamily`."""
    if name not in _LAWS:
        return None
    kind, values = _LAWS[name]
    return kind(*map(np.float64, values))


def as_family(given: Any) -> Family:
    if hasattr(given, "arg_constraints"):
        given = FromNumpyro(given)
    if isinstance(given, AbstractFamily):
        if any(leaf.ndim for leaf in jax.tree.leaves(given)):
            raise ValueError(
                "A family in emission= takes one number for each parameter, from which a fit starts."
            )
        return jax.tree.map(lambda leaf: np.array(leaf, np.float64), given)
    if not isinstance(given, str) or given not in FAMILIES:
        raise ValueError(
            f"Unknown emission {given!r}. Choose from {', '.join(FAMILIES)}, "
            "or give a numpyro distribution or an AbstractFamily."
        )
    return given


def family_name(family: Family) -> str:
    return family if isinstance(family, str) else getattr(family, "kind", type(family).__name__)
