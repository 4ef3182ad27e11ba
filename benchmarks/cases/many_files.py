"""Many small images, as arrays and as files, where the overhead per image dominates."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import PIL.Image
import tifffile
from skimage.measure import regionprops_table
from sklearn.pipeline import make_pipeline

import skexpert
from skexpert import datasets, io

from .case import Case, CaseData, Method, Metric
from .instance_segmenter import LOW_EFFORT, MASK_F1, get_mask_model_path, insert_model_path
from .object_functions import PROPERTIES


def make_fields(scale: float, seed: int) -> CaseData:
    """100 images of 64 x 64 with an id per nucleus; their number scales."""
    seeds = range(seed, seed + round(100 * scale))
    samples = [datasets.make_nuclei((64, 64), density=0.4, random_state=each) for each in seeds]
    X, y, _ = map(list, zip(*samples, strict=True))
    return CaseData(None, None, X, y)


def write_files(data: CaseData) -> None:
    """Write the directories ``images`` and ``ids`` of TIFF files, and ``masks`` of PNG files."""
    for directory in ("images", "ids", "masks"):
        Path(directory).mkdir()
    for index, (image, ids) in enumerate(zip(data.X_test, data.y_test, strict=True)):
        tifffile.imwrite(f"images/{index}.tif", image)
        tifffile.imwrite(f"ids/{index}.tif", ids.astype("uint16"))
        PIL.Image.fromarray((ids > 0).astype("uint8")).save(f"masks/{index}.png")


def make_file_method(name: str, function: Callable[[], Any]) -> Method:
    """Return a method that times ``function`` on the files of `write_files`."""

    def time_steps(data: CaseData, timer: Any) -> Any:
        write_files(data)
        return timer("", function)

    return Method(name, time_steps)


def make_command_method(name: str, command_line: str) -> Method:
    """Return a method that times a command on those files. ``MODEL`` is the shared model."""

    def time_steps(data: CaseData, timer: Any) -> None:
        write_files(data)
        timer.time_command("", insert_model_path(command_line))

    return Method(name, time_steps)


def make_prediction_method(name: str, wrap_model: Callable[[Any], Any]) -> Method:
    """Return a method that times ``predict`` of the shared model inside ``wrap_model``."""

    def time_steps(data: CaseData, timer: Any) -> Any:
        return timer("", wrap_model(skexpert.load(get_mask_model_path())).predict, data.X_test)

    return Method(name, time_steps)


def read_with_tifffile() -> list[tuple[Any, Any]]:
    """Read each label file and its image."""
    paths = Path("ids").iterdir()
    return [(tifffile.imread(path), tifffile.imread(Path("images", path.name))) for path in paths]


def measure_with_regionprops() -> pd.DataFrame:
    """Read the files, measure their objects, and return one table."""
    pairs = read_with_tifffile()
    return pd.concat(pd.DataFrame(regionprops_table(*pair, PROPERTIES)) for pair in pairs)


_REGIONPROPS = make_file_method("`regionprops_table` per file", measure_with_regionprops)
_ROW_FRACTION = Metric(
    "Rows per object", lambda y, table: len(table) / sum(int(ids.max()) for ids in y)
)
_COMMANDS = {
    f"`skexpert train --effort {LOW_EFFORT}`": (
        f"train images --labels masks --effort {LOW_EFFORT} -o model.skx"
    ),
    "`skexpert predict`": "predict MODEL images -o results",
    "`skexpert predict --objects`": "predict MODEL images --objects -o results",
    "`skexpert score` of a model": "score MODEL images --labels masks",
    "`skexpert score --instances`": "score ids --labels ids --instances",
}

CASES = [
    Case(make_fields, make_prediction_method("`predict`", lambda model: model), metric=MASK_F1),
    Case(make_fields, make_prediction_method("`Pipeline.predict`", make_pipeline), metric=MASK_F1),
    Case(
        make_fields,
        make_file_method("`read_samples`", lambda: io.read_samples("images", "ids")),
        make_file_method("tifffile", read_with_tifffile),
    ),
    Case(
        make_fields,
        make_file_method("`read_predictions`", lambda: io.read_predictions("ids", "ids")),
    ),
    Case(
        make_fields,
        make_file_method(
            "`find_samples`, `find_images` and `fingerprint`",
            lambda: (io.find_samples("images"), io.fingerprint(*io.find_images("images"))),
        ),
    ),
    Case(
        make_fields,
        make_file_method("`LabelFiles`", lambda: io.LabelFiles("ids", "images").measure_objects()),
        _REGIONPROPS,
        _ROW_FRACTION,
    ),
    Case(
        make_fields,
        make_command_method("`skexpert measure`", "measure ids --images images -o objects.csv"),
    ),
    *(Case(make_fields, make_command_method(*item)) for item in _COMMANDS.items()),
]
