"""The paper's two studies at small size. docs/studies.md has them in full."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxregime as jxr
from jaxregime.studies.synthetic import MODELS, TRUTH, synthetic_study

pytestmark = pytest.mark.slow


def run(script, *arguments):
    path = Path(__file__).parents[1] / "scripts" / script
    return subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True, check=False)


def test_table_1_at_its_quick_setting():
    result = run("table1.py", "--quick")
    assert result.returncode == 0, result.stderr
    means = re.search(r"^all(.*)", result.stdout, re.MULTILINE)[1]
    hmm, sdo, multi, gbn, truth = map(float, re.findall(r"(-[\d.]+) \(", means))
    assert hmm < min(sdo, multi) < max(sdo, multi) < gbn < truth
    assert "-1475.4" in result.stdout


def test_table_2_on_the_example_shares():
    result = run("table2.py", "--most-regimes", "2", "--cost", "0.001")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^(AAPL|IBM|MSFT|mean)( +-?[\d.]+ \[.*?\]){6}$", result.stdout, re.MULTILINE)) == 4
    assert re.search(r"less buy and hold: .*, so noise", result.stdout)


def test_table_2_names_a_file_that_it_cannot_use(tmp_path):
    (tmp_path / "X.csv").write_text("Date,Close\n2020-01-02,1\n2020-01-03,0\n")
    result = run("table2.py", tmp_path)
    assert result.returncode == 1
    assert result.stderr.strip().startswith("X.csv: Column 'Close' holds 0.0 at row 2020-01-03")


@pytest.mark.parametrize(
    "design", [{}, {"concentration": 0.3}, {"variables": 6}], ids=["fresh seeds", "sharper", "six variables"]
)
def test_pooling_gains_beyond_table_1(design, full):
    if design and not full:
        pytest.skip("the other designs run with --full")
    spec = MODELS["GBN-HMM"] if full else jxr.gbn_hmm(4, z="z")
    pooled, apart = (
        synthetic_study(6, models={"GBN-HMM": spec}, seed=1, prior=prior, **design).scores
        for prior in (jxr.Prior(), jxr.Prior(pooling=0.0))
    )
    gain = (pooled - apart)["GBN-HMM"]
    behind = [round(float((scores[TRUTH] - scores["GBN-HMM"]).mean()), 1) for scores in (pooled, apart)]
    print(f"behind, pooled and not: {behind}; gain {gain.mean():.1f} ({gain.sem():.1f})")
    assert gain.mean() > 2 * gain.sem()
