"""Timing and reporting for the benchmarks. Import it first: it pins libraries to one thread."""

import argparse
import os
import platform
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

for _variable in ("OMP", "MKL", "OPENBLAS"):
    os.environ.setdefault(f"{_variable}_NUM_THREADS", "1")
os.environ.setdefault("OPTCONTROL_CACHE_DIR", "")  # so that a first call includes compiling
os.environ.setdefault(
    "XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
)

TOLERANCES = [10 ** (-k / 2) for k in range(4, 28)]


def command_line(
    description: str, parts: Iterable[str] = (), **options: tuple[Callable, object, str]
) -> argparse.Namespace:
    """Parse `[PART ...] [--option VALUE ...]`. An option is (type, default, help).

    With no part named, `.parts` has them all.
    """
    parts = list(parts)
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if parts:
        parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    for name, (kind, default, purpose) in options.items():
        parser.add_argument(
            f"--{name}", type=partial(_converted, kind), default=default, help=purpose
        )
    arguments = parser.parse_args()
    arguments.parts = getattr(arguments, "parts", None) or parts
    if unknown := [name for name in arguments.parts if name not in parts]:
        parser.error(f"the parts are {', '.join(parts)}; not {unknown[0]}")
    return arguments


def _converted(kind: Callable[[str], object], text: str) -> object:
    try:
        return kind(text)
    except ValueError as error:  # argparse would hide its message
        raise argparse.ArgumentTypeError(str(error)) from error


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise ValueError(f"{text} is not a folder")
    return Path(text)


DATA = (folder, None, "the folder of public data, laid out as docs/benchmarks.md says")


def best_time(
    run: Callable[[], object], seconds: float = 0.5, clock: Callable[[], float] = time.process_time
) -> float:
    """The least CPU time of a warm call, from at least three timings that fill about `seconds`."""
    run()
    timings, spent, calls = [], 0.0, 1
    while len(timings) < 3 or spent < seconds:
        started = clock()
        for _ in range(calls):
            run()
        elapsed = clock() - started
        timings.append(elapsed / calls)
        spent += elapsed
        if elapsed < 0.002:
            calls *= 2
    return min(timings)


@dataclass(frozen=True)
class Matched:
    """A solver at the loosest tolerance that meets an error."""

    name: str
    seconds: float
    tolerance: float
    error: float


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise RuntimeError(f"No result in {seconds} s.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def matched(
    name: str,
    run: Callable[[float], object],
    error: Callable[[object], float],
    target: float,
    loosest: float = 1.0,
    limit: int = 30,
) -> Matched | None:
    """Time `run(tolerance)` at the loosest half-decade tolerance whose error meets the target.

    A trial may last `limit` seconds. If that is raised, one of over five seconds is its own timing.
    """
    for tolerance in (x for x in TOLERANCES if x <= loosest):
        started = time.process_time()
        try:
            with _time_limit(limit):  # at a loose tolerance, an orbit can fall into a collision
                reached = error(run(tolerance))
        except (RuntimeError, AssertionError):  # how the libraries report a failed solve
            continue
        if reached <= target:
            if limit > 30 and (seconds := time.process_time() - started) > 5:
                return Matched(name, seconds, tolerance, reached)
            return Matched(name, best_time(lambda: run(tolerance)), tolerance, reached)  # noqa: B023
    return None


def fastest(results: Iterable[Matched | None]) -> Matched:
    return min((result for result in results if result), key=lambda result: result.seconds)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with numbers to three digits."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x) for x in row)
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def verdict(met: bool, target: str) -> bool:
    print(f"Target: {target}. {'Met' if met else '**Missed**'}.\n")
    return met


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, Python {platform.python_version()}"
