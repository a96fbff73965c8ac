"""An order-preserving parallel map with bounded memory."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

_active_maps: list[object] = []  # streams are converted concurrently, and divide the cores between them


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but compute up to two items per available core ahead in threads. With one core, run inline."""
    core_count = pa.cpu_count()
    pending = collections.deque[concurrent.futures.Future[R]]()
    token = object()
    _active_maps.append(token)
    try:
        with concurrent.futures.ThreadPoolExecutor(core_count) as pool:
            for item in items:
                available_cores = core_count // len(_active_maps)
                max_pending = 2 * available_cores if available_cores > 1 else 0
                while pending and len(pending) >= max_pending:
                    yield pending.popleft().result()
                if available_cores > 1:
                    pending.append(pool.submit(function, item))
                else:
                    yield function(item)
            while pending:
                yield pending.popleft().result()
    finally:
        _active_maps.remove(token)
