"""Several fits at once, each with the result that it has alone.

A small fit leaves cores idle while Python picks its next step, or XLA compiles. A large one fills them.
"""

import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from hmmfix import backend
from hmmfix.learn import tuning
from hmmfix.learn.cloned.text import Text
from hmmfix.learn.fitting import solve
from hmmfix.learn.problem import Problem
from hmmfix.learn.result import Fit
from hmmfix.threads import thread_count


def solve_each(problems: Iterable[Problem | Text]) -> Generator[Fit]:
    """Yield the fits in order. After Ctrl-C, those in hand come as "interrupted". Closing ends the rest."""
    stop, running = threading.Event(), list[Future[Fit]]()

    def finished() -> Iterator[Fit]:
        while running:
            running[0].result()  # If Ctrl-C comes during this wait, the fit is still listed.
            yield running.pop(0).result()

    pool = ThreadPoolExecutor(min(thread_count(), tuning.MOST_FITS_AT_ONCE), "hmmfix fit")
    try:
        for problem in problems:
            if _is_small(problem):
                running.append(pool.submit(backend.with_current_settings(solve), problem, stop))
            else:
                yield from finished()
                yield solve(problem)
        yield from finished()
    except KeyboardInterrupt:  # Only this thread hears of it.
        stop.set()
        yield from finished()
        raise
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _is_small(problem: Problem | Text) -> bool:
    if isinstance(problem, Text) or not backend.on_cpu():
        return False
    return problem.windows.size <= tuning.BRIEF_FIT and problem.num_states <= tuning.MANY_STATES
