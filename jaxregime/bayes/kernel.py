"""What the particle samplers share as numpyro kernels: starting points, chains and post-processing."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.infer import init_to_median
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy
from numpyro.util import is_prng_key

from jaxregime.bayes.distribution import WithPaths
from jaxregime.kernels.particles.base import AbstractFilter, Estimate
from jaxregime.kernels.semi_markov.spells import Path
from jaxregime.model.inference import DEFAULT_FILTER, particle_filter
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series

Sites = dict[str, Array]
Paths = dict[str, Path]
Model = Callable[..., Any]


class AbstractParticleKernel(MCMCKernel):
    """`filter` estimates each observed `RegimeSeries`. `step_size` is where adaptation starts."""

    sample_field = "z"
    default_fields = ("z",)

    def __init__(
        self,
        model: Model,
        filter: AbstractFilter = DEFAULT_FILTER,
        *,
        step_size: float | Float[Array, ""] = 0.1,
        init_strategy: Callable[..., Any] = init_to_median,
    ):
        if not isinstance(filter, AbstractFilter):
            raise TypeError(f"filter must be a DiscreteFilter or a BootstrapFilter; got {filter!r}.")
        self.model, self.filter, self.step_size, self.init_strategy = model, filter, step_size, init_strategy

    @abc.abstractmethod
    def _start(self, model: Model, key: PRNGKeyArray, z: Sites, num_warmup: int) -> Any: ...

    @abc.abstractmethod
    def _step(self, model: Model, state: Any) -> Any: ...

    def _filtered(self, model: Model, key: PRNGKeyArray, kept: Paths | None = None) -> WithPaths:
        def score(name: str, model: RegimeModel, series: Series) -> Estimate:
            own = jax.random.fold_in(key, len(handler.paths))
            return particle_filter(model, series, own, self.filter, None if kept is None else kept[name])

        handler = WithPaths(model, score)
        return handler

    def _estimate(
        self, model: Model, key: PRNGKeyArray, z: Sites, kept: Paths | None = None
    ) -> tuple[Float[Array, ""], Paths]:
        """The potential energy and the paths. numpyro's own potential would give every call the same key."""
        filter_key, model_key = jax.random.split(key)
        handler = self._filtered(model, filter_key, kept)
        return potential_energy(handlers.seed(handler, model_key), (), {}, z), handler.paths

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: tuple, model_kwargs: dict
    ) -> Any:
        model = functools.partial(self.model, *model_args, **(model_kwargs or {}))
        if init_params is None:
            init_params = initialize_model(
                rng_key,
                lambda: self._filtered(model, jax.random.key(0))(),
                init_strategy=self.init_strategy,
                validate_grad=False,
            ).param_info.z

        def start(key: PRNGKeyArray, z: Sites) -> Any:
            return self._start(model, jax.random.fold_in(key, 2), z, num_warmup)

        return (start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)

    def sample(self, state: Any, model_args: tuple, model_kwargs: dict) -> Any:
        step = functools.partial(
            self._step, functools.partial(self.model, *model_args, **(model_kwargs or {}))
        )
        return (step if is_prng_key(state.rng_key) else jax.vmap(step))(state)

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict) -> Callable[[Sites], Sites]:
        def seeded(*args: Any, **kwargs: Any) -> Any:
            return handlers.seed(self.model, 0)(*args, **kwargs)

        return functools.partial(constrain_fn, seeded, model_args, model_kwargs, return_deterministic=True)
