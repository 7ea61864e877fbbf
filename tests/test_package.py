import ast
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxregime
from jaxregime.cli import app
from jaxregime.studies.demo import apple_prices

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = [
    "kernels",
    "graphs",
    "parts",
    "model",
    "learn",
    "bayes",
    "plots",
    "tables",
    "studies",
    "testing",
    "commands",
    "cli",
]


def test_each_layer_imports_only_from_those_above_it():
    for path in (ROOT / "jaxregime").rglob("*.py"):
        layer = Path(path.relative_to(ROOT).parts[1]).stem
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                layer != "__init__"
                and isinstance(node, ast.ImportFrom)
                and node.module.startswith("jaxregime.")
            ):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), path


def test_importing_changes_no_setting():
    code = (
        "import os, jax; before = dict(jax.config.values), dict(os.environ); import jaxregime.bayes; "
        "assert all(jax.config.values[k] == v for k, v in before[0].items()); "
        "assert dict(os.environ) == before[1]"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.mark.slow
def test_the_demo():
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0
    assert re.search(r"regime 0: \w+ -[->] \w+", result.stdout)
    assert "Transitions, by the level of macd" in result.stdout
    scores = dict(re.findall(r"^([A-Z-]*HMM) +\d+ +(-[\d.]+)", result.stdout, re.MULTILINE))
    assert set(scores) == {"HMM", "SDO-HMM", "MULTI-HMM", "GBN-HMM"}
    assert float(scores["GBN-HMM"]) > float(scores["HMM"])
    assert re.search(r"^2013-03-01( +[01]\.\d+)+$", result.stdout, re.MULTILINE)
    assert sum(map(float, re.findall(r"P\(macd .*\) = ([\d.]+)", result.stdout))) == pytest.approx(
        1, abs=0.002
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_in_the_manual_runs(page, tmp_path):
    """Its Python and its `jaxregime` commands, in one process. A download stands in for the reader's file."""
    apple_prices().rename("Adj Close").loc["2008-11":].to_csv(tmp_path / "prices.csv")
    code = ["from jaxregime.cli import app"]
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        commands = [
            shlex.split(line, comments=True)
            for line in re.findall(r"^(?:\.venv/bin/)?jaxregime (.*)", block, re.MULTILINE)
        ]
        code += (
            [block]
            if language == "python"
            else [f"assert not app({words}, standalone_mode=False)" for words in commands]
        )
    # A chain that still runs when Python exits may call a BLAS that has been unloaded, and crash.
    code.append("import jax; jax.block_until_ready(jax.live_arrays())")
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(code)], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


def test_the_manuals_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], (
                    page.name,
                    heading,
                )


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert set(jaxregime.__all__) <= listed


@pytest.mark.slow
def test_the_posters_experiment(tmp_path):
    script, figure = ROOT / "scripts" / "poster.py", tmp_path / "poster.png"
    result = subprocess.run([sys.executable, script, figure], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    right, covered = map(float, re.findall(r"on ([\d.]+)% of rows", result.stdout))
    assert right > 90
    assert covered > 75
    assert "Cautions" not in result.stdout
    assert figure.stat().st_size > 10_000


SMALLER = {
    "sp500_durations": {"DRAWS = .*": "DRAWS = 20", "draws=DRAWS": "draws=DRAWS, warmup=20"},
    "synthetic_study": {
        "SAMPLES = .*": "SAMPLES = 2",
        r"powers=\[0.8\]": "powers=[0.8], models={'HMM': jxr.hmm(2), 'GBN-HMM': jxr.gbn_hmm(2, 'z')}",
    },
    "trading_study": {"REGIMES = .*": "REGIMES = [2]", "START = .*": "START = 2007"},
    "volatility_regimes": {
        "SWEEPS = .*": "SWEEPS = 20",
        "PARTICLES = .*": "PARTICLES = 8",
        '"2016":': '"2018-07":',
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_the_notebooks_run(notebook, tmp_path):
    cells = json.loads(notebook.read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("%matplotlib inline", "")
    assert any("image/png" in shown.get("data", ()) for cell in cells for shown in cell.get("outputs", ()))
    for whole, small in SMALLER[notebook.stem].items():
        code, count = re.subn(whole, small, code)
        assert count, whole
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
