import jax
import numpy as np
import pandas as pd
import pytest

import jaxregime as jxr
from jaxregime.studies.generator import Sample, random_gbn_hmm
from jaxregime.tables.candidates import list_candidates
from jaxregime.tables.rows import arrange
from tests.examples import KINDS, two_means, two_networks


def offered(frame, specs):
    return list_candidates(arrange(frame), specs, None)


@pytest.mark.slow
def test_a_list_of_specs_is_chosen_from(tmp_path):
    frame = two_networks()
    fit = jxr.fit(frame, [jxr.multi_hmm(range(1, 4)), jxr.hmm(range(1, 4))])
    assert (fit.spec.name, fit.regimes) == ("MULTI-HMM", 2)
    assert fit.selection["chosen"].idxmax() == ("MULTI-HMM", 2)
    assert fit.selection.loc["HMM", "parameters"].tolist() == [3, 8, 15]
    alone = jxr.fit(frame, jxr.multi_hmm(range(1, 4)))
    np.testing.assert_array_equal(fit.selection.loc["MULTI-HMM", "held_out"], alone.selection["held_out"])
    assert fit.log_likelihood == alone.log_likelihood
    fit.save(tmp_path / "fit")
    assert jxr.load(tmp_path / "fit").summary() == fit.summary()


@pytest.mark.parametrize("criterion", ["cv", "bic"])
@pytest.mark.slow
def test_z_is_found_where_there_is_one(criterion, compilations):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (380, 3)), columns=["a", "b", "c"])
    led = frame.assign(x=rng.normal(4 * frame["b"].shift(fill_value=0)))
    unled = frame.assign(x=two_means(rows=380)["x"].to_numpy())
    fits = jxr.fit_many([led, unled], jxr.sdo_hmm(2, z="auto", cuts=4), criterion=criterion)
    assert [(fit.spec.name, fit.spec.z) for fit in fits] == [("SDO-HMM", "b"), ("HMM", None)]
    assert fits[0].selection.index.levels[0].tolist() == [
        "HMM",
        "SDO-HMM, z=a",
        "SDO-HMM, z=b",
        "SDO-HMM, z=c",
        "SDO-HMM, z=x",
    ]
    assert fits[0].transitions.index.names == ["b", "from"]
    assert sum("climb" in name for name in compilations) <= 3  # no Z, and Zs of two and four levels


def test_each_model_is_offered_once():
    labels = [each.label for each in offered(two_networks()[["a", "b"]], jxr.four_models(2, z="auto"))]
    assert labels == ["HMM", "SDO-HMM, z=a", "SDO-HMM, z=b", "MULTI-HMM", "GBN-HMM, z=a", "GBN-HMM, z=b"]
    [only] = offered(two_networks().rename(columns={"a": "auto"}), [jxr.sdo_hmm(2, z="auto")])
    assert only.spec.z == "auto"


def test_a_density_is_never_compared_with_a_mass():
    frame, network = two_means(), jxr.multi_hmm(2, cuts="sd")
    plain, other = offered(frame, [jxr.hmm(2), network])
    assert plain.schema == other.schema
    for rival in (jxr.hmm(2, emission="gaussian"), jxr.hmm(2, cuts=3)):
        with pytest.raises(ValueError, match="treat column 'x' differently"):
            jxr.fit(frame, [rival, network])
    densities = offered(frame, [jxr.hmm(2), jxr.hmm(2, emission="diagonal_gaussian")])
    assert [each.label for each in densities] == ["HMM", "HMM (2)"]
    with pytest.raises(ValueError, match="treat column 'x' differently"):
        jxr.fit(frame.abs().round(), [jxr.hmm(2, emission=family) for family in ("gaussian", "poisson")])
    assert [each.spec.z for each in offered(frame, [jxr.sdo_hmm(2, z="auto")])] == [None, "x", "y"]
    with pytest.raises(ValueError, match="z='auto' needs a normal column"):
        jxr.fit(frame, jxr.sdo_hmm(2, z="auto", emission="student_t"))


def drawn_from(kind, seed):
    """The paper's generator, less its edges, its Z, or both. docs/accuracy.md states the design."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    model_key, row_key = jax.random.split(jax.random.key(rng.integers(2**31)))
    model = jax.jit(random_gbn_hmm)(model_key, rng.choice([0.6, 0.7, 0.8, 0.9]))
    if kind in ("hmm", "sdo"):
        model = model.replace(emission=model.emission.replace(adjacency=np.zeros((4, 4, 4), bool)))
    if kind in ("hmm", "multi"):
        moves = 0.8 * np.eye(4) + 0.2 * rng.dirichlet(np.ones(4), 4)
        model = model.replace(transition=jxr.ConstantTransition(moves))
    frame = Sample(model, *jxr.simulate(model, row_key, 5000)).to_frame()
    return frame[rng.permutation(frame.columns)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_generating_model_and_its_z_are_found(kind, full):
    with jax.enable_x64(True):
        frames = [drawn_from(kind, seed) for seed in range(10 if full else 1)]
    fits = jxr.fit_many(frames, jxr.four_models(range(3, 6) if full else 4, z="auto"), progress=False)
    found = [(len(fit.edges) > 0, fit.spec.z) for fit in fits]
    print([(*each, fit.regimes) for each, fit in zip(found, fits, strict=True)])
    assert found.count((kind in ("multi", "gbn"), "z" if kind in ("sdo", "gbn") else None)) >= 0.9 * len(fits)
