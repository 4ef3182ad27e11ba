"""Files as other programs write them, made with the formats' own libraries."""

import warnings

import h5py
import nibabel
import numpy as np
import PIL.Image
import tifffile
import zarr

#: An extension for each format that holds stacks.
SUFFIXES = [".tif", ".ome.tif", ".nii", ".nii.gz", ".h5", ".zarr", ".npy"]


def make_noise(*shape, dtype=np.uint8):
    """Return seeded random integers from 1 to 119."""
    return np.random.default_rng(0).integers(1, 120, shape).astype(dtype)


def save_without_metadata(path, data):
    """Save a gray image or stack with no more metadata than its format requires."""
    name = path.name.lower()
    if name.endswith(".tif"):
        tifffile.imwrite(path, data, photometric="minisblack")
    elif ".nii" in name:
        data = data.astype(np.uint8) if data.dtype == bool else data
        nibabel.save(nibabel.Nifti1Image(data.T, None, dtype=data.dtype), path)
    elif name.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file["group/volume"] = data
    elif name.endswith(".zarr"):
        zarr.create_array(path, data=data, overwrite=True)
    else:
        with path.open("wb") as file:
            np.save(file, data)
    return path


def save_nifti(path, data, affine, order=(0, 1, 2), flips=(1, 1, 1)):
    """Save an (x, y, z) volume with permuted and flipped axes, at the same world coordinates."""
    image = nibabel.Nifti1Image(data, affine)
    image.header.set_xyzt_units("mm")
    nibabel.save(image.as_reoriented(np.column_stack([order, flips])), path)
    return path


def make_oblique_affine(steps):
    """Return an affine from (x, y, z) indices, with a small rotation and a translation."""
    linear = nibabel.eulerangles.euler2mat(0.2, -0.1, 0.15) * steps
    return nibabel.affines.from_matvec(linear, [-31.5, 20.25, 7])


def save_multifile_ome_tiff(directory, data):
    """Save uint8 (channel, section, y, x) as an OME-TIFF with a file per plane."""
    names = {(c, z): f"z{z}_c{c}.ome.tif" for c, z in np.ndindex(data.shape[:2])}
    planes = "".join(
        f'<TiffData FirstZ="{z}" FirstC="{c}" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for (c, z), name in names.items()
    )
    sizes = " ".join(f'Size{axis}="{n}"' for axis, n in zip("CZYX", data.shape, strict=True))
    for index, name in names.items():
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{name}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint8" '
            f'DimensionOrder="XYZCT" {sizes} SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(directory / name, data[index], description=xml, metadata=None)


def save_virtual_dataset(directory, data):
    """Save a stack as whole.h5, a virtual dataset with a file per section."""
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    for z, section in enumerate(data):
        with h5py.File(directory / f"part{z}.h5", "w") as file:
            file["data"] = section
        layout[z] = h5py.VirtualSource(f"part{z}.h5", "data", section.shape)
    with h5py.File(directory / "whole.h5", "w") as file:
        file.create_virtual_dataset("data", layout)


def save_without_axes(path, data, **options):
    """Save a TIFF whose axes tifffile infers from the shape, which it has deprecated."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        tifffile.imwrite(path, data, **options)


def save_palette_image(path, indices, palette, **options):
    """Save ``indices`` with the RGB colors of ``palette``, by Pillow."""
    image = PIL.Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    image.save(path, **options)
