import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxregime as jxr
from jaxregime.tables.rows import arrange
from jaxregime.tables.schema import learn_schema
from tests.examples import dated, two_means, two_networks

FRAME = two_means()


@pytest.fixture(scope="module")
def fit():
    return jxr.fit(FRAME, jxr.hmm(2))


def column_of(cells, spec=None):
    return learn_schema(arrange(pd.DataFrame({"c": cells})), spec or jxr.hmm(2), None).columns[0]


@pytest.mark.parametrize("spec", [jxr.hmm(2), jxr.gbn_hmm(2, z="c")], ids=["hmm", "gbn"])
@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        ([0, 1, 1, 0], (0, 1)),
        ([0, 1, np.nan, 0], (0, 1)),
        (pd.array([0, 1, None, 0], "Int64"), (0, 1)),
        ([True, None, True], (False, True)),
        (["up", "down", None], ("down", "up")),
        (pd.Categorical(["b"], ["b", "a"]), ("b", "a")),
        ([5, 5, 5], (5,)),
        (range(10), tuple(range(10))),
    ],
)
def test_categorical_columns(cells, levels, spec):
    assert column_of(cells, spec).levels == levels


def test_other_numbers_are_gaussian_unless_the_user_says():
    assert column_of(range(11)).family == column_of([0.5, 1]).family == "gaussian"
    assert column_of([0, 1], jxr.hmm(2, emission="diagonal_gaussian")).family == "diagonal_gaussian"
    assert len(column_of(range(11), jxr.hmm(2, emission={"c": "categorical"})).levels) == 11


@pytest.mark.parametrize(
    ("rule", "cuts"),
    [("sd", [1.5 - (5 / 3) ** 0.5, 1.5, 1.5 + (5 / 3) ** 0.5]), (3, [1, 2]), ([2, 0], [0, 2])],
)
def test_cut_rules(rule, cuts):
    np.testing.assert_allclose(column_of([0, 1, 2, 3, np.nan], jxr.hmm(2, cuts={"c": rule})).cuts, cuts)


def test_cuts_come_from_the_training_rows_and_hold_their_upper_end():
    fit = jxr.fit(FRAME, jxr.multi_hmm(2, cuts={"x": [0], "y": 2}))
    median = FRAME["y"].median()
    later = pd.DataFrame({"x": [0, 1e-9, np.nan], "y": [median, median + 50, median + 99]})
    assert fit.encode(later).levels.tolist() == [[0, 0], [1, 1], [-1, 1]]


@pytest.mark.slow
def test_a_declared_level_gets_mass_and_any_other_is_named():
    seen = np.random.default_rng(0).choice([0, 1, 3], 60)
    declared = dated({"c": pd.Categorical(seen, [0, 1, 2, 3])})
    fit = jxr.fit(declared, jxr.hmm(2))
    assert np.log(1e-3) < fit.score(dated({"c": [2]})) < np.log(0.1)
    for level in (7, -1):
        with pytest.raises(ValueError, match=f"Column 'c' holds {level} at row 2020-01-02"):
            fit.score(dated({"c": [0, level]}))
    with pytest.raises(ValueError, match="holds 2 at row 0"):
        jxr.fit(pd.DataFrame({"c": seen}), jxr.hmm(2)).score(pd.DataFrame({"c": [2]}))

    unsmoothed, impossible = jxr.fit(declared, jxr.hmm(2), prior=None), dated({"c": [0, 2, 1]})
    assert unsmoothed.score(impossible) == -np.inf
    for method in (unsmoothed.filter, unsmoothed.smooth, unsmoothed.viterbi, unsmoothed.forecast):
        with pytest.raises(ValueError, match="row 2020-01-02 a probability of zero"):
            method(impossible)


def test_columns_are_matched_by_name(fit):
    assert fit.filter(FRAME[["y", "x"]].assign(note="a")).equals(fit.filter(FRAME))
    assert fit.score(FRAME.to_numpy()) == fit.score(FRAME)
    with pytest.raises(ValueError, match="no column 'y'"):
        fit.filter(FRAME[["x"]])


DATE_FORMS = {
    "index": lambda frame: frame,
    "column": lambda frame: frame.reset_index(),
    "text index": lambda frame: frame.set_axis(frame.index.strftime("%Y-%m-%d")),
    "text column": lambda frame: frame.reset_index(drop=True).assign(day=frame.index.strftime("%Y-%m-%d")),
    "periods": lambda frame: frame.to_period("D"),
    "date objects": lambda frame: frame.set_axis(frame.index.date),
    "zoned": lambda frame: frame.tz_localize("Asia/Tokyo"),
}


@given(st.sampled_from(sorted(DATE_FORMS)), st.permutations(range(40)))
def test_rows_are_read_in_date_order(fit, form, order):
    expected = fit.filter(FRAME.iloc[:40])
    found = fit.filter(DATE_FORMS[form](FRAME.iloc[order]))
    np.testing.assert_array_equal(found, expected)
    assert [str(label)[:10] for label in found.index] == expected.index.strftime("%Y-%m-%d").tolist()


def test_newest_first_gives_the_same_fit_and_leaves_the_data_alone(fit):
    backwards = FRAME.iloc[::-1].copy()
    assert jxr.fit(backwards, jxr.hmm(2)).log_likelihood == fit.log_likelihood
    assert backwards.equals(FRAME.iloc[::-1])


def with_cell(value):
    frame = FRAME.astype(object if isinstance(value, str) else float)
    frame.iloc[4, 1] = value
    return frame


@pytest.mark.parametrize(
    ("data", "spec", "message"),
    [
        (FRAME.iloc[:0], jxr.hmm(2), "no rows"),
        (FRAME[[]], jxr.hmm(2), "no columns"),
        (FRAME.assign(y=np.nan), jxr.hmm(2), "'y' has no values"),
        (FRAME.assign(y=2.5), jxr.hmm(2), "'y' is constant"),
        (with_cell(np.inf), jxr.hmm(2), "'y' holds inf at row 2020-01-05"),
        (with_cell("oops"), jxr.hmm(2), "'y' holds 'oops' at row 2020-01-05"),
        (FRAME.astype(str), jxr.hmm(2), "'x' holds numbers as text"),
        (FRAME.assign(id=[f"r{i}" for i in range(300)]), jxr.hmm(2), "'id' has different text in every row"),
        (FRAME.iloc[:3], jxr.hmm(4), r"more regimes \(4\) than rows \(3\)"),
        (FRAME.iloc[[0, 1, 2, 1]], jxr.hmm(2), "2020-01-02 occurs more than once"),
        (FRAME.set_axis(FRAME.index.where(np.arange(300) != 7)), jxr.hmm(2), "position 7 has no date"),
        (FRAME.set_axis(FRAME.index.strftime("%d/%m/%Y")), jxr.hmm(2), "dates as text"),
        (FRAME.set_axis(["x", "x"], axis=1), jxr.hmm(2), "More than one column is named 'x'"),
        (np.zeros((3, 3, 3)), jxr.hmm(2), "shape"),
        (FRAME, jxr.sdo_hmm(2, z="w"), "no column 'w'"),
        (FRAME, jxr.sdo_hmm(2, z="x", emission={"x": "student_t"}), "'x' is Z, so it must be normal"),
        (FRAME, jxr.hmm(2, cuts={"x": 0}), "cuts of column 'x'"),
        (
            FRAME,
            jxr.multi_hmm(
                2, cuts=200, max_parents=1, search="exact", emission={"y": "gaussian"}, required=[("x", "y")]
            ),
            "'y' has a family of its own",
        ),
        (two_networks(), jxr.multi_hmm(2, required=[("a", "b"), ("b", "a")]), "cycle"),
        (two_networks(), jxr.multi_hmm(2, required=[("a", "b")], forbidden=[("a", "b")]), "both required"),
        (two_networks(), jxr.multi_hmm(2, required=[("a", "b")], max_parents=0), "max_parents is 0"),
        (FRAME.assign(w=FRAME["x"]), jxr.multi_hmm(2, cuts=200, max_parents=2), "limit of 20,000,000 cells"),
        (np.eye(12), jxr.multi_hmm(2, search="exact"), "search='greedy'"),
    ],
)
def test_bad_input_is_named(data, spec, message):
    with pytest.raises(ValueError, match=message):
        jxr.fit(data, spec)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jxr.hmm(0),
        lambda: jxr.hmm(2.5),
        lambda: jxr.hmm([]),
        lambda: jxr.hmm(range(1, 10**12)),
        lambda: jxr.hmm(2, emission="gausian"),
        lambda: jxr.hmm(2, initial=[1, 0, 0]),
        lambda: jxr.multi_hmm(2, required=("a", "b")),
        lambda: jxr.fit(FRAME, jxr.hmm(2), method="adam"),
        lambda: jxr.fit(FRAME, jxr.hmm(2), restarts=0),
    ],
)
def test_bad_options_show_what_was_given(call):
    with pytest.raises(ValueError, match=r"got |Unknown emission 'gausian'"):
        call()


@pytest.mark.parametrize(
    ("data", "spec"),
    [
        (FRAME.iloc[:2], jxr.hmm(range(1, 4))),
        (FRAME.assign(y=2 * FRAME["x"]), jxr.hmm(2)),
        (two_networks(rows=50).assign(b=7), jxr.gbn_hmm(2, z="b")),
        (two_networks(rows=50)[["a"]], jxr.gbn_hmm(2, z="a")),
        (np.ones((20, 2)), jxr.multi_hmm(2)),
    ],
    ids=["two rows", "collinear", "constant Z", "one node", "all constant"],
)
def test_awkward_input_gets_a_sound_fit(data, spec):
    fit = jxr.fit(data, spec, restarts=2)
    assert np.isfinite(fit.log_likelihood)
    np.testing.assert_allclose(fit.forecast(data, steps=2)["regime"].sum(axis=1), 1)
    assert fit.spec.name in fit.summary()
