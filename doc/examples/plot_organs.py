"""
Finding and outlining an organ
==============================

`~skexpert.MarginalSpaceDetector` searches an organ's position, then its orientation, then its size,
each time only among the best hypotheses so far. `~skexpert.ShapeModelSegmenter` starts from that
pose, and moves a mesh to the organ's boundaries. The scans are synthetic and 2-D; volumes work in
the same way.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.collections import LineCollection

from skexpert import MarginalSpaceDetector, ShapeModelSegmenter
from skexpert.datasets import make_organs

images, labels, poses = make_organs(34, (96, 96), spacing=1.5, random_state=0)


def plot_scan(ax, image, title):
    """Plot a scan in millimeters, which poses and meshes are in."""
    low = -1.5 / 2
    high = 95.5 * 1.5
    ax.imshow(image, cmap="gray", extent=(low, high, high, low))
    ax.set(title=title, xticks=[], yticks=[], autoscale_on=False)


def plot_box(ax, pose, **style):
    corners = pose.to_image(np.array([(-1, -1), (-1, 1), (1, 1), (1, -1), (-1, -1)]) / 2)
    ax.plot(corners[:, 1], corners[:, 0], **style)


# %%
# The low ``effort`` only keeps the example quick. The first four scans are held out.

detector = MarginalSpaceDetector(effort=0.2, random_state=0).fit(images[4:], poses[4:])

figure, axes = plt.subplots(1, 4, figsize=(11, 3.1), layout="constrained")
for ax, stage in zip(axes, ["position", "orientation", "size"], strict=False):
    plot_scan(ax, images[0], f"Best 20 after {stage}")
    for pose in detector.predict_candidates(images[:1], stage=stage)[0][:20]:
        if stage == "position":
            ax.plot(*pose.center[::-1], ".", color="orange")
        else:
            plot_box(ax, pose, color="orange", linewidth=0.6)
plot_scan(axes[3], images[0], "Result, and truth (dashed)")
plot_box(axes[3], detector.predict(images[:1])[0], color="orange")
plot_box(axes[3], poses[0], color="cyan", linestyle="--")

# %%
# The segmenter learns from masks, and trains a detector of its own. Each label gets a closed mesh.

model = ShapeModelSegmenter(effort=0.2, random_state=0).fit(images[4:], labels[4:])

figure, axes = plt.subplots(1, 4, figsize=(11, 3.1), layout="constrained")
for i, (ax, meshes) in enumerate(zip(axes, model.predict_meshes(images[:4]), strict=True)):
    plot_scan(ax, images[i], f"Dice {model.score([images[i]], [labels[i]]):.2f}")
    for label, (vertices, faces) in meshes.items():
        ax.add_collection(LineCollection(vertices[faces][..., ::-1], color=f"C{label}"))
plt.show()
