"""Running a computation outside the GUI thread."""

import atexit
import threading
from collections.abc import Callable
from typing import Any

from .._core.runtime.context import use_sample_names
from .._core.runtime.progress import ProgressMonitor


class Job:
    """Calls ``function`` on a worker thread, after ``previous_job`` has stopped.

    The thread uses no Qt or napari object, so it may outlive the window.

    Attributes
    ----------
    monitor : ProgressMonitor
    result, error
        What the function returned or raised, once `is_running` is false.
    """

    def __init__(self, function: Callable[[], Any], previous_job: Job | None = None) -> None:
        self.monitor = ProgressMonitor()
        self.result: Any = None
        self.error: Exception | None = None
        self._thread = threading.Thread(
            target=self._run, args=(function, previous_job), daemon=True
        )
        # The interpreter must neither exit during a compiled loop nor wait for a whole fit.
        atexit.register(self.cancel_and_wait)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """Whether the worker thread is alive."""
        return self._thread.is_alive()

    def cancel(self) -> None:
        """Make the computation stop at its next cancellation check."""
        self.monitor.cancel_event.set()

    def cancel_and_wait(self) -> None:
        """Cancel the computation, and block until it has stopped."""
        self.cancel()
        self._thread.join()

    def _run(self, function: Callable[[], Any], previous_job: Job | None) -> None:
        try:
            if previous_job:
                previous_job.cancel_and_wait()
            with self.monitor.activate(), use_sample_names(["The image"], ["the scribbles"]):
                self.result = function()
        except Exception as error:
            self.error = error
        finally:
            atexit.unregister(self.cancel_and_wait)
