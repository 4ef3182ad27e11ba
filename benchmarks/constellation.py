"""ConstellationClassifier on Caltech faces and motorbikes, beside whole-image HOG with an SVM."""

from pathlib import Path

import cv2
import imageio.v3 as iio
import numpy as np
from common import build_parser, get_case_name, print_table, time_call
from skimage.feature import hog
from sklearn.metrics import roc_curve
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from skexpert import ConstellationClassifier

OBJECTS = ("faces", "motorbikes")
#: The canvas's height and width, and the range of scales of what is pasted into it.
PASTINGS = {"large": ((300, 400), (0.6, 1.4)), "small": ((200, 240), (0.45, 0.9))}
SEEDS = (0, 1, 2)

_regions = {}


class CachingClassifier(ConstellationClassifier):
    """Finds each image's regions once, for the cases that are not timed."""

    def _compute_descriptors(self, image):
        key = id(image.data), self.n_regions, self.min_radius
        if key not in _regions:
            _regions[key] = (
                image,
                super()._compute_descriptors(image),
            )  # The image keeps its id in use.
        return _regions[key][1]


def load_caltech(data, validation):
    """Return the training and the test images, each by directory name."""
    train, test = {}, {}
    for name in (*OBJECTS, "background"):
        paths = sorted((data / "caltech" / name).glob("*.jpg"))
        images = [iio.imread(path) for path in (paths[::2] if validation else paths)]
        train[name], test[name] = images[::2], images[1::2]
    return train, test


def make_binary_task(images, name):
    """Return one object's images and the background's, and their labels."""
    X = images[name] + images["background"]
    return X, (np.arange(len(X)) < len(images[name])).astype(int)


def compute_equal_error(y, scores):
    """Return the error in percent where false positives and misses are equally common."""
    false_positive_rates, true_positive_rates, _ = roc_curve(y, scores, drop_intermediate=False)
    return 100 * np.interp(
        0, false_positive_rates - (1 - true_positive_rates), false_positive_rates
    )


def compute_constellation_error(train, test, name, seed=0, **params):
    model = CachingClassifier(random_state=seed, **params).fit(*make_binary_task(train, name))
    X, y = make_binary_task(test, name)
    return compute_equal_error(y, model.decision_function(X))


def compute_hog_features(images):
    """Return HOG descriptors of the whole images, by directory name."""
    return {
        name: [
            hog(cv2.resize(x, (128, 96), interpolation=cv2.INTER_AREA), cells_per_block=(2, 2))
            for x in group
        ]
        for name, group in images.items()
    }


def compute_hog_error(train, test, name):
    model = LinearSVC(C=0.1, random_state=0).fit(*make_binary_task(train, name))
    X, y = make_binary_task(test, name)
    return compute_equal_error(y, model.decision_function(X))


def format_error_row(title, compute_error):
    """Return a table's row: a title, and an error for each object."""
    return [title, *(f"{compute_error(name):.1f}" for name in OBJECTS)]


def benchmark_speed(train, test, plot_directory):
    """Fit and predict with the defaults."""
    rows = []
    for name in OBJECTS:
        model, fit = time_call(
            ConstellationClassifier(random_state=0).fit, *make_binary_task(train, name)
        )
        X, y = make_binary_task(test, name)
        scores, seconds = time_call(model.decision_function, X)
        accuracies = 100 - compute_equal_error(y, scores), 100 * np.mean((scores > 0) == y)
        rows.append([name, *(f"{v:.1f}" for v in (*accuracies, fit, len(X) / seconds))])
    print_table(["Class", "At equal error, %", "predict, %", "Fit, s", "Images/s"], rows)


def benchmark_seeds(train, test, plot_directory):
    """Repeat the defaults from other random initializations, beside the peer."""
    rows = [
        format_error_row(
            f"seed {seed}", lambda name, s=seed: compute_constellation_error(train, test, name, s)
        )
        for seed in SEEDS
    ]
    features = compute_hog_features(train), compute_hog_features(test)
    rows.append(format_error_row("HOG + SVM", lambda name: compute_hog_error(*features, name)))
    print_table(["Error, %", *OBJECTS], rows)


def resize_height(image, height):
    """Crop or symmetrically pad an image, equally at its top and bottom, to a height."""
    padded = np.pad(image, ((height, height), (0, 0)), "symmetric")
    top = (len(padded) - height) // 2
    return padded[top : top + height].copy()


def benchmark_height(train, test, plot_directory):
    """Classify by image height alone, and by content after making all heights equal."""

    def compute_height_error(name):
        (X, y), (X_test, y_test) = make_binary_task(train, name), make_binary_task(test, name)
        tree = DecisionTreeClassifier(min_samples_leaf=10).fit([[len(x)] for x in X], y)
        return compute_equal_error(y_test, tree.predict_proba([[len(x)] for x in X_test])[:, 1])

    equal = [
        {name: [resize_height(x, 150) for x in group] for name, group in images.items()}
        for images in (train, test)
    ]
    rows = [
        format_error_row("height alone", compute_height_error),
        format_error_row("all 150 high", lambda name: compute_constellation_error(*equal, name)),
    ]
    print_table(["Error, %", *OBJECTS], rows)


def paste_into_backgrounds(images, shape, scales, rng):
    """Paste every image into one of the background images, at a random position and scale."""

    def paste_image(image):
        canvas = images["background"][rng.integers(len(images["background"]))]
        canvas = cv2.resize(canvas, shape[::-1], interpolation=cv2.INTER_CUBIC)
        scale = min(np.exp(rng.uniform(*np.log(scales))), shape[0] / len(image))
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=method)
        top, left = rng.integers(np.subtract(shape, image.shape) + 1)
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
        return canvas

    # Negatives are cropped to the objects' typical height, so the outline is uninformative.
    negatives = [resize_height(x, min(len(x), 158)) for x in images["background"]]
    groups = {**images, "background": negatives}
    return {name: [paste_image(x) for x in group] for name, group in groups.items()}


def benchmark_paste(train, test, plot_directory):
    """Test on pasted objects. We train on the plain images; the peer also on pasted ones."""
    rows, plain_features = [], compute_hog_features(train)
    models = {
        name: CachingClassifier(random_state=0).fit(*make_binary_task(train, name))
        for name in OBJECTS
    }
    for title, (shape, scales) in PASTINGS.items():
        rng = np.random.default_rng(0)
        moved_train, moved = (
            paste_into_backgrounds(images, shape, scales, rng) for images in (train, test)
        )
        moved_features, features = compute_hog_features(moved_train), compute_hog_features(moved)
        for name in OBJECTS:
            X, y = make_binary_task(moved, name)
            errors = [
                compute_equal_error(y, models[name].decision_function(X)),
                compute_hog_error(plain_features, features, name),
                compute_hog_error(moved_features, features, name),
            ]
            rows.append([title, name, *(f"{error:.1f}" for error in errors)])
    print_table(["Canvas", "Class", "Ours", "HOG", "HOG trained on pasted"], rows)


def benchmark_clutter(train, test, plot_directory):
    """Train on pasted objects too, so that no training image has its object in the middle."""
    rng = np.random.default_rng(0)
    moved = [paste_into_backgrounds(images, *PASTINGS["small"], rng) for images in (train, test)]
    row = format_error_row(
        "trained on pasted", lambda name: compute_constellation_error(*moved, name)
    )
    print_table(["Error, %", *OBJECTS], [row])


def report_error_curve(title, values, compute_error, path):
    """Print and plot each object's error against some values."""
    errors = np.array([[compute_error(name, value) for name in OBJECTS] for value in values])
    print_table([title, *OBJECTS], [[v, *e] for v, e in zip(values, errors.round(1), strict=True)])
    if path:
        import matplotlib.pyplot as plt

        figure, ax = plt.subplots(figsize=(5, 3), layout="constrained")
        ax.plot(values, errors, "o-", label=OBJECTS, clip_on=False)
        ax.set(xlabel=title, ylabel="Equal error, %", xticks=values, ylim=(0, None))
        ax.legend()
        figure.savefig(path)


def benchmark_parts(train, test, plot_directory):
    """Vary the number of parts."""
    report_error_curve(
        "Parts",
        [1, 2, 3, 4, 6, 8, 10],
        lambda name, n: compute_constellation_error(train, test, name, n_parts=n),
        plot_directory and plot_directory / "constellation-parts.png",
    )


def benchmark_mixing(train, test, plot_directory):
    """Replace some of the objects' training images by background images under the same label."""
    half = len(train["background"]) // 2

    def compute_mixed_error(name, percent):
        # No image is both a positive and a negative: each class has half of the background's.
        n = half * percent // 100
        objects = [train[name][i] for i in np.random.default_rng(0).permutation(len(train[name]))]
        positives = objects[: half - n] + train["background"][half : half + n]
        return compute_constellation_error(
            {name: positives, "background": train["background"][:half]}, test, name
        )

    path = plot_directory and plot_directory / "constellation-mixing.png"
    report_error_curve(
        "Background among the positives, %", [0, 25, 50, 75, 90], compute_mixed_error, path
    )


def benchmark_few(train, test, plot_directory):
    """Train on few images per class."""
    rows = []
    for n in (5, 20):
        subset = {name: group[:: len(group) // n] for name, group in train.items()}
        for name in OBJECTS:
            model = CachingClassifier(random_state=0).fit(*make_binary_task(subset, name))
            X, y = make_binary_task(test, name)
            scores = model.decision_function(X)
            errors = compute_equal_error(y, scores), 100 * np.mean((scores > 0) != y)
            rows.append([n, name, *(f"{error:.1f}" for error in errors)])
    print_table(["Images a class", "Class", "Equal error, %", "Error of predict, %"], rows)


def benchmark_classes(train, test, plot_directory):
    """Learn both objects and the background at once."""
    (X, y), (X_test, y_test) = (
        zip(*((x, name) for name, group in images.items() for x in group), strict=True)
        for images in (train, test)
    )
    accuracy = CachingClassifier(random_state=0).fit(X, y).score(X_test, y_test)
    print(f"Three classes: {100 * accuracy:.1f}% correct\n", flush=True)


def benchmark_paper(train, test, plot_directory):
    """Use as few regions, components and parts as the paper does."""
    sizes = {"n_regions": 30, "n_components": 15, "n_parts": 6}
    row = format_error_row(
        sizes, lambda name: compute_constellation_error(train, test, name, **sizes)
    )
    print_table(["Error, %", *OBJECTS], [row])


def main():
    cases = {
        get_case_name(function.__name__): function
        for function in (
            benchmark_speed,
            benchmark_seeds,
            benchmark_height,
            benchmark_paste,
            benchmark_clutter,
            benchmark_parts,
            benchmark_mixing,
            benchmark_few,
            benchmark_classes,
            benchmark_paper,
        )
    }
    parser = build_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--validation", action="store_true", help="split the training images")
    parser.add_argument("--plots", type=Path, help="the output directory for the plots")
    arguments = parser.parse_args()
    train, test = load_caltech(arguments.data, arguments.validation)
    for case in arguments.cases:
        cases[case](train, test, arguments.plots)


if __name__ == "__main__":
    main()
