"""Log-gamma and digamma for positive arguments, several times faster than XLA's general ones.

Both shift the argument up by eight and use Stirling's series, which is then good to about 1e-13.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _shifted(x: Array) -> tuple[Array, Array, list[Array]]:
    """y = x + 8, 1 / y, and x (x + 1) ... (x + 7) / y**8 as four factors, none of which can overflow."""
    y = x + _SHIFT
    inverse = 1 / y
    return y, inverse, [((x + i) * inverse) * ((x + (_SHIFT - 1 - i)) * inverse) for i in range(_SHIFT // 2)]


@jax.custom_jvp
def log_gamma(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    y, inverse, (a, b, c, d) = _shifted(x)
    series = [bernoulli / (2 * n * (2 * n - 1)) for n, bernoulli in enumerate(_BERNOULLI, 1)]
    stirling = (x - 0.5) * jnp.log(y) - y + 0.5 * math.log(2 * math.pi)
    return stirling + inverse * _polynomial(series, inverse * inverse) - jnp.log((a * b) * (c * d))


log_gamma.defjvps(lambda change, _, x: change * digamma(x))


def digamma(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    y, inverse, (a, b, c, d) = _shifted(x)
    square = inverse * inverse
    series = [bernoulli / (2 * n) for n, bernoulli in enumerate(_BERNOULLI, 1)]
    reciprocals = (2 * x + (_SHIFT - 1)) * square * ((a + b) * c * d + (c + d) * a * b) / ((a * b) * (c * d))
    return jnp.log(y) - 0.5 * inverse - square * _polynomial(series, square) - reciprocals
