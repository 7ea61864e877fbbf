import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxregime as jxr
from jaxregime.graphs.dag import uniform_dag
from jaxregime.studies.synthetic import SyntheticStudy


@pytest.mark.slow
def test_all_543_graphs_on_four_nodes_are_equally_likely():
    graphs = jax.jit(jax.vmap(lambda key: uniform_dag(key, 4)))(jax.random.split(jax.random.key(0), 8000))
    distinct, counts = np.unique(np.asarray(graphs), axis=0, return_counts=True)
    assert len(distinct) == 543
    assert not np.linalg.matrix_power(distinct, 4).any()
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.slow
def test_a_batch_of_samples_follows_the_papers_recipe():
    powers = np.repeat([0.6, 0.9], 30)
    batch = jax.device_get(jax.vmap(jxr.synthetic_sample)(jax.random.split(jax.random.key(0), 60), powers))
    sizes, levels = batch.model.emission.cardinalities, batch.series.levels
    assert levels.shape == (60, 1000, 4)
    assert (set(sizes[:, 0]), set(sizes[:, 1:].ravel())) == ({4}, {2, 3, 4, 5})
    assert (levels < sizes[:, None]).all()

    z, now, following = levels[:, :-1, 0], batch.regimes[:, :-1], batch.regimes[:, 1:]
    assert not batch.regimes[:, 0].any()
    assert ((following == z) | (following == now)).all()
    for power in (0.6, 0.9):
        assert (following == z)[(z != now) & (powers == power)[:, None]].mean() == pytest.approx(
            power, abs=0.015
        )

    counts = batch.model.emission.counts[:, :, 0, 0, :4].reshape(-1, 4)
    assert stats.kstest(counts[:, 0] / counts.sum(axis=1), stats.beta(1, 3).cdf).pvalue > 0.001
    frame = jax.tree.map(lambda leaf: leaf[0], batch).to_frame()
    assert {name: len(frame[name].cat.categories) for name in frame} == dict(
        zip(["z", "x1", "x2", "x3"], sizes[0], strict=True)
    )


def test_leads_are_paired_by_sample():
    index = pd.MultiIndex.from_product([[0.6, 0.9], [0, 1]], names=["power", "sample"])
    scores = pd.DataFrame({"HMM": [-100, -200, -300, -500], "GBN-HMM": [-99, -197, -290, -484]}, index)
    study = SyntheticStudy(scores, scores * 0 + 4)
    np.testing.assert_allclose(study.leads["mean", "HMM"], [2, 13, 7.5])
    np.testing.assert_allclose(study.leads["standard_error", "HMM"], [1, 3, np.sqrt(10) / 2])
    np.testing.assert_allclose(study.means["standard_error", "HMM"][:2], [50, 100])
    assert "7.5 (1.6)" in study.summary()
