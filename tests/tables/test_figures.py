import io
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import colors, rc_context

import jaxregime as jxr
from jaxregime.plots.style import colour

NAMES = ["<b>x</b>", "$a$", "=1+1", "_\\b$^$"]


def texts(figure):
    """As drawn. Mathematics would be split into glyphs, and bad mathematics would raise."""
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(image := io.StringIO(), format="svg")
    found = re.findall(r"<text[^>]*>([^<]*)</text>", image.getvalue())
    return [text.replace("&lt;", "<").replace("&gt;", ">") for text in found]


@pytest.fixture(scope="module")
def simple():
    y = pd.Series(np.random.default_rng(0).normal(np.repeat([0, 9, 0], 100)), name="$a$")
    params = {"means": [[0], [9]], "variances": 1, "transition_probs": [[0.9, 0.1], [0.25, 0.75]]}
    return jxr.from_parameters(y, jxr.hmm(2), params), y


def test_the_shading_follows_the_regimes_in_their_colours(simple):
    fit, y = simple
    figure = fit.plot(y)
    [shading] = figure.axes[0].collections
    spans = [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in shading.get_paths()]
    assert spans == [(-0.5, 99.5), (99.5, 199.5), (199.5, 299.5)]
    np.testing.assert_allclose(shading.get_facecolor()[:, :3], [colour(0), colour(1), colour(0)])
    assert "$a$" in texts(figure)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_an_hmms_durations_are_drawn_as_geometric(simple):
    for regime, (line, leave) in enumerate(
        zip(simple[0].plot_durations().axes[0].lines, (0.1, 0.25), strict=True)
    ):
        np.testing.assert_allclose(line.get_ydata(), leave * (1 - leave) ** (line.get_xdata() - 1))
        np.testing.assert_allclose(colors.to_rgb(line.get_color()), colour(regime))


def test_a_figure_that_does_not_apply_says_why(simple):
    with pytest.raises(ValueError, match="has no networks"):
        simple[0].plot_networks()
    with pytest.raises(ValueError, match="not chosen among others"):
        simple[0].plot_scores()


@pytest.mark.slow
def test_names_stay_text_in_every_figure_and_in_a_notebook():
    rng = np.random.default_rng(0)
    level = rng.integers(2, size=200)
    cells = [rng.normal(3 * level), np.array(NAMES[:2])[level], rng.normal(size=200), level == 1]
    frame = pd.DataFrame(dict(zip(NAMES, cells, strict=True)))
    fit = jxr.fit(frame, jxr.gbn_hmm([1, 2], z="$a$"), criterion="bic", restarts=1, max_iter=5)
    for figure in (fit.plot(frame), fit.plot_networks(), fit.plot_forecast(frame, 3)):
        assert set(NAMES) <= set(texts(figure))
    assert set(NAMES[:2]) <= set(texts(fit.plot_transitions()))
    assert {NAMES[0], NAMES[2]} <= set(texts(fit.plot_residuals(frame)))
    assert "chosen" in texts(fit.plot_scores())
    assert "median" in texts(fit.plot_remaining_duration(frame))
    page = fit._repr_html_()
    assert "<b>" not in page
    assert "$a$" not in page
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<table" in page
