"""Make a synthetic whole brain on disk (7.4 GB), or run ``skexpert plaques`` on it."""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

import pandas as pd
import tifffile
from common import print_table, time_call

from skexpert.datasets import make_plaques
from skexpert.plaques._detection._matching import count_matches

N_CHANNELS = 5


def write_brain(directory: Path, shape: list[int]) -> None:
    """Write an uncompressed OME-TIFF, a plane per section and channel, and the true plaques."""
    volume, _, truth = make_plaques(shape, n_channels=N_CHANNELS, lazy=True, random_state=70)
    slabs = (volume[z : z + 6].compute(num_workers=2) for z in range(0, len(volume), 6))
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", volume.spacing, strict=True)}
    directory.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        directory / "brain.ome.tif",
        (s[..., c].copy() for slab in slabs for s in slab for c in range(N_CHANNELS)),
        shape=(shape[0], N_CHANNELS, *shape[1:]),
        dtype=volume.dtype,
        bigtiff=True,
        metadata={"axes": "ZCYX", **sizes},
    )
    truth.to_csv(directory / "truth.csv", index=False)
    print(f"Peak memory: {format_peak_memory(resource.RUSAGE_SELF)} GB")


def run_benchmark(directory: Path, options: list[str]) -> None:
    """Run ``skexpert plaques`` on the brain in ``directory``; print its time, memory and F1."""
    command = [sys.executable, "-m", "skexpert", "plaques", directory / "brain.ome.tif", *options]
    command += ["--plaque-volume", "6.5e-5", "-o", directory / "results", "--overwrite"]
    _, seconds = time_call(subprocess.run, command, check=True)
    truth, detections = (
        pd.read_csv(directory / "truth.csv"),
        pd.read_csv(directory / "results/plaques.csv"),
    )
    centers = detections[["z_um", "y_um", "x_um"]].to_numpy()
    matches = count_matches(centers, truth[["z", "y", "x"]].to_numpy(), truth["radius"].to_numpy())
    row = {
        "Minutes": f"{seconds / 60:.1f}",
        "Peak memory, GB": format_peak_memory(resource.RUSAGE_CHILDREN),
        "True plaques": len(truth),
        "Found": f"{len(detections)} ({len(detections) / len(truth) - 1:+.1%})",
        "F1": f"{2 * matches / (len(detections) + len(truth)):.3f}",
    }
    print_table(list(row), [list(row.values())])


def format_peak_memory(target: int) -> str:
    """Return the peak resident memory of the `resource` target ``target``, in GB."""
    return f"{resource.getrusage(target).ru_maxrss * 1024 / 1e9:.2f}"


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, epilog="Other options go to skexpert.")
    options.add_argument("step", choices=["make", "run"])
    options.add_argument("directory", type=Path)
    options.add_argument("--shape", type=int, nargs=3, default=[210, 1542, 2287])
    args, others = options.parse_known_args()
    if args.step == "make":
        write_brain(args.directory, args.shape)
    else:
        run_benchmark(args.directory, others)


if __name__ == "__main__":
    main()
