"""A tiny untrained vision transformer, in the directory format of timm."""

import os
from pathlib import Path

#: The result of ``write_tiny_backbone(directory, seed=0)``. It is committed, because saved models
#: record its checksum, and relative, because they record its path.
TINY_BACKBONE = Path(os.path.relpath(Path(__file__).parent / "tiny_backbone_weights")).as_posix()
PATCH_SIZE = 4
FEATURE_COUNT = 16


def write_tiny_backbone(directory, seed):
    """Write config.json and model.safetensors to ``directory``."""
    import timm
    import torch

    arguments = {"img_size": 16, "patch_size": PATCH_SIZE, "embed_dim": FEATURE_COUNT, "depth": 1}
    arguments |= {"num_heads": 2, "mlp_ratio": 1, "num_classes": 0, "global_pool": "token"}
    network = timm.create_model("test_vit", **arguments)
    generator = torch.Generator().manual_seed(seed)
    for parameter in network.parameters():
        if parameter.ndim > 1:  # Large enough for attention to matter.
            torch.nn.init.normal_(parameter, std=0.3, generator=generator)
    timm.models.save_for_hf(network, directory, model_args=arguments, safe_serialization=True)


def record_backbone_calls(monkeypatch):
    """Return a list that receives the shape of each later input of the tiny backbone."""
    from skexpert.features._pretrained._weights import load_backbone

    backbone = load_backbone(TINY_BACKBONE)
    compute_tokens = backbone.compute_tokens
    shapes = []

    def record_call(pixels, *args):
        shapes.append(pixels.shape)
        return compute_tokens(pixels, *args)

    monkeypatch.setattr(backbone, "compute_tokens", record_call)
    return shapes
