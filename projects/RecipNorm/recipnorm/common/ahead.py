"""Preparing inputs while the model runs. OpenCV releases the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

THREADS = min(8, os.cpu_count() or 1)


def ahead[T, U](
    function: Callable[[T], U], items: Iterable[T], count: int, threads: int = THREADS
) -> Iterator[U]:
    """``map`` in threads, at most ``count`` items ahead of whoever takes the results."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
