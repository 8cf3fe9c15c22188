"""Timing, fresh processes with a fixed number of threads, peak memory and tables. Linux only."""

import inspect
import os
import pickle
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")


class Outcome(NamedTuple):
    value: Any
    seconds: float  # The call alone, without starting Python or importing the function's module.
    peak_gib: float  # The resident memory of the whole process, at its highest.


def case(function=None, *, threads=1):
    """Mark a function of a suite as a case. It returns or yields rows, each a dictionary."""

    def mark(function):
        function.suite, function.threads = function.__module__, threads
        return function

    return mark(function) if function else mark


def side_by_side(contenders, *, repeats=5, warm_up=1, calls=1):
    """The median seconds of one call of each function in the dictionary, under the same keys.

    They take turns, so a drift in the machine's speed falls on all alike. Each timing spans `calls`
    calls. The warm-up rounds, which take in any compilation, are not counted.
    """
    seconds = {name: [] for name in contenders}
    for _ in range(warm_up + repeats):
        for name, function in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                function()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def isolated(function, *arguments, threads=1, limit_gib=None, timeout=None):
    """Call a module-level function in a fresh process, held to `threads` threads and cores.

    A process that fails, or allocates more than `limit_gib`, raises `CalledProcessError`, and one
    that outlasts `timeout` seconds raises `TimeoutExpired`: both are a `SubprocessError`.
    """
    # A case is itself held to its cores, and may still start a process on more of them.
    cores = os.environ.get("BENCHMARK_CORES") or ",".join(map(str, os.sched_getaffinity(0)))
    if threads > len(cores.split(",")):
        raise ValueError(f"Asked for {threads} threads, but the only cores are {cores}.")
    environment = os.environ | {f"{name}_NUM_THREADS": str(threads) for name in THREAD_VARIABLES}
    environment |= {"BENCHMARK_CORES": cores, "PYTHONWARNINGS": "ignore::FutureWarning"}
    # JAX runs chains in parallel by giving each a device. It sizes its own pool from the cores that
    # the process may use, hence taskset.
    environment["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={threads}"
    command = ["taskset", "--cpu-list", ",".join(random.sample(cores.split(","), threads))]
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "call"
        exchange.write_bytes(pickle.dumps((function, arguments, limit_gib)))
        command += [sys.executable, "-m", "benchmarks.harness", exchange]
        # Peers' chatter goes to standard error, to keep the tables clean.
        subprocess.run(command, env=environment, cwd=ROOT, stdout=2, timeout=timeout, check=True)
        return Outcome(*pickle.loads(exchange.read_bytes()))


def peak_gib():
    # getrusage would not do: its peak carries over from the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def added_gib(function):
    """How far one call raises resident memory. The process's peak starts again from here."""
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_gib()
    function()
    return peak_gib() - before


def table(rows):
    """Dictionaries as a Markdown table, with floats to four significant figures."""

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return str(value).replace("|", r"\|")

    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = [[row.get(column, "") for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *body]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def serve(exchange):
    """The other end of `isolated`."""
    function, arguments, limit_gib = pickle.loads(exchange.read_bytes())
    if limit_gib:
        resource.setrlimit(resource.RLIMIT_DATA, (int(limit_gib * 2**30),) * 2)
    start = time.perf_counter()
    value = function(*arguments)
    if inspect.isgenerator(value):
        value = list(value)
    exchange.write_bytes(pickle.dumps((value, time.perf_counter() - start, peak_gib())))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
