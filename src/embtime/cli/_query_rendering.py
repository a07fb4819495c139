"""Rendering the figures of ``embtime query``, if worthwhile in a process beside the analyses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from embtime.errors import InputError

#: With a smaller input, the analyses end before a second process has imported its modules.
_MIN_PARALLEL_BYTES = 50e6


@dataclass(frozen=True)
class FigureQueue:
    """The figures that were requested. Without an `executor`, they are rendered when saved."""

    executor: Any = None
    results: dict[str, Callable[[], bytes]] = field(default_factory=dict)

    def add_figure(self, name: str, *inputs: Any) -> None:
        """Request the figure `name`, of the `inputs` that `_query_figures` expects for it."""
        render = partial(_render_figure, name, *inputs)
        self.results[name] = self.executor.submit(render).result if self.executor else render

    def save_figures(self, directory: Path) -> None:
        """Write every figure; warn of any that has nothing to draw."""
        from embtime._data.messages import warn

        for name, get_image in self.results.items():
            try:
                (directory / f"query_{name}.png").write_bytes(get_image())
            except InputError as error:
                warn(f"query_{name}.png is not drawn. {error}")


@contextmanager
def open_figure_queue(file: Path, n_jobs: int | None) -> Iterator[FigureQueue]:
    """Yield a queue, with a worker process if `file` is large and `n_jobs` allows two cores."""
    import joblib
    from joblib.externals.loky import ProcessPoolExecutor

    is_small = file.is_file() and file.stat().st_size < _MIN_PARALLEL_BYTES
    if is_small or joblib.effective_n_jobs(n_jobs or -1) < 2:
        yield FigureQueue()
        return
    executor = ProcessPoolExecutor(1)
    try:
        executor.submit(_import_figure_module)
        yield FigureQueue(executor)
    finally:
        executor.shutdown(kill_workers=True)


def _import_figure_module() -> None:
    import embtime.cli._query_figures  # noqa: F401


def _render_figure(name: str, *inputs: Any) -> bytes:
    from embtime.cli._query_figures import render_figure

    return render_figure(name, *inputs)
