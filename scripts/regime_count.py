"""How often the posterior's mode is the true number of regimes, under default settings."""

import time
import warnings

import numpy as np
import pandas as pd
import typer
from tqdm import trange

import jaxregime as jxr

ROWS, MEAN_SPELL, MOST_REGIMES = 2000, 25, 6


def simulated(seed, regimes, durations, gap, degrees):
    """A spell that ends leads to any other regime with the same probability."""
    rng = np.random.default_rng(seed)
    lengths = 1 + rng.poisson(MEAN_SPELL - 1, ROWS) if durations else rng.geometric(1 / MEAN_SPELL, ROWS)
    path = np.repeat(rng.integers(1, max(regimes, 2), ROWS).cumsum() % regimes, lengths)[:ROWS]
    return gap * path + (rng.standard_t(degrees, ROWS) if degrees else rng.normal(size=ROWS))


def mode(counts):
    return np.bincount(counts.ravel()).argmax()


def main(
    sets: int = 60, durations: bool = False, gap: float = 3.0, degrees: float = 0.0, first_seed: int = 0
):
    """--gap is between neighbouring means, in units of the noise. With --degrees the noise is Student-t."""
    warnings.simplefilter("ignore")
    spec, results = (jxr.hsmm if durations else jxr.hmm)("unknown"), []
    for number in trange(sets, leave=False):
        true, began = 1 + number % MOST_REGIMES, time.perf_counter()
        values = simulated(first_seed + number, true, durations, gap, degrees)
        counts = jxr.posterior(values, spec, progress=False).draws["regime_count"]
        # Chains start in turn with one regime and with all that the truncation allows.
        agree = mode(counts[::2]) == mode(counts[1::2])
        results.append((true, mode(counts), (counts == true).mean(), agree, time.perf_counter() - began))
    table = pd.DataFrame(results, columns=["true", "mode", "probability", "agree", "seconds"])
    print(pd.crosstab(table["true"], table["mode"]))
    print(f"The mode is right in {(table['mode'] == table['true']).sum()} of {sets}.")
    print(f"The true number has a mean probability of {table['probability'].mean():.2f}.")
    print(f"Chains from few and from many regimes agree in {table['agree'].sum()} of {sets}.")
    print(f"A posterior takes {table['seconds'].median():.1f} seconds.")


if __name__ == "__main__":
    typer.run(main)
