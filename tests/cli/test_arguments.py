import subprocess
import sys
from argparse import ArgumentTypeError

import pytest

from skexpert.cli import main
from skexpert.cli._arguments import values
from skexpert.cli._transformations import parse_transformations
from skexpert.transformations import Reflections, Rotations, Scales


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "skexpert", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "superslice" in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "sklearn", "scipy", "rich", "matplotlib"}


@pytest.mark.parametrize("command", ["train", "predict", "score", "superslice", "plaques", "demo"])
def test_command_help_has_examples(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"  skexpert {command} " in capsys.readouterr().out


@pytest.mark.parametrize(
    "option",
    ["--sections=5-2", "--spacing=0,1", "--threads=0", "--class-prior=even", "--normalize=3,1"],
)
def test_invalid_option_prints_one_line(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "a.tif", "--labels", "b.tif", "-o", "m.skx", option])
    (line,) = capsys.readouterr().err.splitlines()
    assert option.split("=")[0] in line


def test_parse_ranges_includes_both_ends():
    assert values.parse_ranges("20-,0-4,5,9") == [slice(0, 6), slice(9, 10), slice(20, None)]
    for text in ("0-4,4", "3-,9", "-3", "a", ""):
        with pytest.raises(ArgumentTypeError):
            values.parse_ranges(text)


def test_parse_class_prior_accepts_colors():
    assert values.parse_class_prior("1=0.8, #ff0000=0.2") == {1: 0.8, 0x1FF0000: 0.2}
    assert values.parse_class_prior("#ffffff=1,#000000=3") == {255: 1, 0x1000000: 3}


def test_parse_transformations_accepts_only_literal_products():
    assert (parse_transformations("auto"), parse_transformations("None")) == ("auto", None)
    for text, expected in [
        ("rotations*reflections", Rotations(8) * Reflections()),
        ("Rotations(3, max_angle=10) * Scales([0.5, 2])", Rotations(3, 10) * Scales([0.5, 2])),
    ]:
        assert repr(parse_transformations(text)) == repr(expected)
    for text in ("turns", "Shifts", "Rotations(len('ab'))", "Rotations(", "Custom([])"):
        with pytest.raises(ValueError, match="Cannot read --transformations"):
            parse_transformations(text)
