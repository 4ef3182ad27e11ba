"""torch's thread count. torch is imported on use."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def set_torch_threads(n_threads: int) -> Iterator[None]:
    """Set torch's thread count to ``n_threads`` within the context."""
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
