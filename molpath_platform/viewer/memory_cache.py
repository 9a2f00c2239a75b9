"""A bounded cache that is shared by the threads that answer requests."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache, cached


class MemoryCache[T]:
    """Keep the most recently used values. Concurrent requests for one key compute it once.

    Args:
        max_size: The limit on the sum of the values' sizes.
        get_size: Returns the size of a value. By default, each counts as 1.
    """

    def __init__(self, max_size: int, get_size: Callable[[T], int] | None = None) -> None:
        cache: LRUCache[Hashable, T] = LRUCache(max_size, get_size)

        @cached(cache, key=lambda key, compute: key, condition=threading.Condition())
        def get_value(key: Hashable, compute: Callable[[], T]) -> T:
            return compute()

        self._get_value = get_value

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value of `key`, calling `compute` if it is absent. Errors are not cached."""
        return self._get_value(key, compute)
