import threading
from concurrent.futures import CancelledError

import pytest

from skexpert._core.runtime.progress import ProgressMonitor, report_progress, track_progress
from skexpert._core.runtime.threads import map_in_threads


def test_progress_is_silent_without_verbose(capsys):
    assert list(track_progress("abc", "Work", 0)) == ["a", "b", "c"]
    assert tuple(capsys.readouterr()) == ("", "")


def test_progress_bar_prints_unformatted_text_to_stderr(capsys):
    assert list(track_progress("abc", "[/bold] stack", 1)) == ["a", "b", "c"]
    out, err = capsys.readouterr()
    assert out == ""
    assert "[/bold] stack" in err
    assert "100%" in err


def test_progress_bar_does_not_redirect_stdout(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with report_progress("Work", 1, 1):
        print("a result")
    assert capsys.readouterr().out == "a result\n"


def test_nested_bars_are_removed_when_complete(capsys):
    for _ in track_progress("ab", "Outer", 1):
        with report_progress("Inner", None, 1) as advance:
            advance(3)
    err = capsys.readouterr().err
    assert err.count("Outer") == 1
    assert "Inner" not in err


def test_error_closes_incomplete_bar(capsys):
    def fail_on_second_item():
        for letter in track_progress("abcd", "First", 1):
            {"a": 1}[letter]

    with pytest.raises(KeyError) as error_info:
        fail_on_second_item()
    assert "25%" in capsys.readouterr().err
    list(track_progress("a", "Second", 1))
    assert "Second" in capsys.readouterr().err
    assert error_info.traceback


def test_monitor_observes_and_cancels_silent_tasks(capsys):
    monitor, snapshots = ProgressMonitor(), []

    def run_nested_tasks():
        for letter in track_progress("abcd", "Outer", 0):
            with report_progress("Inner", 10, 0) as advance:
                advance(4)
                snapshots.append(
                    [(task.description, task.done, task.total) for task in monitor.tasks]
                )
            if letter == "b":
                monitor.cancel_event.set()

    with pytest.raises(CancelledError), monitor.activate():
        run_nested_tasks()
    assert snapshots == [[("Outer", done, 4), ("Inner", 4, 10)] for done in (0, 1)]
    assert monitor.tasks == ()
    assert tuple(capsys.readouterr()) == ("", "")
    assert list(track_progress("ab", "Later", 0)) == ["a", "b"]


def test_monitor_cancels_worker_threads():
    monitor, started = ProgressMonitor(), []

    def run_task(item):
        started.append(item)
        monitor.cancel_event.set()

    with pytest.raises(CancelledError), monitor.activate():
        map_in_threads(run_task, range(100), 2)
    assert len(started) <= 2


def test_monitor_observes_overlapping_tasks_of_worker_threads():
    monitor = ProgressMonitor()
    barrier = threading.Barrier(2, timeout=10)

    def run_task(description):
        with report_progress(description, 1, 0):
            barrier.wait()
            descriptions = {task.description for task in monitor.tasks}
            barrier.wait()
        return descriptions

    with monitor.activate():
        assert map_in_threads(run_task, "ab", 2) == [{"a", "b"}] * 2
    assert monitor.tasks == ()
