"""Progress reporting, as bars on standard error or to a GUI. Nested bars share one display."""

import threading
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .threads import map_in_threads, open_cancel_scope, raise_if_cancelled

if TYPE_CHECKING:
    from rich.progress import Progress


@dataclass(eq=False)
class ProgressTask:
    """An operation of which ``done`` out of ``total`` steps are complete; None means unknown."""

    description: str
    total: float | None
    done: float = 0


class ProgressMonitor:
    """Lets one thread observe the progress of another, and cancel it.

    Attributes
    ----------
    tasks : tuple of ProgressTask
        The running tasks, outermost first, regardless of ``verbose``.
    cancel_event : threading.Event
        Once it is set, the next progress step or `raise_if_cancelled` raises CancelledError.
    """

    def __init__(self) -> None:
        self.tasks: tuple[ProgressTask, ...] = ()
        self.cancel_event = threading.Event()
        self._lock = threading.Lock()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Observe the tasks that start inside this block."""
        with _monitor.set(self), open_cancel_scope(self.cancel_event):
            yield

    @contextmanager
    def register_task(self, task: ProgressTask) -> Iterator[None]:
        """List ``task`` in ``tasks`` during this block. Blocks on several threads may overlap."""
        with self._lock:
            self.tasks += (task,)
        try:
            yield
        finally:
            with self._lock:
                self.tasks = tuple(other for other in self.tasks if other is not task)


_monitor: ContextVar[ProgressMonitor | None] = ContextVar("progress_monitor", default=None)
_display: ContextVar[Progress | None] = ContextVar("progress_display", default=None)


@contextmanager
def report_progress(
    description: str, total: float | None, verbose: int
) -> Iterator[Callable[..., None]]:
    """Show a bar if ``verbose``, and yield a function that advances it by ``amount=1`` steps.

    That function also calls `raise_if_cancelled`.
    """
    task = ProgressTask(description, total)
    with ExitStack() as stack:
        advance_bar = stack.enter_context(_show_bar(description, total)) if verbose else None
        if monitor := _monitor.get():
            stack.enter_context(monitor.register_task(task))

        def advance(amount: float = 1) -> None:
            task.done += amount
            if advance_bar:
                advance_bar(amount)
            raise_if_cancelled()

        yield advance


@contextmanager
def _show_bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Add a bar to the current display, or to a new one, and yield a function that advances it."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with ExitStack() as stack:
        outer_display = _display.get()
        # Redirection would send everything that is printed meanwhile to standard error.
        display = outer_display or Progress(console=Console(stderr=True), redirect_stdout=False)
        if outer_display is None:
            _display.set(stack.enter_context(display))
            # A token cannot reset it: `track_progress` may be finalized in another context.
            stack.callback(_display.set, None)
        task_id = display.add_task(escape(description), total=total)
        if outer_display is not None:
            stack.callback(display.remove_task, task_id)
        yield lambda amount: display.advance(task_id, amount)
        display.update(task_id, total=total or 1, completed=total or 1)


def track_progress[T](items: Collection[T], description: str, verbose: int) -> Generator[T]:
    """Iterate over ``items`` with a progress bar.

    Call it in the header of a ``for`` statement. A traceback keeps variables and the iterators of
    comprehensions alive, which would leave the bar on the screen after an error or Ctrl-C.
    """
    with report_progress(description, len(items), verbose) as advance:
        for item in items:
            yield item
            advance()


def map_with_progress[T, R](
    function: Callable[[T], R], items: Collection[T], n_threads: int, description: str, verbose: int
) -> list[R]:
    """Run `map_in_threads` with a progress bar."""
    with report_progress(description, len(items), verbose) as advance:

        def run_task(item: T) -> R:
            result = function(item)
            advance()
            return result

        return map_in_threads(run_task, items, n_threads)
