"""Running a serial stage on a Dask worker, so that the driver stays responsive and small."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from embtime._data.messages import warn
from embtime._numerics.parallel import count_cluster_threads, persist_on_cluster
from embtime.errors import EmbtimeWarning

Result = TypeVar("Result")


def call_on_worker(function: Callable[[], Result]) -> Result:
    """Call `function` on a worker and repeat its warnings here; without a client, call it here."""
    if not count_cluster_threads():
        return function()
    result, messages = persist_on_cluster(_record_warnings, [function])[0].result()
    for message in messages:
        warn(message)
    return result


def _record_warnings(function: Callable[[], Result]) -> tuple[Result, list[str]]:
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", EmbtimeWarning)
        result = function()
    return result, [str(entry.message) for entry in records if entry.category is EmbtimeWarning]
