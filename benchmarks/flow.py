"""The Dice of ISBI membrane labels warped from the next section by each flow, and its run time."""

import numpy as np
from common import build_parser, load_isbi, print_table, time_call
from skimage.registration import optical_flow_tvl1

from skexpert.sections import optical_flow, warp

PAIRS = {"baseline": (3, 9, 21, 25), "test": range(20, 29)}


def compute_plain_tvl1(fixed, moving):
    """Run scikit-image's TV-L1 alone, without the search for a global shift."""
    return np.stack(optical_flow_tvl1(fixed, moving), axis=-1)


def compute_folded_fraction(flow):
    """Return the fraction of 4 x 4 cells where the flow's Jacobian determinant is negative."""
    (a, b), (c, d) = (np.gradient(flow[::4, ::4, axis], 4) for axis in (0, 1))
    return np.mean((1 + a) * (1 + d) - b * c < 0)


def evaluate_pair(sections, labels, first, method):
    """Return the Dice of the warped labels, the folded fraction and the seconds."""
    if callable(method):
        flow, seconds = time_call(method, sections[first], sections[first + 1])
    else:
        flow, seconds = time_call(optical_flow, sections[first], sections[first + 1], method)
    truth = labels[first] > 0
    warped = warp(labels[first + 1], flow, order=0) > 0
    dice = 2 * (truth & warped).sum() / (truth.sum() + warped.sum())
    return dice, compute_folded_fraction(flow), seconds


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--pairs", choices=PAIRS, default="baseline")
    args = parser.parse_args()
    sections, labels = load_isbi(args.data)
    methods = {f"`{m!r}`".replace("'", '"'): m for m in (None, "dis", "sift", "tvl1")}
    rows = []
    for name, method in (methods | {"scikit-image's TV-L1": compute_plain_tvl1}).items():
        results = [evaluate_pair(sections, labels, first, method) for first in PAIRS[args.pairs]]
        dice, folds, seconds = np.transpose(results)
        scores = [f"{value:.3f}" for value in (*dice, dice.mean())]
        rows.append([name, *scores, f"{folds.mean():.1%}", f"{seconds.mean():.3f}"])
    pairs = [f"{first}-{first + 1}" for first in PAIRS[args.pairs]]
    print_table(["Flow", *pairs, "Mean Dice", "Folded", "Seconds per pair"], rows)


if __name__ == "__main__":
    main()
