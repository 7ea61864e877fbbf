"""Measuring in a process of its own, which has imported and compiled nothing."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def peak_bytes():
    """Of this process. Unlike getrusage, Linux's figure does not carry over from the parent."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _quietly(function, *given):
    import logging
    import warnings

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    return function(*given)


def in_new_process(function, *given):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_quietly, function, *given).result()
