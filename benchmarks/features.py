"""The run time of each filter of PixelFeatures."""

import tifffile
from common import build_parser, load_isbi, print_table, time_call

from skexpert import PixelFeatures
from skexpert.features import FEATURE_NAMES


def main():
    data = build_parser(__doc__).parse_args().data
    section = load_isbi(data)[0][0]
    volume = tifffile.imread(data / "fibsem" / "volume.tif")
    rows = []
    for name in (*FEATURE_NAMES, "all"):
        rows.append([name])
        for image, repeats in ((section, 3), (volume[:64, :64, :64], 1)):
            runs = (time_call(PixelFeatures(name).fit_transform, [image]) for _ in range(repeats))
            rows[-1].append(f"{1000 * min(seconds for _, seconds in runs):.0f}")
    print_table(["Filter", "512 x 512, ms", "64 x 64 x 64, ms"], rows)


if __name__ == "__main__":
    main()
