"""The progress bar and the message, and the jobs that report to them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtWidgets import QHBoxLayout, QLabel, QProgressBar, QPushButton, QVBoxLayout, QWidget

from .._core.exceptions import ChannelNameError
from ._job import Job

_POLL_INTERVAL_MS = 40
_MESSAGE_LINE_COUNT = 4


class StatusPanel(QWidget):
    """Shows progress and messages. ``changed`` is emitted with each message and job change."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.progress_bar = QProgressBar()
        self.cancel_button = QPushButton("Cancel")
        self.message = QLabel()
        self.message.setTextFormat(Qt.TextFormat.PlainText)
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.message.setWordWrap(True)
        self.message.setAlignment(Qt.AlignmentFlag.AlignTop)
        # Neither a long path nor a long message may resize the canvas under the brush.
        self.message.setMinimumSize(1, _MESSAGE_LINE_COUNT * self.fontMetrics().lineSpacing())
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addLayout(row := QHBoxLayout())
        row.addWidget(self.progress_bar, 1)
        row.addWidget(self.cancel_button)
        column.addWidget(self.message)

    def show_message(self, message: str) -> None:
        """Replace the message."""
        self.message.setText(message)
        self.changed.emit()

    def show_progress(self, job: Job) -> None:
        """Show the progress of the outermost task of ``job``."""
        for task in job.monitor.tasks[:1]:
            percentage = min(int(100 * task.done / task.total), 100) if task.total else 0
            self.progress_bar.setValue(percentage)
            self.progress_bar.setFormat(
                f"{task.description}: %p%" if task.total else task.description
            )

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Show an error as the message. One that the input did not cause is re-raised."""
        try:
            yield
        except Exception as error:
            message = str(error) or type(error).__name__
            if isinstance(error, ChannelNameError):
                message = f"{error.cause} Give the layers the expected channel names."
            self.show_message(message)
            if not isinstance(error, ValueError | OSError | ImportError | MemoryError):
                raise


class JobRunner:
    """Runs one job at a time, and delivers its result or error on the GUI thread.

    Parameters
    ----------
    status : StatusPanel
        It shows the errors. The job is cancelled when it is destroyed.
    on_poll : callable, optional
        Called periodically with the job and whether it is running, until it has stopped.

    Attributes
    ----------
    current_job : Job or None
    """

    def __init__(
        self, status: StatusPanel, on_poll: Callable[[Job, bool], None] | None = None
    ) -> None:
        self.current_job: Any = None
        self._status = status
        self._on_poll = on_poll
        # It receives the result of the running job, and is None while the runner is idle.
        self._on_finished: Callable[[Any], None] | None = None
        self._timer = QTimer(status, interval=_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self._poll_job)
        status.destroyed.connect(self.cancel)

    @property
    def is_busy(self) -> bool:
        """Whether a result is pending."""
        return self._on_finished is not None

    def start(self, function: Callable[[], Any], on_finished: Callable[[Any], None]) -> None:
        """Cancel the current job, and start one that passes its result to ``on_finished``."""
        self.cancel()
        self.current_job = Job(function, self.current_job)
        self._on_finished = on_finished
        self._timer.start()
        self._status.changed.emit()

    def cancel(self, *_: Any) -> None:
        """Cancel the current job, if there is one, and discard its result."""
        self._on_finished = None
        if self.current_job:
            self.current_job.cancel()

    def _poll_job(self) -> None:
        job = self.current_job
        is_running = job.is_running
        if self._on_poll:
            self._on_poll(job, is_running)
        if is_running:
            return
        self._timer.stop()
        on_finished, self._on_finished = self._on_finished, None
        if on_finished is not None:
            with self._status.report_errors():
                if job.error:
                    raise job.error
                on_finished(job.result)
            self._status.changed.emit()
