"""Log-gamma and digamma for positive arguments, several times faster than XLA's general ones.

Both shift the argument up by eight and use Stirling's series, which is then good to about 1e-13.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.execution import stored

_MANTISSA_BITS = 52
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@jax.custom_jvp
def log(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log` for positive, normal, finite numbers. Some JAX versions do not vectorise it in float64."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    # x = 2**exponent * m with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    m = jax.lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float64)
    s = (m - 1) / (m + 1)
    exponent = exponent.astype(jnp.int32).astype(x.dtype)  # AVX2 cannot convert 64-bit integers
    return exponent * math.log(2) + s * _polynomial([2 / odd for odd in range(1, 21, 2)], s * s)


log.defjvps(lambda change, _, x: change / x)


@jax.custom_jvp
def log1p(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log1p` from 0 to 1. The second term undoes the rounding of 1 + x."""
    rounded = stored(1 + x)
    return log(rounded) + (x - (rounded - 1)) / rounded


log1p.defjvps(lambda change, _, x: change / (1 + x))


def _shifted(x: Array) -> tuple[Array, Array, list[Array]]:
    """y = x + 8, 1 / y, and x (x + 1) ... (x + 7) / y**8 as four factors, none of which can overflow."""
    y = x + _SHIFT
    inverse = 1 / y
    return y, inverse, [((x + i) * inverse) * ((x + (_SHIFT - 1 - i)) * inverse) for i in range(_SHIFT // 2)]


@jax.custom_jvp
def log_gamma(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    y, inverse, (a, b, c, d) = _shifted(x)
    series = [bernoulli / (2 * n * (2 * n - 1)) for n, bernoulli in enumerate(_BERNOULLI, 1)]
    stirling = (x - 0.5) * log(y) - y + 0.5 * math.log(2 * math.pi)
    return stirling + inverse * _polynomial(series, inverse * inverse) - log((a * b) * (c * d))


log_gamma.defjvps(lambda change, _, x: change * digamma(x))


def digamma(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    y, inverse, (a, b, c, d) = _shifted(x)
    square = inverse * inverse
    series = [bernoulli / (2 * n) for n, bernoulli in enumerate(_BERNOULLI, 1)]
    reciprocals = (2 * x + (_SHIFT - 1)) * square * ((a + b) * c * d + (c + d) * a * b) / ((a * b) * (c * d))
    return log(y) - 0.5 * inverse - square * _polynomial(series, square) - reciprocals
