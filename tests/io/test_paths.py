"""Directories and patterns of sections."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
)
from support.read_assertions import assert_reads

from skexpert.io import find_images, read_image, read_labels, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".h5", ".nii.gz"])
def test_directory_reads_as_stack_in_every_format(tmp_path, small_chunks, suffix):
    data = make_noise(11, 8, 9)
    for z, section in enumerate(data):
        write_image(tmp_path / f"slice_{z}{suffix}", section)
    (tmp_path / f".slice_1{suffix}").write_bytes(b"hidden")
    assert_reads(tmp_path, data)
    write_image(tmp_path / "overview.jpg", data[0])
    with pytest.warns(UserWarning, match=r"overview\.jpg is left out"):
        assert_array_equal(read_image(tmp_path), data)
    (tmp_path / f"slice_4{suffix}").unlink()
    with pytest.raises(ValueError, match="A section is missing"):
        read_image(tmp_path / "slice_*")


@pytest.fixture
def section_directory(tmp_path):
    section_directory = tmp_path / "coupes sériées [1]"
    (section_directory / "old.png").mkdir(parents=True)
    for z in range(1, 12):
        suffix = ["png", "PNG", "tif"][z % 3]
        PIL.Image.fromarray(np.full((4, 5), z, np.uint8)).save(
            section_directory / f"slice_{z}.{suffix}"
        )
    (section_directory / "._slice_1.png").write_bytes(b"resource fork")
    (section_directory / "notes.txt").write_text("notes")
    return section_directory


def test_directories_and_patterns_use_natural_order(section_directory):
    for source in (section_directory, str(section_directory / "slice_*")):
        assert read_image(source)[:, 0, 0].tolist() == list(range(1, 12))
    assert read_labels(find_images(section_directory)[::-5])[:, 0, 0].tolist() == [11, 6, 1]


def test_gray_section_in_color_stack_becomes_rgb(section_directory):
    PIL.Image.fromarray(make_noise(4, 5, 3)).save(section_directory / "slice_12.png")
    stack = read_image(section_directory)
    assert (stack.shape, stack.channel_axis) == ((12, 4, 5, 3), -1)
    assert stack[1, 0, 0].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("slice_13.tif", make_noise(4, 5), r"missing between .*slice_11\.tif and slice_13"),
        ("slice_03.tif", make_noise(4, 5), "same section"),
        ("slice_3 copy.tif", make_noise(4, 5), "same section"),
        ("MAX_slice.tif", make_noise(4, 5), r"MAX_slice\.tif is not named as the sections are"),
        ("slice_13_redone.tif", make_noise(4, 5), "A section is missing"),
        ("slice_12.tif", make_noise(4, 6), "one shape"),
        ("slice_12.tif", make_noise(4, 5, dtype=np.uint16), "holds uint16"),
        ("slice_12.tif", make_noise(2, 4, 5), "a stack itself"),
    ],
)
def test_inconsistent_sections_are_rejected(section_directory, name, data, message):
    tifffile.imwrite(section_directory / name, data)
    with pytest.raises(ValueError, match=message):
        read_image(section_directory)


def read_named_sections(section_directory, names):
    for z, name in enumerate(names):
        tifffile.imwrite(section_directory / f"{name}.tif", np.full((4, 5), z, np.uint8))
    return read_image(section_directory)[:, 0, 0].tolist()


@pytest.mark.parametrize(
    "templates",
    [
        ("S1_z{}_ch00", "S1_z{}_ch01"),
        ("s{}", "s{}_mask"),
        ("DAPI_{}", "Cy5_{}"),
        ("c1z{}", "c2z{}"),
    ],
)
def test_two_series_are_rejected(tmp_path, templates):
    with pytest.raises(ValueError, match="same section of two series"):
        read_named_sections(
            tmp_path, [template.format(z) for template in templates for z in range(3)]
        )


@pytest.mark.parametrize(
    "names",
    [
        "z9.5 z10.0 z10.5 z11.0",
        "grid1_1 grid1_2 grid2_1 grid2_2",
        "a_1 a_2 a_3 b_4 b_5",
        "s1 s2_redone s3 s4",
        "s1_x100 s2_x250 s3_x130",
        "s1_ch2 s2_ch2",
        "bottom middle top",
    ],
)
def test_irregular_names_form_one_stack(tmp_path, names):
    assert read_named_sections(tmp_path, names.split()) == list(range(len(names.split())))


def test_gap_in_channel_like_names_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="A section is missing"):
        read_named_sections(tmp_path, ["block_C_1", "block_C_2", "block_C_4"])


def test_path_without_images_is_rejected(section_directory):
    for name in ("absent.tif", "*.tiff", "old.png"):
        with pytest.raises(FileNotFoundError):
            read_image(section_directory / name)
    with pytest.raises(ValueError, match="not named as a TIFF, PNG"):
        read_image(section_directory / "notes.txt")
