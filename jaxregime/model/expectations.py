"""What an E-step finds."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxregime.kernels.semi_markov.spells import Moves
from jaxregime.parts.emissions.base import Weights


class AgeCounts(NamedTuple):
    starts: Float[Array, "K D"]
    moves: Moves
    doubt: Float[Array, ""]


class Expectations(NamedTuple):
    log_likelihood: Float[Array, ""]  # of the standardised columns
    starts: Float[Array, " K"]
    moves: Float[Array, "*Z K K"]  # with durations, those between spells; with a logit, by row
    weights: Weights
    uses: tuple  # of each log potential, in the order of `Chain` or of `Spells`
    by_age: AgeCounts | None = None
