"""torch's modules and tensors, which skops cannot store. Saving imports no torch."""

import sys
from typing import Any

from numpy.typing import NDArray


def is_torch_instance(value: Any, type_name: str) -> bool:
    """Return whether ``value`` is a torch ``"Tensor"`` or ``"Module"``, as ``type_name`` says."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        value, torch.Tensor if type_name == "Tensor" else torch.nn.Module
    )


def get_tensor_fields(tensor: Any) -> dict[str, Any]:
    """Return the arguments of `build_tensor` that restore ``tensor``."""
    is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    requires_grad = tensor.requires_grad if is_parameter else None
    return {"values": tensor.numpy(force=True), "trained": requires_grad}


def build_tensor(values: NDArray, trained: bool | None) -> Any:
    """Return a CPU tensor, or a Parameter if ``trained`` (its ``requires_grad``) is not None."""
    import torch

    data = torch.tensor(values)
    return data if trained is None else torch.nn.Parameter(data, trained)
