"""Time jaxregime beside its peers, after compilation, through public calls.

Usage: python scripts/benchmark.py [part of a row's name, or "cost" ...].
On a GPU it times the rows for a GPU. docs/performance.md says what to install.
"""

import logging
import sys
import warnings
from importlib.metadata import version

import jax
from benchmarks import accelerator, families, markov, semi_markov, unknown

OURS = ("array", "labelled")
PACKAGES = ("jax", "dynamax", "numpyro", "hmmlearn", "pgmpy", "gaussian-hsmm", "particles", "statsmodels")


def figure(time):
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def main(wanted):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    on_cpu = jax.default_backend() == "cpu"
    rows = markov.ROWS + semi_markov.ROWS + families.ROWS + unknown.ROWS if on_cpu else accelerator.ROWS
    packages = ", ".join(f"{name} {version(name)}" for name in (PACKAGES if on_cpu else PACKAGES[:2]))
    print(f"{jax.devices()[0].device_kind}; {packages}\n")
    print("| work | unit | array level | labelled level | peers | target |\n|---|---|---|---|---|---|")
    for name, unit, target, measure in rows:
        if wanted and not any(part in name for part in wanted):
            continue
        times = measure()
        peers = {peer: time for peer, time in times.items() if peer not in OURS}
        fastest = min(peers.values())
        ours = (
            f"{figure(times[level])} ({fastest / times[level]:.1f}x)" if level in times else ""
            for level in OURS
        )
        listed = ", ".join(f"{peer} {figure(time)}" for peer, time in peers.items())
        wished = f"{target}x" if target else ""
        print(f"| {name} | {unit} | {' | '.join(ours)} | {listed} | {wished} |", flush=True)
    if on_cpu and (not wanted or "cost" in wanted):
        semi_markov.print_costs()


if __name__ == "__main__":
    main(sys.argv[1:])
