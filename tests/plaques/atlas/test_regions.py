import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support.synthetic_atlas import STRUCTURES

from skexpert.plaques import measure_regions, read_structures

PLAQUES = pd.DataFrame({"region": [21, 21, 614454277, 512, 0], "volume": [1, 2, 4, 8, 16.0]})
VOLUMES = pd.Series({21: 10.0, 512: 40, 614454277: 20, 8: 2})


def test_regions_include_their_descendants():
    table = measure_regions(PLAQUES, VOLUMES, STRUCTURES)
    assert table["acronym"].tolist() == ["root", "FR", "FRu", "FRl", "CB", "outside"]
    assert table["depth"].tolist() == [0, 1, 2, 2, 1, 0]
    assert table["count"].tolist() == [4, 3, 1, 2, 1, 1]
    np.testing.assert_allclose(table["load"], [15 / 72, 7 / 32, 0.2, 0.3, 0.2, np.nan])
    np.testing.assert_allclose(table["density"], [4 / 72, 3 / 32, 0.05, 0.2, 0.025, np.nan])


@pytest.mark.parametrize("exclude", [8, "8", "FR", ["fr"], ["front", "FRl"]])
def test_excluded_regions_are_removed_from_ancestors(exclude):
    table = measure_regions(PLAQUES, VOLUMES, STRUCTURES, exclude=exclude)
    assert table[["id", "count", "region_volume"]].to_numpy().tolist() == [
        [997, 1, 40],
        [512, 1, 40],
        [0, 1, 0],
    ]


def test_measure_regions_accepts_empty_input():
    assert measure_regions(PLAQUES[:0], VOLUMES, STRUCTURES)["density"].tolist() == [0] * 5
    assert measure_regions(PLAQUES[:4], VOLUMES, STRUCTURES, exclude="root").empty


def test_sums_match_brute_force_on_a_shuffled_tree():
    rng = np.random.default_rng(0)
    paths = {1: [1]}
    for region in range(2, 60):
        paths[region] = [*paths[rng.integers(1, region)], region]
    rows = [(region, f"a{region}", "", [None, *path][-2]) for region, path in paths.items()]
    structures = pd.DataFrame(rows, columns=STRUCTURES.columns).sample(frac=1, random_state=0)
    plaques = pd.DataFrame({"region": rng.integers(1, 60, 500), "volume": 1.0})
    table = measure_regions(plaques, pd.Series(1.0, list(paths)), structures, exclude=[5])
    for row in table.itertuples():
        members = [r for r, path in paths.items() if row.id in path and 5 not in path]
        assert (row.count, row.region_volume) == (
            plaques["region"].isin(members).sum(),
            len(members),
        )
        assert row.id == 1 or row.parent_id in table["id"][: row.Index].tolist()


def test_measure_regions_rejects_invalid_input():
    for plaques, exclude, message in [
        (PLAQUES, "CBX", "'CBX' is not in the table"),
        (PLAQUES.assign(region=3), (), "lacks 1 of the annotation's ids, such as 3"),
        (PLAQUES.assign(sample=range(5)), (), "several samples"),
        (PLAQUES[["volume"]], (), "lacks the column 'region'"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure_regions(plaques, VOLUMES, STRUCTURES, exclude=exclude)


@pytest.mark.parametrize(
    "text",
    [
        'id,acronym,name,parent_id\n997,root,root,\n8,NA,"Área, 1",997\n',
        "\ufeffMy atlas;;\r\n\r\nID; Name;Acronym ;Parent ID\r\n997;root;root;-1\r\n;;;\r\n"
        "8;Área, 1;NA;997,0;\r\n",
        "acronym\tid\tname\tstructure_id_path\nroot\t997\troot\t/997/\nNA\t8\tÁrea, 1\t/997/8/",
        '"","id","acronym","name","parent_structure_id"\n"1",997,"root","root",NA\n'
        '"2",8,"NA","Área, 1",997.0\n',
    ],
)
def test_read_structures_accepts_spreadsheet_dialects(text, tmp_path):
    (tmp_path / "regions.csv").write_bytes(text.encode())
    rows = [(997, "root", "root", None), (8, "NA", "Área, 1", 997)]
    expected = pd.DataFrame(rows, columns=STRUCTURES.columns).astype({"parent_id": "Int64"})
    assert_frame_equal(read_structures(tmp_path / "regions.csv"), expected)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"1,a,b,\n6.1E+08,a,b,1", r"line 3 has '6.1E\+08'"),
        (b"1,a,b,\n2,a,b, c,1", "line 3 has more cells"),
        (b"1,a,b,\n1,a,b,", "id 1 more than once"),
        (b"1,a,b,2\n2,a,b,1", "its own ancestors"),
        (b"1,a,b,7", "parent 7, which is not listed"),
        (b"1,a,\xe9,", "not UTF-8"),
        (b"", "lists no regions"),
    ],
)
def test_read_structures_rejects_invalid_tables(rows, message, tmp_path):
    (tmp_path / "regions.csv").write_bytes(b"id,acronym,name,parent_id\n" + rows)
    with pytest.raises(ValueError, match=f"regions.csv.*{message}"):
        read_structures(tmp_path / "regions.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [("My atlas\nid;name;id_path\n1;a;1", "lacks these columns: acronym"), ("\n", "it is empty")],
)
def test_read_structures_names_missing_columns(text, message, tmp_path):
    (tmp_path / "regions.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"{message}\.$"):
        read_structures(tmp_path / "regions.csv")
