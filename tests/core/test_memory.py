from types import SimpleNamespace

import pytest

from skexpert._core.memory import check_available_memory, set_memory_limit


@pytest.fixture(autouse=True)
def _mock_memory(monkeypatch):
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=300e6))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000e6))


def test_memory_guard_enforces_available_memory():
    check_available_memory(1000e6, "The scan", "Crop it.")
    message = r"The scan needs about 2100M, but the available memory is 1000M\. Crop it\."
    with pytest.raises(MemoryError, match=message):
        check_available_memory(2000e6, "The scan", "Crop it.")


def test_process_limit_includes_resident_memory():
    with set_memory_limit(500e6, "the quota"):
        check_available_memory(200e6, "The scan", "")
        with pytest.raises(MemoryError, match="the quota is 500M") as error_info:
            check_available_memory(201e6, "The scan", "")
    assert (error_info.value.required_bytes, error_info.value.limit_bytes) == (501e6, 500e6)
    check_available_memory(201e6, "The scan", "")
