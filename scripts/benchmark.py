"""Time jaxregime beside its peers, after compilation, through public calls.

Usage: python scripts/benchmark.py [part of a row's name, or "cost" ...].
docs/performance.md says what to install.
"""

import logging
import sys
import warnings
from importlib.metadata import version

import jax
from benchmarks import families, markov, semi_markov

OURS = ("array", "labelled")
PACKAGES = ("jax", "numpyro", "hmmlearn", "dynamax", "pgmpy", "gaussian-hsmm", "particles", "statsmodels")


def main(wanted):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    print(f"{jax.devices()[0].device_kind}; {packages}\n")
    print("| work | unit | array level | labelled level | peers | target |\n|---|---|---|---|---|---|")
    for name, unit, target, measure in markov.ROWS + semi_markov.ROWS + families.ROWS:
        if wanted and not any(part in name for part in wanted):
            continue
        times = measure()
        peers = {peer: time for peer, time in times.items() if peer not in OURS}
        fastest = min(peers.values())
        ours = (
            f"{times[level]:,.1f} ({fastest / times[level]:.1f}x)" if level in times else "" for level in OURS
        )
        listed = ", ".join(f"{peer} {time:,.0f}" for peer, time in peers.items())
        print(f"| {name} | {unit} | {' | '.join(ours)} | {listed} | {target}x |", flush=True)
    if not wanted or "cost" in wanted:
        semi_markov.print_costs()


if __name__ == "__main__":
    main(sys.argv[1:])
