"""
Thin frames from thick ones
===========================

A thick section, or a long exposure, is the mean of several thin frames.
`~skexpert.SuperSlicingTransformer` recovers them from the motion between the thick ones. Here
scikit-image's cameraman is rotated synthetically, so that the thin frames are known.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, metrics, transform

from skexpert import SuperSlicingTransformer

photograph = transform.rescale(data.camera(), 0.5, anti_aliasing=True)
thin = np.stack([transform.rotate(photograph, 1.2 * t, order=3) for t in range(21)])
thin = thin[:, 30:158, 64:192]
thick = thin.reshape(7, 3, 128, 128).mean(axis=1)

(recovered,) = SuperSlicingTransformer(n_subframes=3).fit_transform([thick])
print(thick.shape, "->", recovered.shape)

# %%
# Frames 9 to 11 were averaged into thick frame 3.

figure, axes = plt.subplots(1, 3, figsize=(10, 3.7), layout="constrained")
axes[0].imshow(thin[9], cmap="gray", vmin=0, vmax=1)
axes[0].set_title("True frame 9")
estimates = {"Thick frame 3": thick[3], "Recovered frame 9": recovered[9].astype(float)}
for ax, (name, frame) in zip(axes[1:], estimates.items(), strict=True):
    ax.imshow(frame, cmap="gray", vmin=0, vmax=1)
    psnr = metrics.peak_signal_noise_ratio(thin[9], frame, data_range=1)
    ax.set_title(f"{name}: PSNR {psnr:.0f} dB")
plt.setp(axes, xticks=[], yticks=[])
plt.show()
