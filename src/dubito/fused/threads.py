"""Run calls that release the GIL on several cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="dubito")


def share(job: Callable[[int], Any], count: int) -> list[Any]:
    """The results of `job(0)` to `job(count - 1)`, from as many threads as PyTorch is allowed."""
    if count == 1:
        return [job(0)]
    remaining, results = iter(range(count)), [None] * count

    def work() -> None:
        for index in remaining:
            results[index] = job(index)

    pool = _pool(os.getpid())
    futures = [pool.submit(work) for _ in range(min(count, torch.get_num_threads()) - 1)]
    try:
        work()
    finally:
        # After Ctrl-C too, no thread may go on writing into the caller's arrays.
        list(remaining)
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return results
