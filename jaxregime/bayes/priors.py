"""A numpyro site for each parameter of a model, with a weak prior that follows from its support."""

from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int
from numpyro import distributions as dist

from jaxregime.kernels.arithmetic import contract, normalise
from jaxregime.kernels.factors import factorise
from jaxregime.model.parameters import parameters, supports, with_parameters
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts import supports as kinds
from jaxregime.parts.conjugate import MEAN_SD, VARIANCE_FLOOR
from jaxregime.parts.prior import noise_scale
from jaxregime.parts.series import Series, Units

_noise_scale = jax.jit(noise_scale)
_LOG_SD = 3.0


class _Site(eqx.Module):
    """A site that is the parameter itself. The subclasses hold a part or a function of it."""

    name: str = eqx.field(static=True)
    parameter: str = eqx.field(static=True)
    prior: Any

    def read(self, parameter: Array) -> Array:
        return parameter

    def write(self, parameter: Array, value: Array) -> Array:
        return value


class _Scores(_Site):
    support: kinds.AbstractScored

    def read(self, parameter: Array) -> Array:
        return self.support.unconstrain(parameter)

    def write(self, parameter: Array, value: Array) -> Array:
        return self.support.constrain(value, parameter)


class _Rows(_Site):
    cells: Int[Array, "rows allowed"]

    def read(self, parameter: Array) -> Array:
        return normalise(parameter.ravel()[self.cells])

    def write(self, parameter: Array, value: Array) -> Array:
        return parameter.ravel().at[self.cells].set(value).reshape(parameter.shape)


class _Variances(_Site):
    def read(self, parameter: Array) -> Array:
        return jnp.diagonal(parameter, axis1=1, axis2=2)

    def write(self, parameter: Array, value: Array) -> Array:
        stretch = jnp.sqrt(value / self.read(parameter))
        return parameter * stretch[:, None] * stretch[..., None]


class _Correlations(_Site):
    def read(self, parameter: Array) -> Array:
        factor = factorise(parameter).root
        return factor / jnp.linalg.norm(factor, axis=-1, keepdims=True)

    def write(self, parameter: Array, value: Array) -> Array:
        return contract("kij,klj->kil", value, value)


class _Some(_Site):
    """Another site, for those of the parameter's numbers or matrices that are free."""

    inner: _Site
    cells: tuple[Int[Array, " free"], ...]

    def read(self, parameter: Array) -> Array:
        return self.inner.read(parameter[self.cells])

    def write(self, parameter: Array, value: Array) -> Array:
        return parameter.at[self.cells].set(self.inner.write(parameter[self.cells], value))


def _free_cells(support: kinds.AbstractSupport, value: Any) -> Any:
    """None where a site holds the whole parameter."""
    if isinstance(support.kind, kinds.Simplex | kinds.Contrasts | kinds.SmoothProbabilities):
        return None
    matrices = isinstance(support.kind, kinds.Covariance)
    if not isinstance(support, kinds.Restricted) and not (matrices and value.ndim > 3):
        return None
    free = np.asarray(support.varies(value))
    return np.nonzero(free.any(axis=(-2, -1)) if matrices else free)


def _default_sites(
    name: str, support: kinds.AbstractSupport, value: Any, centre: Any, scale: Any, noise: Any
) -> Iterator[_Site]:
    """`centre` and `scale` are what a standardised 0 and 1 are in the parameter's units, and `noise` too."""
    match support.kind:
        case kinds.AbstractScored() as support:
            shape = jax.eval_shape(support.unconstrain, value).shape
            yield _Scores(f"{name}_scores", name, dist.Normal(np.zeros(shape, value.dtype), 1.0), support)
        case kinds.Real():
            yield _Site(name, name, dist.Normal(centre, MEAN_SD * scale))
        case kinds.Positive() if not name.startswith("variances"):
            yield _Site(name, name, dist.LogNormal(np.log(scale), _LOG_SD))
        case kinds.Positive():
            yield _Site(name, name, dist.InverseGamma(1.0, VARIANCE_FLOOR * noise))
        case kinds.Covariance():
            if (columns := value.shape[-1]) > 1:
                lkj = dist.LKJCholesky(columns, np.ones(len(value), value.dtype))
                yield _Correlations(f"{name}_correlation_factor", name, lkj)
            floor = VARIANCE_FLOOR * np.diagonal(noise, axis1=1, axis2=2)
            yield _Variances(f"{name}_diagonal", name, dist.InverseGamma(1.0, floor))
        case kinds.Simplex():
            allowed = np.asarray(support.varies(value)).reshape(-1, value.shape[-1])
            sizes = [size for size in np.unique(allowed.sum(axis=1)) if size > 1]
            for size in sizes:
                cells: Any = np.flatnonzero(allowed & (allowed.sum(axis=1) == size)[:, None]).reshape(
                    -1, size
                )
                flat = dist.Dirichlet(np.ones(cells.shape, value.dtype))
                yield _Rows(name if len(sizes) == 1 else f"{name}_of_{size}", name, flat, cells)


def _stand_in(support: kinds.AbstractScored, ones: np.ndarray) -> Any:
    """Any distribution with the same shape and support."""
    if isinstance(support, kinds.Interval):
        return dist.Uniform(support.low * ones, min(support.high, np.finfo(ones.dtype).max))
    kind = {kinds.LogNormal: dist.LogNormal, kinds.SmoothProbabilities: dist.Beta}.get(
        type(support), dist.Normal
    )
    return kind(ones, 1.0)


def _replaced(site: _Site, prior: Any, value: Any, shift: Any, stretch: Any) -> _Site:
    """The site with the user's prior, which is for `shift + stretch * parameter`."""
    if isinstance(site, _Scores):
        site = _Site(site.parameter, site.parameter, _stand_in(site.support, np.ones_like(value)))
    if site.parameter.startswith("intercepts") and np.any(shift != 0):
        raise ValueError(f"The prior for {site.name!r} cannot be replaced, since the columns are centred.")
    shape = site.prior.shape()
    try:
        prior = prior.expand(shape[: len(shape) - prior.event_dim])
        if prior.shape() != shape:
            raise ValueError
    except (AttributeError, ValueError) as error:
        raise ValueError(
            f"The prior for {site.name!r} must be a numpyro distribution of shape {shape}."
        ) from error
    onto = dist.biject_to(prior.support)
    extremes = (onto(jnp.full(onto.inverse_shape(shape), end)) for end in (-5.0, 5.0))
    if not all(site.prior.support(extreme).all() for extreme in extremes):
        raise ValueError(f"The prior for {site.name!r} allows values that it cannot have: {prior.support}.")
    if not isinstance(site, _Rows | _Correlations) and (np.any(shift != 0) or np.any(stretch != 1)):
        shift, stretch = site.read(shift), site.read(stretch)
        back = dist.transforms.AffineTransform(-shift / stretch, 1 / stretch, domain=prior.support)
        prior = dist.TransformedDistribution(prior, back)
    return eqx.tree_at(lambda site: site.prior, site, prior)


def _moments(cells: Array, counted: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values = np.ma.masked_array(cells, ~np.asarray(counted) | np.isnan(cells))
    return values.mean(axis=0).filled(0), np.ma.masked_equal(values.std(axis=0), 0).filled(1)


class ModelPrior(eqx.Module):
    """Priors for every parameter of `template`, scaled to `series`. Graphs and zeros stay as they are.

    `replace` maps a parameter's name to a numpyro distribution. `units` are a shift and a scale for each
    continuous column, and then for each covariate, if those distributions are for other units.
    """

    template: RegimeModel
    sites: tuple[_Site, ...]

    def __init__(
        self,
        template: RegimeModel,
        series: Series,
        replace: Mapping[str, Any] | None = None,
        units: tuple[ArrayLike, ...] | None = None,
    ):
        values, replace = parameters(template), dict(replace or {})
        valid = np.asarray(series.valid)[:, None]
        spread = Units(*_moments(series.values, series.observed & valid), *_moments(series.covariates, valid))
        same = (
            0 * spread.shift,
            0 * spread.scale + 1,
            0 * spread.covariate_shift,
            0 * spread.covariate_scale + 1,
        )
        users = Units(*map(np.asarray, units or ()), *same[len(units or ()) :])

        def converted(fill: float, units: Units) -> dict[str, Any]:
            filled = with_parameters(
                template, {name: np.full(x.shape, fill, x.dtype) for name, x in values.items()}
            )
            return {
                name: np.asarray(x, values[name].dtype)
                for name, x in parameters(filled.in_units(units)).items()
            }

        noise = spread.unshifted._replace(scale=np.asarray(_noise_scale(series)))
        scales = [converted(0, spread), converted(1, spread.unshifted), converted(1, noise)]
        scales += [converted(0, users), converted(1, users.unshifted)]
        sites, names = [], []
        for name, support in supports(template).items():
            cells = _free_cells(support, values[name])
            value, *own = (np.asarray(each[name])[cells or ...] for each in (values, *scales))
            for site in _default_sites(name, support, value, *own[:3]) if value.size else ():
                names.append(name if isinstance(site, _Scores) else site.name)
                if names[-1] in replace:
                    site = _replaced(site, replace[names[-1]], value, *own[3:])
                sites.append(site if cells is None else _Some(site.name, name, site.prior, site, cells))
        if unknown := [name for name in replace if name not in names]:
            raise ValueError(
                f"There is no prior for {unknown[0]!r} to replace. There are {', '.join(names)}."
            )
        self.template, self.sites = with_parameters(template, values), tuple(sites)

    def model(self, draws: Mapping[str, Array]) -> RegimeModel:
        """The model for one draw of the sites."""
        values = {name: jnp.asarray(value) for name, value in parameters(self.template).items()}
        for site in self.sites:
            values[site.parameter] = site.write(values[site.parameter], draws[site.name])
        model = with_parameters(self.template, values)
        return kinds.imposed(model, self.template) if model.fixed or model.tied else model

    def sample(self) -> RegimeModel:
        """Declare the sites, within a numpyro model."""
        return self.model(
            {site.name: numpyro.sample(site.name, site.prior.to_event()) for site in self.sites}
        )

    def values(self, model: RegimeModel | None = None) -> dict[str, Float[Array, "..."]]:
        """The value at each site of a model, by default the template, as `init_to_value` takes them."""
        values = parameters(self.template if model is None else model)
        return {site.name: site.read(jnp.asarray(values[site.parameter])) for site in self.sites}
