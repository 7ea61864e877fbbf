#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: install, run the tests and the benchmark, and put its figures in the docs.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install --quiet -e ".[test]" dynamax "jax[${CUDA:-cuda13}]"
export XLA_PYTHON_CLIENT_PREALLOCATE=false # the tests' workers share the card
.venv/bin/python -c 'import jax, sys; sys.exit("JAX finds no GPU." if jax.default_backend() != "gpu" else 0)'
.venv/bin/pytest -n 4 --dist worksteal
.venv/bin/python scripts/benchmark.py --write
