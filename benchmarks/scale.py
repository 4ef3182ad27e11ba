"""Out-of-core segmentation: time, memory, chunk reads, and recovery from a killed worker.

The volumes are the ISBI stack, or an isotropic FIB-SEM volume, enlarged by symmetric padding.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile
import zarr
from common import ISBI_SPACING, compute_best_f1, load_isbi, print_table, run_cases, time_call
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import skexpert
from skexpert import ConvolutionalSegmenter, Image
from skexpert._core.lazy.regions import Region, expand_region, split_region, split_shape
from skexpert.io import read_labels

GIGAVOXEL_SHAPE = (240, 2048, 2048)
IN_MEMORY_SHAPE = (64, 1024, 1024)
CHUNK_SHAPE = (64, 64, 64)
DENSE_SECTION_COUNTS = (32, 320)
SPACING_OPTIONS = ["--spacing", ",".join(map(str, ISBI_SPACING)), "--unit", "nm"]


def read_padded_region(sample: NDArray, region: Region) -> NDArray:
    """Return ``region`` of ``sample`` extended by symmetric padding."""
    for axis, extent in enumerate(region):
        index = np.pad(np.arange(sample.shape[axis]), (0, extent.stop), "symmetric")
        sample = sample.take(index[extent], axis)
    return sample


def write_padded_zarr(path: Path, sample: NDArray, shape: tuple[int, ...]) -> Any:
    """Write ``sample``, symmetrically padded to ``shape``, as a Zarr array."""
    array = zarr.create_array(
        path, shape=shape, chunks=CHUNK_SHAPE, dtype=sample.dtype, dimension_names=tuple("zyx")
    )
    for region in split_shape(shape, (64, 1024, 1024)):
        array[region] = read_padded_region(sample, region)
    return array


@contextmanager
def open_workspace(data: Path, shape: tuple[int, ...]) -> Iterator[tuple[Path, Any, Any]]:
    """Yield a temporary directory with ``volume.zarr`` and ``model.skx``, and both objects."""
    sections, labels = load_isbi(data)
    model = ConvolutionalSegmenter(random_state=0)
    model.fit([Image(sections[:20], ISBI_SPACING, "nm")], [labels[:20]])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        skexpert.save(model, directory / "model.skx")
        yield directory, write_padded_zarr(directory / "volume.zarr", sections, shape), model


def run_command(
    directory: Path,
    *arguments: str,
    on_poll: Callable[[], Any] = lambda: None,
    python: str = sys.executable,
) -> tuple[float, float]:
    """Run skexpert; return the seconds and the peak resident MB, including child processes."""
    start = time.perf_counter()
    peak = 0.0
    with psutil.Popen([python, "-m", "skexpert", *arguments, "-q"], cwd=directory) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError, psutil.Error):  # The process may have exited.
                status = Path(f"/proc/{process.pid}/status").read_text()
                total_rss = sum(p.memory_info().rss for p in (process, *process.children()))
                peak = max(peak, 1024 * int(status.split("VmHWM:")[1].split()[0]), total_rss)
            on_poll()
            time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments)
    return time.perf_counter() - start, peak / 1e6


def run_predict(
    directory: Path, output: str, *options: str, **run_options: Any
) -> tuple[float, float]:
    """Run ``skexpert predict`` in the directory of `open_workspace`."""
    arguments = ["model.skx", "volume.zarr", "-o", output, *SPACING_OPTIONS, *options]
    return run_command(directory, "predict", *arguments, **run_options)


def benchmark_predict(data: Path) -> None:
    """Compare ``skexpert predict``, on a small and a gigavoxel volume, with in-memory inference."""
    rows = []
    with open_workspace(data, IN_MEMORY_SHAPE) as (directory, volume, model):
        (expected,), seconds = time_call(model.predict, [volume[...]])
        rate = expected.size / seconds

        def add_row(name: str, shape: Any, seconds: float, peak: Any, mismatch_count: Any) -> None:
            row_rate = np.prod(shape) / seconds
            figures = f"{seconds:.0f}", f"{row_rate / 1e6:.2f}", f"{row_rate / rate:.0%}"
            rows.append(
                [name, "x".join(map(str, shape)), *figures, peak and f"{peak:.0f}", mismatch_count]
            )

        add_row("`predict`, in memory", IN_MEMORY_SHAPE, seconds, "", "")
        cost = run_predict(directory, "small.zarr")
        mismatch_count = np.count_nonzero(
            np.asarray(read_labels(directory / "small.zarr")) != expected
        )
        add_row("`skexpert predict`", IN_MEMORY_SHAPE, *cost, mismatch_count)
        (directory / "volume.zarr").rename(directory / "fits.zarr")
        write_padded_zarr(directory / "volume.zarr", load_isbi(data)[0], GIGAVOXEL_SHAPE)
        add_row("`skexpert predict`", GIGAVOXEL_SHAPE, *run_predict(directory, "large.zarr"), "")
    header = ["", "Volume", "Seconds", "Mvoxel/s", "Rate", "Peak MB", "Voxels that differ"]
    print_table(header, rows)


def benchmark_dense_fit(data: Path) -> None:
    """Fit on the dense labels of sections 0-19, mirrored to 8 and to 84 million pixels."""
    sections, labels = load_isbi(data)
    rows = []
    for section_count in DENSE_SECTION_COUNTS:
        X, y = (read_padded_region(a[:20], (slice(0, section_count),)) for a in (sections, labels))
        model, seconds = time_call(ConvolutionalSegmenter(random_state=0).fit, X, y)
        best_f1 = compute_best_f1(model.predict_proba(sections[20:])[..., 1], labels[20:])
        rows.append([f"{y.size / 1e6:.1f}", f"{seconds:.1f}", f"{best_f1:.3f}"])
    print_table(["Labeled Mpixels", "Fit, s", "Best F1"], rows)


class ReadRecordingStore(zarr.storage.WrapperStore):
    """A store that records the indices of the chunks that are read."""

    chunks: set[tuple[int, ...]]

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        if key.startswith("c/"):
            self.chunks.add(tuple(map(int, key.split("/")[1:])))
        return await super().get(key, *args, **kwargs)


def add_scribble(labels: NDArray, scribbles: Any, rng: np.random.Generator, value: int) -> Region:
    """Label the 50 pixels of a class nearest to a random point; return their bounding box."""
    corner = [int(rng.integers(n - 64)) for n in scribbles.shape]
    region = tuple(slice(i, i + extent) for i, extent in zip(corner, (1, 64, 64), strict=True))
    class_pixels = np.argwhere(read_padded_region(labels, region) == value)
    if len(class_pixels) < 50:
        return add_scribble(labels, scribbles, rng, value)
    center = class_pixels[rng.integers(len(class_pixels))]
    points = class_pixels[np.argsort(np.linalg.norm(class_pixels - center, axis=1))[:50]] + corner
    scribbles.vindex[tuple(points.T)] = value + 1
    return tuple(
        map(slice, points.min(axis=0).tolist(), (points.max(axis=0) + 1).tolist(), strict=True)
    )


def benchmark_fit(data: Path) -> None:
    """Fit on 40 scribbles of 50 voxels, at random positions in a gigavoxel of sections 0-19."""
    sections, labels = load_isbi(data)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        volume = write_padded_zarr(directory / "volume.zarr", sections[:20], GIGAVOXEL_SHAPE)
        scribbles = zarr.from_array(directory / "scribbles.zarr", data=volume, write_data=False)
        regions = [add_scribble(labels[:20], scribbles, rng, i % 2) for i in range(40)]
        store = ReadRecordingStore(
            zarr.storage.LocalStore(directory / "volume.zarr", read_only=True)
        )
        store.chunks = set()
        model = ConvolutionalSegmenter(unlabeled=0, spacing=ISBI_SPACING, random_state=0)
        seconds = time_call(model.fit, [zarr.open_array(store, mode="r")], [scribbles])[1]
        arguments = [
            "volume.zarr",
            "--scribbles",
            "scribbles.zarr",
            "-o",
            "model.skx",
        ]
        cost = run_command(directory, "train", *arguments, *SPACING_OPTIONS)
    receptive_field_chunks = {
        tuple(s.start // extent for s, extent in zip(chunk, CHUNK_SHAPE, strict=True))
        for region in regions
        for chunk in split_region(
            expand_region(region, (1, 91, 91), GIGAVOXEL_SHAPE)[0], CHUNK_SHAPE
        )
    }
    counts = [
        volume.nchunks,
        len(store.chunks & receptive_field_chunks),
        len(store.chunks - receptive_field_chunks),
    ]
    score = model.score([sections[20:]], [labels[20:] + 1])
    print_table(
        [
            "Chunks",
            "Read in receptive field",
            "Others read",
            "`fit`, s",
            "`train`, s",
            "Peak MB",
            "F1",
        ],
        [[*counts, f"{seconds:.0f}", *(f"{c:.0f}" for c in cost), f"{score:.3f}"]],
    )


def benchmark_killed_worker(data: Path) -> None:
    """Kill one of two workers once a block is stored, and compare with the result in memory."""
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        open_workspace(data, (32, 1024, 1024)) as (directory, volume, model),
        LocalCluster(n_workers=2, **options) as cluster,
    ):
        states_at_kill = []

        def kill_worker_once() -> None:
            stored_block_count = len(list(directory.glob(".labels.zarr.partial/*/done/*")))
            if stored_block_count >= 2 and not states_at_kill:
                time.sleep(1)
                states_at_kill.append((stored_block_count, len(cluster.scheduler.workers)))
                psutil.Process(cluster.workers[0].pid).kill()

        scheduler = ["--scheduler", cluster.scheduler_address, "--memory", "500M"]
        run_predict(directory, "labels.zarr", *scheduler, on_poll=kill_worker_once)
        result = np.asarray(read_labels(directory / "labels.zarr"))
        mismatch_count = np.count_nonzero(result != model.predict([volume[...]])[0])
    print_table(
        ["Blocks stored at the kill", "Workers", "Voxels that differ"],
        [[*states_at_kill[0], mismatch_count]],
    )


def benchmark_memory(data: Path) -> None:
    """Measure the peak memory of other models and commands under a low ``--memory``."""
    sections, labels = load_isbi(data)
    X, y = [Image(sections[:4], ISBI_SPACING, "nm")], [labels[:4]]
    fast_params = {"effort": 0.1, "random_state": 0}
    linear = skexpert.PixelClassifier(LogisticRegression(), max_samples=5000, random_state=0)
    features = skexpert.PixelFeatures(scales=(1, 4), per_section=True)
    isotropic_volume = tifffile.imread(data / "fibsem" / "volume.tif")
    corner = isotropic_volume[:48, :96, :96]
    models = {
        "Neighbors": ConvolutionalSegmenter(n_stages=3, neighbors="dis", **fast_params).fit(X, y),
        "Graph cut": skexpert.GraphCutSegmenter(
            ConvolutionalSegmenter(n_stages=1, **fast_params)
        ).fit(X, y),
        "Section features": make_pipeline(skexpert.NeighborSectionFeatures(features), linear).fit(
            X, y
        ),
        "Isotropic": ConvolutionalSegmenter(n_stages=3, spacing=1, **fast_params).fit(
            [corner], [corner > corner.mean()]
        ),
    }
    limits = dict(zip(models, (1100, 700, 1200, 600), strict=True))
    rows = []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_padded_zarr(directory / "stack.zarr", sections, (8, 1152, 1152))
        write_padded_zarr(directory / "cube.zarr", isotropic_volume, (224, 224, 224))
        runs = {"`superslice`": ("superslice stack.zarr", 1200)}
        for i, (title, model) in enumerate(models.items()):
            skexpert.save(model, directory / f"{i}.skx")
            volume = "cube.zarr" if title == "Isotropic" else "stack.zarr"
            runs[title] = f"predict {i}.skx {volume}", limits[title]
        for title, (line, limit) in runs.items():
            options = ["--memory", f"{limit}M", "-o", "result.zarr", "--overwrite"]
            rows.append([title, limit, f"{run_command(directory, *line.split(), *options)[1]:.0f}"])
            print(rows[-1], flush=True)
    print_table(["", "`--memory`, MB", "Peak MB"], rows)


if __name__ == "__main__":
    run_cases(
        __doc__,
        benchmark_predict,
        benchmark_dense_fit,
        benchmark_fit,
        benchmark_killed_worker,
        benchmark_memory,
    )
