"""The recursions of `sweeps` for few states on an accelerator, with a lane for each of very many threads.

Each entry of a message or a matrix is an array of its own. XLA then runs several steps in one kernel, in
registers, where a whole matrix would go through memory several times in each step.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import add_all
from jaxregime.kernels.blocks import join_earlier
from jaxregime.kernels.chain import pick
from jaxregime.kernels.sweeps import Steps, Sweep

FUSED_STEPS = 4

Vector = list[Array]
Matrix = list[Vector]


def _dot(left: Vector, right: Vector) -> Array:
    return add_all([a * b for a, b in zip(left, right, strict=True)])


def _transposed(matrix: Matrix) -> Matrix:
    return list(map(list, zip(*matrix, strict=True)))


def _moves(transition: Float[Array, "*Z K K"], row: Steps) -> Matrix:
    states = range(transition.shape[-1])
    return [[pick(transition[..., i, j], row.picks) for j in states] for i in states]


def _products(transition: Float[Array, "*Z K K"], steps: Steps) -> Matrix:
    """Each lane's product of diag(evidence) A over its steps."""

    def step(product: Matrix, row: Steps) -> tuple[Matrix, None]:
        moves, scale = _transposed(_moves(transition, row)), 1 / add_all(list(map(add_all, product)))
        joints = [[p * (e * scale) for p, e in zip(own, row.evidence, strict=True)] for own in product]
        return [
            [jnp.where(row.ends, add_all(own), _dot(own, into)) for into in moves] for own in joints
        ], None

    states, ones = range(transition.shape[-1]), jnp.ones_like(steps.evidence[0, 0])
    return lax.scan(step, [[ones * (i == j) for j in states] for i in states], steps, unroll=FUSED_STEPS)[0]


def _multiply(left: Float[Array, "K K 2"], right: Float[Array, "K K 2"]) -> Float[Array, "K K 2"]:
    """Up to a factor, which keeps a long product from underflow."""
    columns = _transposed(list(map(list, right)))
    product = [[_dot(list(row), column) for column in columns] for row in left]
    scale = 1 / add_all(list(map(add_all, product)))
    return jnp.array([[entry * scale for entry in row] for row in product])


def _edges(products: Float[Array, "K K B"]) -> tuple[Vector, Vector]:
    """The messages into each lane from both sides. The backward ones are those of the mirrored chain."""
    both = jnp.stack([products, products.swapaxes(0, 1)[..., ::-1]], axis=2)
    leaving = join_earlier(_multiply, both, both.shape[-1]).sum(axis=0)
    scaled = leaving / leaving.sum(axis=0, keepdims=True)
    entering = jnp.concatenate([jnp.ones_like(scaled[..., :1]), scaled[..., :-1]], axis=-1)
    return list(entering[:, 0]), list(entering[:, 1, ::-1])


def sweep(transition: Float[Array, "*Z K K"], steps: Steps, *, with_pairs: bool) -> Sweep:
    """Of a whole chain. Here `steps.picks` has an entry for each lane."""

    def forward(predicted: Vector, row: Steps) -> tuple[Vector, Array]:
        joint = [p * e for p, e in zip(predicted, row.evidence, strict=True)]
        moves, scale = _transposed(_moves(transition, row)), 1 / add_all(joint)
        return [jnp.where(row.ends, 1, _dot(joint, into) * scale) for into in moves], jnp.stack(joint)

    def backward(carry: tuple, given: tuple[Steps, Array]) -> tuple[tuple, Array]:
        (ahead, pairs), (row, joint) = carry, given
        later = [jnp.where(row.ends, 1, _dot(out_of, ahead)) for out_of in _moves(transition, row)]
        scale = 1 / _dot(list(joint), later)
        if pairs is not None:
            weight = jnp.where(row.ends, 0, scale)
            pairs = [
                [so_far + weight * origin * target for so_far, target in zip(own, ahead, strict=True)]
                for own, origin in zip(pairs, joint, strict=True)
            ]
        later = [x * scale for x in later]
        return ([x * e for x, e in zip(later, row.evidence, strict=True)], pairs), jnp.stack(later)

    first, last = _edges(jnp.array(_products(transition, steps)))
    beyond, joint = lax.scan(forward, first, steps, unroll=FUSED_STEPS)
    pairs = [[jnp.zeros_like(x) for x in last] for _ in last] if with_pairs else None
    (_, pairs), later = lax.scan(backward, (last, pairs), (steps, joint), reverse=True, unroll=FUSED_STEPS)

    # The edges gave each later lane's first prediction only up to a factor.
    factor = jnp.pad(add_all(beyond)[:-1] / add_all(first)[1:], (1, 0), constant_values=1)
    factor = jnp.where(jnp.arange(len(joint))[:, None, None] == 0, factor[None, None], 1)
    totals = None if pairs is None else jnp.array(pairs).sum(axis=-1)
    return Sweep(joint * factor, later / factor, totals, jnp.stack(beyond)[:, -1:])
