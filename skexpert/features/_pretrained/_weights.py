"""Resolution of a ``model`` parameter, and loading and verification of its weights."""

import os
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..._core.runtime.optional_dependencies import import_optional

if TYPE_CHECKING:
    from ._backbone import Backbone

#: The short names that ``model`` accepts, and their names in timm.
MODEL_ALIASES = {"dinov2": "vit_small_patch14_reg4_dinov2.lvd142m"}
_HUB_PREFIX = "hf-hub:"
_DIRECTORY_PREFIX = "local-dir:"
#: The number of backbones that stay in memory between calls.
_CACHED_BACKBONE_COUNT = 2


class PretrainedWeightsError(OSError):
    """A backbone's weights cannot be downloaded or read, or differ from those seen in ``fit``.

    Parameters
    ----------
    message : str
        The text.
    model : str
        The name or directory of the backbone.

    Attributes
    ----------
    model : str
        The name or directory of the backbone.
    """

    # The default is for unpickling, which passes only the message and then sets the attributes.
    def __init__(self, message: str, model: str = "") -> None:
        super().__init__(message)
        self.model = model


def load_backbone(model: str | os.PathLike, expected_checksum: str | None = None) -> Backbone:
    """Return the backbone that ``model`` names, and verify it against ``expected_checksum``."""
    timm_name = _resolve_model(model)
    backbone = _load_cached_backbone(timm_name, _get_file_versions(timm_name))
    if expected_checksum not in (None, backbone.checksum):
        raise PretrainedWeightsError(
            f"model={os.fspath(model)!r} has the weights with checksum {backbone.checksum}, but "
            f"PretrainedFeatures was fitted with those with checksum {expected_checksum}. "
            "Set model to a directory that holds the original weights, or fit again.",
            os.fspath(model),
        )
    return backbone


def _resolve_model(model: str | os.PathLike) -> str:
    """Return the argument of ``timm.create_model``. A name takes precedence over a directory."""
    timm = import_optional("timm", "PretrainedFeatures")
    name = os.fspath(model)
    if isinstance(model, str):
        if name in MODEL_ALIASES:
            return MODEL_ALIASES[name]
        if name.startswith(_HUB_PREFIX) or timm.is_model_pretrained(name):
            return name
    directory = Path(name).expanduser()
    if not directory.is_dir():
        raise PretrainedWeightsError(
            f"model={name!r} is neither a directory, nor 'dinov2', a name in "
            f"timm.list_pretrained() or '{_HUB_PREFIX}OWNER/REPOSITORY'. If the weights of a "
            "fitted PretrainedFeatures have moved, call its set_params(model=DIRECTORY).",
            name,
        )
    return f"{_DIRECTORY_PREFIX}{directory.resolve()}"


def _get_file_versions(timm_name: str) -> tuple[tuple[str, int, int], ...]:
    """Return the name, size and modification time of each file of a local model."""
    if not timm_name.startswith(_DIRECTORY_PREFIX):
        return ()
    directory = Path(timm_name.removeprefix(_DIRECTORY_PREFIX))
    paths = sorted(filter(Path.is_file, directory.iterdir()))
    return tuple((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)


@lru_cache(_CACHED_BACKBONE_COUNT)
def _load_cached_backbone(timm_name: str, file_versions: object) -> Backbone:
    """Load a backbone. ``file_versions`` serves only as part of the cache key."""
    from ._backbone import Backbone, create_network

    name = timm_name.removeprefix(_DIRECTORY_PREFIX)
    try:
        network = create_network(timm_name)
    # timm, huggingface_hub, its HTTP client and safetensors have no common exception class.
    except Exception as error:
        if timm_name.startswith(_DIRECTORY_PREFIX):
            problem = f"Cannot read a timm model from {name}"
            remedy = "The directory must hold config.json and model.safetensors."
        else:
            problem = f"Cannot download the weights of {name!r} from the Hugging Face Hub"
            remedy = (
                "Check the connection, or copy the repository's config.json and model.safetensors "
                "to a directory and pass it as PretrainedFeatures(model=DIRECTORY)."
            )
        message = f"{problem}. {remedy} The cause is {type(error).__name__}: {error}"
        raise PretrainedWeightsError(message, name) from error
    return Backbone(network, name)
