"""Time jaxregime beside its peers, through public calls. docs/performance.md says what to install."""

import argparse
import importlib
import os
import re
import secrets
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import growth, matrix, report
from benchmarks.processes import in_new_process

OURS = ("array", "labelled")
PACKAGES = (
    "jax",
    "dynamax",
    "numpyro",
    "hmmlearn",
    "pgmpy",
    "gaussian-hsmm",
    "particles",
    "statsmodels",
    "pomegranate",
)


def platform():
    import jax

    return jax.default_backend(), jax.devices()[0].device_kind


def machine(device, packages):
    if device == "cpu":
        info = Path("/proc/cpuinfo").read_text()
        name, vectors = re.search("model name.*: (.*)", info), re.search("avx512f", info)
        device = f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else 'a CPU'}, "
        device += "with AVX-512" if vectors else "without AVX-512"
    return f"{device}; Python {sys.version.split()[0]}, {', '.join(f'{x} {version(x)}' for x in packages)}."


def selected(parts, name):
    return not parts or any(part in name for part in parts)


def measure_rows(module, parts):
    module, _, group = module.partition(":")
    if group == "MIXTURES":  # with fewer threads, JAX 0.10 can hang in a batched call to LAPACK
        os.environ.setdefault("PJRT_NPROC", "4")
    rows = getattr(importlib.import_module(f"benchmarks.{module}"), group or "ROWS")
    return [(name, unit, target, measure()) for name, unit, target, measure in rows if selected(parts, name)]


def target_table(modules, parts):
    yield ["work", "unit", "array level", "labelled level", "peers", "target"]
    for module in modules:
        for name, unit, target, times in in_new_process(measure_rows, module, parts):
            peers = {peer: time for peer, time in times.items() if peer not in OURS}
            ours = [
                report.figure(times[level]) + report.ratio(min(peers.values()) / times[level], target)
                if level in times
                else ""
                for level in OURS
            ]
            listed = ", ".join(f"{peer} {report.figure(time)}" for peer, time in peers.items())
            yield [name, unit, *ours, listed, f"{target}x" if target else ""]


def cost_table():
    from benchmarks import semi_markov

    return list(semi_markov.cost_table())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help='parts of the names of rows, or "growth", "matrix" or "cost"'
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="for the matrix's sizes")
    parser.add_argument("--write", action="store_true", help="put the figures of a whole run in the docs")
    options = parser.parse_args()
    if (parts := options.parts) and options.write:
        parser.error("--write takes a whole run")

    backend, device = in_new_process(platform)
    header = machine(device, PACKAGES if backend == "cpu" else PACKAGES[:2])
    print(header, end="\n\n")
    if backend != "cpu":
        sections = {"gpu": f"{header}\n\n{report.markdown(target_table(['accelerator'], parts))}"}
    else:
        modules = ["markov", "semi_markov", "families:MIXTURES", "families", "unknown"]
        sections = {"machine": header, "targets": report.markdown(target_table(modules, parts))}
        if selected(parts, "growth"):
            sections["growth"] = report.markdown(growth.table())
        if selected(parts, "cost"):
            sections["cost"] = report.markdown(in_new_process(cost_table))
        rows = matrix.table(lambda name: selected(parts, f"matrix: {name}"), options.seed)
        print(drawn := f"The sizes are those of `--seed {options.seed}`.", end="\n\n")
        sections["matrix"] = f"{drawn}\n\n{report.markdown(rows)}"
    if options.write:
        report.write(sections)


if __name__ == "__main__":
    main()
