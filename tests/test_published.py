"""Figures that other programs published, on data that `JAXREGIME_DATA` points to."""

import numpy as np
import pandas as pd

import jaxregime as jxr


def test_seqhmm_life_courses(data_folder, x64):
    """2,000 series of three categorical columns, under a left-to-right model with five regimes."""
    lives = pd.read_csv(data_folder / "classic/biofam3c.csv")
    published = pd.read_csv(data_folder / "classic/biofam3c_seqhmm_fit.csv").groupby("table")
    probs, levels = np.zeros((5, 3, 3)), []
    for position, name in enumerate(["married", "children", "left"]):
        table = published.get_group(name).pivot(index="state", columns="outcome", values="prob")
        probs[:, position, : table.shape[1]] = table
        levels.append(table.columns.get_indexer(lives[name]))
    model = jxr.RegimeModel(
        jxr.FreeStart(published.get_group("initial")["prob"].to_numpy()),
        jxr.ConstantTransition(published.get_group("transition")["prob"].to_numpy().reshape(5, 5)),
        jxr.Categorical(probs, [3, 2, 2]),
    )
    series = jxr.make_series(
        model, levels=np.stack(levels, axis=1), first=~lives["id"].duplicated().to_numpy()
    )
    np.testing.assert_allclose(jxr.log_likelihood(model, series), -14245.0023, atol=1e-3)
    np.testing.assert_allclose(jxr.em(model, series, prior=None).log_likelihood, -14245.0023, atol=1e-3)
