import struct

import mrcfile
import numpy as np
import pytest
from support.read_assertions import assert_reads

VOLUME = np.random.default_rng(0).normal(size=(4, 6, 7)).astype(np.float32)


@pytest.mark.parametrize(("name", "compression"), [("a.mrc", None), ("a.map.gz", "gzip")])
def test_mrc_spacing_follows_cell_axes(name, compression, tmp_path):
    with mrcfile.new(tmp_path / name, VOLUME, compression) as file:
        file.set_extended_header(np.ones(12, "V1"))
        file.voxel_size = (1.1, 2.2, 3.3)
        file.header.mapc, file.header.mapr = 2, 1
    image = assert_reads(tmp_path / name, VOLUME)
    assert (image.spacing, image.unit) == ((3.3, 1.1, 2.2), "Å")


def test_mrc_volume_stack_has_series(tmp_path):
    mrcfile.write(tmp_path / "a.mrc", np.stack([VOLUME, -VOLUME]).astype(">f4"))
    assert assert_reads(tmp_path / "a.mrc", -VOLUME, series=1).spacing is None


@pytest.mark.parametrize(("flags", "dtype"), [(0, np.uint8), (1, np.int8)])
def test_mrc_bytes_are_signed_as_imod_states(flags, dtype, tmp_path):
    pixels = np.arange(-21, 21, dtype=np.int8).reshape(6, 7)
    mrcfile.write(tmp_path / "a.rec", pixels)
    with (tmp_path / "a.rec").open("r+b") as file:
        file.seek(152)
        file.write(b"IMOD" + struct.pack("<i", flags))
    assert_reads(tmp_path / "a.rec", pixels.view(dtype))
