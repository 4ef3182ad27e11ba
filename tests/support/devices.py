"""A record of whether the U-Net ran through torch."""


def record_torch_devices(monkeypatch):
    """Return a set to which the device of each later forward pass through torch is added."""
    from skexpert.segmentation._unet._torch_executor import TorchExecutor

    devices = set()
    compute_heads = TorchExecutor.compute_heads

    def record_device(executor):
        devices.add(str(executor.device))
        return compute_heads(executor)

    monkeypatch.setattr(TorchExecutor, "compute_heads", record_device)
    return devices
