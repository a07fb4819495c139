"""Running tasks on threads, on local processes or on a Dask cluster."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeVar

import joblib
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)
from threadpoolctl import ThreadpoolController

from embtime._numerics.allocator import set_memory_reuse
from embtime._numerics.progress import track_progress
from embtime.errors import InputError, InputTypeError

Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_DEFAULT_JOBS = 8  # more would oversubscribe a shared node


class DependentTask(NamedTuple):
    """A task whose `inputs` may be futures of `persist_on_cluster`, which arrive as results."""

    value: Any
    inputs: list[Any]


@dataclass(frozen=True)
class _Pool:
    n_jobs: int = 1
    client: Any = None


# Unset in worker threads and processes, so nested work is serial.
_pool: ContextVar[_Pool | None] = ContextVar("embtime_pool", default=None)


@contextmanager
def limit_workers(n_jobs: int | None = None, client: Any = None) -> Iterator[None]:
    """Let `run_tasks` use `n_jobs` cores, or a ``dask.distributed`` client, within the block.

    ``None`` inherits an enclosing limit, or else uses up to eight cores; negative numbers count
    back from all cores, as in joblib. BLAS gets one thread, so its sums keep their order.
    """
    outer = _pool.get()
    if n_jobs is None:
        n_jobs = outer.n_jobs if outer else min(joblib.cpu_count(), _MAX_DEFAULT_JOBS)
    elif not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InputError(
            f"`n_jobs={n_jobs!r}` is not a number of cores. Use 1 or more, or -1 for all."
        )
    elif n_jobs < 0:
        n_jobs = max(1, joblib.cpu_count() + 1 + n_jobs)
    if client is not None and not hasattr(client, "submit"):
        raise InputTypeError("`client` must be a `dask.distributed.Client`, or omitted.")
    token = _pool.set(_Pool(n_jobs, client or (outer and outer.client)))
    try:
        with _get_controller().limit(limits=1), _reuse_worker_memory(client):
            yield
    finally:
        _pool.reset(token)


@contextmanager
def _reuse_worker_memory(client: Any) -> Iterator[None]:
    if client is None:
        yield
        return
    client.run(set_memory_reuse, True, on_error="ignore")
    try:
        yield
    finally:
        client.run(set_memory_reuse, False, on_error="ignore")


def run_tasks(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    *,
    label: str | None = None,
    on: Literal["threads", "cluster or threads", "cluster or processes"] = "threads",
    max_pending: int = sys.maxsize,
) -> Iterator[Result]:
    """Yield `function` of each task, in order, holding only a few results at a time.

    Threads suit code that releases the GIL; processes suit the rest. A cluster is used only
    if `limit_workers` was passed a client; outside it, tasks run serially. `max_pending` bounds
    the number of results that threads hold.
    """
    pool = _pool.get() or _Pool()
    results: Iterable[Result]
    if pool.client is not None and on != "threads":
        submit = _create_submitter(pool.client, function)
        results = _collect_in_order(submit, tasks, 2 * count_cluster_threads())
    elif pool.n_jobs == 1 or len(tasks) < 2:
        results = map(function, tasks)
    elif on == "cluster or processes":
        parallel = joblib.Parallel(pool.n_jobs, return_as="generator", max_nbytes=None)
        results = parallel(joblib.delayed(_run_single_threaded)(function, task) for task in tasks)
    else:
        results = _run_on_threads(
            pool.n_jobs, function, tasks, min(2 * pool.n_jobs + 1, max_pending)
        )
    yield from track_progress(results, label, len(tasks))


def count_cluster_threads() -> int:
    """Return the number of tasks that the cluster runs at once, or 0 without a client."""
    pool = _pool.get()
    return max(1, sum(pool.client.nthreads().values())) if pool and pool.client else 0


def persist_on_cluster(function: Callable[[Task], Any], tasks: Sequence[Task]) -> list[Any]:
    """Start the tasks on the cluster, and return futures of results that stay on its workers."""
    submit = _create_submitter((_pool.get() or _Pool()).client, function)
    return [submit(task) for task in tasks]


def split_range(n: int, size: int) -> list[slice]:
    """Split ``range(n)`` into slices of length `size`."""
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def _run_single_threaded(function: Callable[[Task], Result], task: Task) -> Result:
    token = _pool.set(_Pool())
    try:
        with _get_controller().limit(limits=1):
            return function(task)
    finally:
        _pool.reset(token)


def _get_controller() -> ThreadpoolController:
    """Return the controller of BLAS and OpenMP; finding their libraries takes milliseconds."""
    return _create_controller(len(sys.modules))


@lru_cache(maxsize=1)
def _create_controller(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, which can change only if `module_count` does."""
    return ThreadpoolController()


def _run_on_threads(
    n_jobs: int, function: Callable[[Task], Result], tasks: Sequence[Task], max_pending: int
) -> Iterator[Result]:
    def run_serially(task: Task) -> Result:
        _pool.set(_Pool())
        return function(task)

    with ThreadPoolExecutor(n_jobs) as executor:
        yield from _collect_in_order(
            lambda task: executor.submit(run_serially, task), tasks, max_pending - 1
        )


def _create_submitter(client: Any, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # Nothing is scattered, so the scheduler can rerun whatever a dead worker held. The function
    # is sent once, and each task is wrapped, since Dask would interpret a tuple as a call.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        remote_function = client.submit(partial(_return_value, function), pure=False)

    def submit(task: Any) -> Any:
        if isinstance(task, DependentTask):
            call = partial(_call_with_inputs, task.value)
            return client.submit(call, remote_function, task.inputs, pure=False)
        return client.submit(partial(_call_with_task, task), remote_function, pure=False)

    return submit


def _return_value(value: Result) -> Result:
    return value


def _call_with_task(task: Task, function: Callable[[Task], Result]) -> Result:
    return _run_single_threaded(function, task)


def _call_with_inputs(value: Any, function: Callable[[Any], Result], inputs: list[Any]) -> Result:
    return _run_single_threaded(function, DependentTask(value, inputs))


def _collect_in_order(
    submit: Callable[[Task], Any], tasks: Sequence[Task], queue_length: int
) -> Iterator[Any]:
    pending: deque[Any] = deque()
    for task in tasks:
        pending.append(submit(task))
        if len(pending) > queue_length:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
