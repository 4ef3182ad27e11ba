"""OME-TIFF, in one file or several."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
    save_multifile_ome_tiff,
)
from support.read_assertions import assert_reads

from skexpert.io import read_image
from skexpert.io._exceptions import ImageReadError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_multifile_ome_tiff_reads_from_any_member(tmp_path):
    data = make_noise(3, 8, 9)
    save_multifile_ome_tiff(tmp_path, data[np.newaxis])
    assert_reads(tmp_path, data)
    assert_reads(tmp_path / "z1_c0.ome.tif", data)


def test_multifile_ome_tiff_combines_sections_and_channels(tmp_path):
    data = make_noise(2, 3, 8, 9)
    save_multifile_ome_tiff(tmp_path, data)
    assert_array_equal(read_image(tmp_path), np.moveaxis(data, 0, -1))
    with pytest.raises(ValueError, match="parts of one image"):
        read_image([tmp_path / "*c1*", tmp_path / "*c0*"], channels=True)


def save_binary_only_set(directory, stacks, metadata_name):
    """Save each (section, y, x) stack with one file per plane, and the metadata in one file."""

    def make_xml(name, content):
        namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
        return (
            f'<?xml version="1.0"?><OME xmlns="{namespace}" UUID="urn:uuid:{name}">{content}</OME>'
        )

    images = ""
    for index, stack in enumerate(stacks):
        planes = "".join(
            f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="s{index}_z{z}.ome.tif">'
            f"urn:uuid:s{index}_z{z}.ome.tif</UUID></TiffData>"
            for z in range(len(stack))
        )
        sizes = " ".join(f'Size{axis}="{n}"' for axis, n in zip("ZYX", stack.shape, strict=True))
        images += (
            f'<Image ID="Image:{index}"><Pixels DimensionOrder="XYZCT" Type="uint8" {sizes} '
            f'SizeC="1" SizeT="1" PhysicalSizeX="1" PhysicalSizeY="1" PhysicalSizeZ="{index + 2}">'
            f"{planes}</Pixels></Image>"
        )
    (directory / metadata_name).write_text(make_xml(metadata_name, images))
    reference = f'<BinaryOnly MetadataFile="{metadata_name}" UUID="urn:uuid:{metadata_name}"/>'
    for index, z in np.ndindex(stacks.shape[:2]):
        name = f"s{index}_z{z}.ome.tif"
        xml = make_xml(name, images if name == metadata_name else reference)
        tifffile.imwrite(directory / name, stacks[index, z], description=xml, metadata=None)


@pytest.mark.parametrize("metadata_name", ["s0_z0.ome.tif", "set.companion.ome"])
def test_binary_only_file_reads_its_whole_image(tmp_path, metadata_name):
    stacks = make_noise(2, 3, 8, 9)
    save_binary_only_set(tmp_path, stacks, metadata_name)
    for index, stack in enumerate(stacks):
        for name in (f"s{index}_z0.ome.tif", f"s{index}_z1.ome.tif", f"s{index}_*"):
            assert assert_reads(tmp_path / name, stack).spacing == (index + 2, 1, 1)
    (tmp_path / "s1_z2.ome.tif").unlink()
    with pytest.raises(ImageReadError, match="files are missing"):
        read_image(tmp_path / "s1_z1.ome.tif")
    (tmp_path / metadata_name).unlink()
    with pytest.raises(ImageReadError, match=f"{metadata_name}, is missing"):
        read_image(tmp_path / "s0_z1.ome.tif")
