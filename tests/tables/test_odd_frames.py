"""Whatever the frame, the end is a valid result or one of our own errors."""

import re
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxregime as jxr

NAMES = ["<b>x</b>", "$a$", "=1+1", "", " ", "regime", "é\n", 0, 1.5, ("a", 1), True, "% return of x"]
NUMBERS = {
    "float": lambda x: x,
    "float32": lambda x: np.clip(x, -1e37, 1e37).astype("float32"),
    "nullable": lambda x: pd.array(x, "Float64"),
    "object": lambda x: x.astype(object),
    "outlier": lambda x: np.where(np.arange(len(x)) == 1, 1e300, x),
    "repeats": lambda x: np.where(np.arange(len(x)) % 7, 0.5, x),
    "large integers": lambda x: 2**62 + np.argsort(x) * 2**20,
    "constant": lambda x: np.full(len(x), 0.5),
    "infinite": lambda x: np.where(x == x.max(), np.inf, x),
    "text": lambda x: x.astype(str),
    "stray word": lambda x: np.array([*x[1:], "closed"], object),
    "complex": lambda x: x * 1j,
    "timedelta": lambda x: pd.to_timedelta(np.argsort(x), "D"),
}
LEVELS = {
    "bool": lambda x: x > x.min(),
    "nullable bool": lambda x: pd.array(np.argsort(x) % 2 == 0, "boolean"),
    "uint8": lambda x: (255 * (np.argsort(x) % 2)).astype("uint8"),
    "odd text": lambda x: np.array(NAMES[:2])[np.argsort(x) % 2],
    "mixed": lambda x: np.array(["a", 1], object)[np.argsort(x) % 2],
    "unused level": lambda x: pd.Categorical(["a"] * len(x), ["a", "b"]),
    "lists": lambda x: pd.Series([[1]] * len(x)).array,
}
INDEXES = [
    pd.RangeIndex,
    lambda n: pd.date_range("2020", periods=n, tz="Asia/Tokyo")[::-1],
    lambda n: pd.period_range("2020", periods=n, freq="Q"),
    lambda n: pd.Index(["same"] * n),
]


@st.composite
def frames(draw, kinds):
    rng, rows = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([60, 30, 5, 2, 1]))
    names = draw(st.lists(st.sampled_from(NAMES), min_size=len(kinds), max_size=len(kinds), unique=True))
    columns = []
    for makers in kinds:
        scale, shift = draw(st.sampled_from([(1, 0), (1e-300, 0), (1e300, 0), (1e-6, 1e9), (1e-320, 0)]))
        cells = pd.Series(makers[draw(st.sampled_from(list(makers)))](shift + scale * rng.normal(size=rows)))
        columns.append(cells.mask(rng.random(rows) < draw(st.sampled_from([0, 0.2, 0.9]))))
    frame = pd.concat(columns, axis=1).set_axis(pd.Index(names, dtype=object, tupleize_cols=False), axis=1)
    return frame.set_axis(draw(st.sampled_from(INDEXES))(rows))


def check(frame, spec, prepared):
    try:
        frame = jxr.prepare(frame) if prepared else frame
        fit = jxr.fit(frame, spec, restarts=2, max_iter=20, progress=False)
        filtered, ahead = fit.filter(frame), fit.forecast(frame, 2)
    except ValueError as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        if Path(jxr.__file__).parent not in Path(origin.filename).parents or not origin.line.startswith(
            "raise"
        ):
            raise
        return
    assert np.isfinite(fit.log_likelihood)
    np.testing.assert_allclose(filtered.sum(axis=1, skipna=False), 1)
    assert np.isfinite(ahead.to_numpy()).all()
    assert not re.search(r"\bnan\b", fit.summary(), re.IGNORECASE)
    assert "<b>" not in fit._repr_html_()


@settings(max_examples=100)
@given(frames([NUMBERS]), st.booleans())
def test_one_odd_column(frame, prepared):
    check(frame, jxr.hmm(2), prepared)


@pytest.mark.slow
@settings(max_examples=150)
@given(frames([NUMBERS, LEVELS]), st.booleans())
def test_odd_numbers_beside_odd_levels(frame, prepared):
    check(frame, jxr.hmm(2), prepared)
