"""The default segmenter's speed beside another skexpert release and the U-Net's two runtimes.

``--baseline-python`` is the interpreter of an environment that holds the other release. Each one
fits its own default model. Their runs alternate, since a machine's speed drifts.
The case ``device`` compares the compiled kernels with inference on a torch device.
"""

import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import peers
import tifffile
from common import build_parser, load_isbi, print_table, time_call
from numpy.typing import NDArray
from scale import run_command, write_padded_zarr

from skexpert import ConvolutionalSegmenter

ROUND_COUNT = 3
#: The repetitions of one test section along each axis, in the case ``device``.
MOSAIC_REPETITIONS = (1, 8, 8)
#: Each release runs these with the public interface alone, in the working directory.
FIT_SCRIPT = """
import sys, time, numpy as np, skexpert
data = np.load("training.npz")
model = skexpert.ConvolutionalSegmenter(spacing=data["spacing"].item() or None, random_state=0)
start = time.perf_counter()
model.fit(data["images"], data["labels"])
print(time.perf_counter() - start)
skexpert.save(model, sys.argv[1])
"""
PREDICT_SCRIPT = """
import sys, timeit, numpy as np, skexpert
model, images = skexpert.load(sys.argv[1]), np.load("test.npy")
print(np.median(timeit.repeat(lambda: model.predict_proba(images), number=1, repeat=5)))
"""


def run_script(python: str, script: str, directory: Path, model_name: str) -> float:
    """Return the seconds that ``script`` prints."""
    command = [python, "-c", script, f"{model_name}.skx"]
    return float(subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE).stdout)


def build_onnx_predictor(directory: Path, shape: tuple[int, ...]) -> peers.Predictor:
    """Return the peers' U-Net under ONNX Runtime. Its weights do not affect its speed."""
    import onnxruntime
    import torch

    network, compute_logits = peers.build_unet(1, 2)
    network.forward = lambda batch: compute_logits(batch).softmax(1)
    path = directory / "unet.onnx"
    torch.onnx.export(network.eval(), (torch.zeros(1, *shape, 1),), path, verbose=False)
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    return lambda images: [
        session.run(None, {name: peers.standardize_channels(image)[np.newaxis]})[0]
        for image in images
    ]


def benchmark_sections(data: Path, releases: dict[str, str], directory: Path) -> None:
    """Print the rate of predicting ISBI's ten test sections, as the median of the rounds."""
    X, y = load_isbi(data)
    np.savez(directory / "training.npz", images=X[:20], labels=y[:20], spacing=0)
    np.save(directory / "test.npy", X[20:])

    def time_peer(predict: Callable[[NDArray], object]) -> float:
        time.sleep(0.5)  # The previous runtime's threads spin for a while.
        return time_call(predict, X[20:])[1]

    fit_seconds = {}
    timers = {}
    for name, python in releases.items():
        fit_seconds[name] = f"{run_script(python, FIT_SCRIPT, directory, name):.1f}"
        timers[name] = partial(run_script, python, PREDICT_SCRIPT, directory, name)
    timers["U-Net, torch"] = partial(time_peer, peers.fit_unet(X[:20], y[:20], seconds=1))
    timers["U-Net, ONNX Runtime"] = partial(time_peer, build_onnx_predictor(directory, X.shape[1:]))
    seconds = np.median([[timer() for timer in timers.values()] for _ in range(ROUND_COUNT)], 0)
    rows = [
        [name, fit_seconds.get(name, ""), f"{X[20:].size / t / 1e6:.2f}", f"{t / seconds[0]:.1f}"]
        for name, t in zip(timers, seconds, strict=True)
    ]
    print_table(["", "Fit, s", "Mpixel/s", "Relative time"], rows)


def benchmark_isotropic(data: Path, releases: dict[str, str], directory: Path, side: int) -> None:
    """Print the time and memory of ``skexpert predict`` on a cube, from Zarr to Zarr."""
    corner = tifffile.imread(data / "fibsem" / "volume.tif")[:64, :128, :128]
    labels = corner > corner.mean()
    np.savez(directory / "training.npz", images=[corner], labels=[labels], spacing=1)
    write_padded_zarr(directory / "volume.zarr", corner, (side,) * 3)
    rows = []
    for name, python in releases.items():
        run_script(python, FIT_SCRIPT, directory, name)
        arguments = ["predict", f"{name}.skx", "volume.zarr", "-o", f"{name}.zarr"]
        seconds, peak = run_command(directory, *arguments, python=python)
        rows.append([name, f"{seconds:.0f}", f"{side**3 / seconds / 1e6:.2f}", f"{peak:.0f}"])
    print_table([f"{side}^3 voxels", "Seconds", "Mvoxel/s", "Peak MB"], rows)


def benchmark_device(data: Path, device: str) -> None:
    """Print one model's rate on the CPU and on ``device``, and the difference of its results."""
    X, y = load_isbi(data)
    model = ConvolutionalSegmenter(random_state=0).fit(X[:20], y[:20])
    rows = []
    for images in (X[20:], np.tile(X[20], MOSAIC_REPETITIONS)):
        predict = partial(model.predict_proba, images)
        model.set_params(device="cpu")
        expected = predict()
        for name in ("cpu", device):
            model.set_params(device=name)
            actual = predict()  # The first call also initializes the device.
            seconds = np.median(timeit.repeat(predict, number=1, repeat=ROUND_COUNT))
            rows.append(
                [
                    " x ".join(map(str, images.shape)),
                    name,
                    f"{images.size / seconds / 1e6:.1f}",
                    f"{np.abs(actual - expected).max():.1e}",
                    np.count_nonzero(actual.argmax(axis=-1) != expected.argmax(axis=-1)),
                ]
            )
    print_table(["Pixels", "Device", "Mpixel/s", "Max. difference", "Changed"], rows)


def main() -> None:
    """Print the table of each selected case."""
    parser = build_parser(__doc__)
    cases = ["sections", "isotropic"]
    parser.add_argument("--cases", nargs="+", choices=[*cases, "device"], default=cases)
    parser.add_argument("--device", default="cuda", help="for the case 'device'")
    parser.add_argument("--baseline-python", help="by default, only this release runs")
    parser.add_argument("--side", type=int, default=1000, help="of the isotropic cube, in voxels")
    arguments = parser.parse_args()
    releases = {"current": sys.executable}
    if arguments.baseline_python:
        releases["baseline"] = arguments.baseline_python
    with tempfile.TemporaryDirectory() as name:
        if "sections" in arguments.cases:
            benchmark_sections(arguments.data, releases, Path(name))
        if "isotropic" in arguments.cases:
            benchmark_isotropic(arguments.data, releases, Path(name), arguments.side)
    if "device" in arguments.cases:
        benchmark_device(arguments.data, arguments.device)


if __name__ == "__main__":
    main()
