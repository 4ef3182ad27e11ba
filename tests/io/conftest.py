import pytest
import sklearn


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small arrays span several Dask chunks and write blocks."""
    monkeypatch.setattr("skexpert.io._source._DASK_CHUNK_ELEMENT_COUNT", 400)
    with sklearn.config_context(working_memory=0.02):
        yield
