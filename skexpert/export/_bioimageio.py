"""The bioimage.io package: the ONNX model with its description, documentation and test tensors."""

import hashlib
import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from bioimageio.spec import InvalidDescr, ValidationContext, build_description
from bioimageio.spec.model.v0_5 import SpaceUnit
from bioimageio.spec.utils import write_yaml
from numpy.typing import NDArray

from .._core.image import Image
from .._core.typing import Array
from .._core.units import get_unit_name
from ._examples import build_test_input, predict_test_output
from ._models import ExportableModel
from ._onnx import INPUT_NAME, OPSET_VERSION, OUTPUT_NAME, build_onnx_model

#: The library writes only its latest version, whose ``documentation`` QuPath cannot parse.
_FORMAT_VERSION = "0.5.3"
#: The one name of the description that bioimageio, deepImageJ and QuPath all look for.
_DESCRIPTION_NAME = "rdf.yaml"
_DOCUMENTATION_NAME = "README.md"
_DEFAULT_NAME = "skexpert U-Net"
#: For each field of the description that the user sets, its parameter and its valid values.
_REQUIREMENTS = {
    "name": ("name", "5 to 128 ASCII letters, digits, spaces and characters of _+-()"),
    "authors": ("authors", "names without slashes"),
    "license": ("license", 'an SPDX identifier such as "CC-BY-4.0"'),
    "cite": ("doi", 'a DOI such as "10.1000/182"'),
}

_DOCUMENTATION = """\
# {name}

{description}

The input is raw float32 intensities: the graph includes the model's normalization, which it
applies to each input tensor. It does not resample, so give it images of the training pixel size.
skexpert's predicted label is `classes[argmax(probabilities * decision_weights)]`.

```json
{metadata}
```

## Validation

The test input is {test_input}, and the test output is skexpert's own
prediction for it. They verify that a program runs the model correctly, and say nothing of its
accuracy. To measure that, compare its predictions with labels of images that it was not trained on.
"""


class PackageOptions(NamedTuple):
    """The parameters of `export_model` that only a package has."""

    name: str | None
    authors: Sequence[str] | str | None
    license: str | None
    doi: str | None
    sample: Array | Image | None


def write_package(model: ExportableModel, path: Path, options: PackageOptions) -> None:
    """Write the package to ``path``; raise ValueError if the format rejects one of ``options``."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        description = _describe_model(model, options)
        description |= _write_tensors(archive, model, options.sample)
        weights = _write_file(archive, "weights.onnx", build_onnx_model(model).SerializeToString())
        description["weights"] = {"onnx": {**weights, "opset_version": OPSET_VERSION}}
        documentation = _DOCUMENTATION.format(
            name=description["name"],
            description=description["description"],
            metadata=json.dumps(model.build_metadata(), indent=2),
            test_input="synthetic" if options.sample is None else "a sample given at export",
        )
        archive.writestr(_DOCUMENTATION_NAME, documentation)
        _check_description(description, options)
        text = io.StringIO()
        write_yaml(description, text)
        archive.writestr(_DESCRIPTION_NAME, text.getvalue())


def _check_description(description: dict[str, Any], options: PackageOptions) -> None:
    """Raise ValueError if the library rejects ``description``, naming any option at fault."""
    # The library warns of each optional field that is left empty, such as the citations.
    context = ValidationContext(perform_io_checks=False, log_warnings=False)
    result = build_description(description, context=context)
    if not isinstance(result, InvalidDescr):
        return
    for error in result.validation_summary.errors:
        if error.loc and error.loc[0] in _REQUIREMENTS:
            parameter, requirement = _REQUIREMENTS[error.loc[0]]
            value = getattr(options, parameter)
            raise ValueError(f"{parameter} must be {requirement}, got {value!r}.")
    raise ValueError(f"The bioimage.io description is invalid: {result.get_reason()}")


def _describe_model(model: ExportableModel, options: PackageOptions) -> dict[str, Any]:
    """Return the description's fields other than the tensors and the weights."""
    ndim = len(model.axis_names)
    authors = [options.authors] if isinstance(options.authors, str) else options.authors or []
    return {
        "type": "model",
        "format_version": _FORMAT_VERSION,
        "name": _DEFAULT_NAME if options.name is None else options.name,
        "description": f"A U-Net trained with skexpert, which gives each pixel of a {ndim}-D image "
        f"the probabilities of {len(model.segmenter.classes_)} classes.",
        "authors": [{"name": author} for author in authors],
        "license": options.license,
        "cite": [] if options.doi is None else [{"text": options.doi, "doi": options.doi}],
        "documentation": _DOCUMENTATION_NAME,
        "tags": ["semantic-segmentation", "unet", f"{ndim}d", "onnx", "skexpert"],
        "config": {"skexpert": model.build_metadata()},
    }


def _write_tensors(
    archive: zipfile.ZipFile, model: ExportableModel, sample: Array | Image | None
) -> dict[str, Any]:
    """Write the test tensors to ``archive``, and return the fields "inputs" and "outputs"."""
    segmenter = model.segmenter
    input_axes, output_axes = _describe_spatial_axes(model)
    test_input = build_test_input(model, sample, [axis["size"]["min"] for axis in input_axes])
    test_output = predict_test_output(model, test_input)
    channel_names = model.channel_names or [f"channel_{i}" for i in range(segmenter.n_channels_in_)]
    class_names = [f"class_{label}" for label in segmenter.classes_.tolist()]
    input_description = {
        "id": INPUT_NAME,
        "description": "Raw intensities",
        "axes": [*_describe_leading_axes(channel_names), *input_axes],
        "data": {"type": "float32"},
        "test_tensor": _write_file(archive, "test_input.npy", _serialize_tensor(test_input)),
    }
    output_description = {
        "id": OUTPUT_NAME,
        "description": "Class probabilities",
        "axes": [*_describe_leading_axes(class_names), *output_axes],
        "data": {"type": "float32", "range": [0.0, 1.0]},
        "test_tensor": _write_file(archive, "test_output.npy", _serialize_tensor(test_output)),
    }
    return {"inputs": [input_description], "outputs": [output_description]}


def _describe_leading_axes(channel_names: list[str]) -> list[dict[str, Any]]:
    return [
        {"type": "batch", "id": "batch"},
        {"type": "channel", "id": "channel", "channel_names": channel_names},
    ]


def _describe_spatial_axes(model: ExportableModel) -> tuple[list[Any], list[Any]]:
    """Return the spatial axes of the input and of the output."""
    segmenter = model.segmenter
    scales = segmenter.spacing_ or [1.0] * len(model.axis_names)
    unit = get_unit_name(segmenter.unit_) if segmenter.unit_ else None
    # Each tile is normalized by itself. "auto" aligns any content, which "robust" cannot.
    is_concatenable = model.normalization != "robust"
    input_axes = []
    output_axes = []
    for name, scale, (step, halo) in zip(
        model.axis_names, scales, model.compute_tiling(), strict=True
    ):
        axis = {"type": "space", "id": name, "scale": float(scale)}
        if unit in get_args(SpaceUnit):
            axis["unit"] = unit
        size = {"min": 2 * halo + step, "step": step}
        input_axes.append({**axis, "size": size, "concatenable": is_concatenable})
        axis["size"] = {"tensor_id": INPUT_NAME, "axis_id": name}
        output_axes.append({**axis, "halo": halo} if halo else axis)
    return input_axes, output_axes


def _serialize_tensor(array: NDArray) -> bytes:
    """Return the .npy file of a (*spatial, n_channels) ``array``, as a channels-first batch."""
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(np.moveaxis(array, -1, 0)[np.newaxis]))
    return stream.getvalue()


def _write_file(archive: zipfile.ZipFile, name: str, content: bytes) -> dict[str, Any]:
    """Add a file to ``archive``, and return its entry for the description."""
    archive.writestr(name, content)
    return {"source": name, "sha256": hashlib.sha256(content).hexdigest()}
