"""Reading ahead of a loop and writing behind it, each on a thread with a short queue."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

DEPTH = 4
"""How many frames may wait in a queue."""

Item = TypeVar("Item")


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, made on another thread. An error is raised in its turn."""
    thread = ThreadPoolExecutor(1, "reader")
    try:
        queue = deque(thread.submit(next, items, None) for _ in range(DEPTH))
        while (item := queue.popleft().result()) is not None:
            queue.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)


class WriteQueue:
    """Runs jobs in order on another thread. After a failure it runs no more, and raises it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "writer")
        self._queue: deque[Future[None]] = deque()
        self._failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._thread:
            self.wait()

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job, and wait if the queue is full."""
        self._queue.append(self._thread.submit(self._run, job))
        self.wait(DEPTH)

    def wait(self, unfinished: int = 0) -> None:
        """Return when no more than that many jobs are left."""
        while len(self._queue) > unfinished or (self._queue and self._queue[0].done()):
            self._queue.popleft().result()

    def _run(self, job: Callable[[], None]) -> None:
        if not self._failed:
            self._failed = True
            job()
            self._failed = False
