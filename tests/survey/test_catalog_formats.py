import numpy as np
import pytest
from astropy.table import Table

from jaxmf.survey import read_sky_catalog

COORDINATE_COLUMNS = {
    "RA": [129.5, 350.25, 10.0],
    "DEC": [48.5, -3.0, 20.0],
    "Z": [0.54, 0.4, 0.61],
}
FKP_COLUMNS = {"WEIGHT_FKP": [0.2, 0.3, 0.4]}
BOSS_COLUMNS = {
    "WEIGHT_CP": [1.0, 2.0, 3.0],
    "WEIGHT_NOZ": [1.0, 2.0, 1.0],
    "WEIGHT_STAR": [0.5] * 3,
    "WEIGHT_SYSTOT": [1.25, 0.5, 1.0],
    "COMP": [0.95] * 3,
    "MODELFLUX": np.ones((3, 5)),
    "CHUNK": ["boss1"] * 3,
}
PATCHY_COLUMNS = {
    "MSTAR": [11.2] * 3,
    "NBAR": [3e-4] * 3,
    "BIAS": [2.0] * 3,
    "VETO": [1, 0, 1],
    "FIBER": [2, 1, 1],
}


def assert_catalog_has_weights(path, expected_weights, **options):
    expected = [*COORDINATE_COLUMNS.values(), expected_weights]
    np.testing.assert_array_equal(read_sky_catalog(path, **options), expected)


@pytest.mark.parametrize(
    ("columns", "weights"),
    [
        (BOSS_COLUMNS, [1.25, 1.5, 3]),
        ({"NZ": [3e-4] * 3, "ZINDX": [7, 8, 9]}, [1, 1, 1]),
        (BOSS_COLUMNS | {"WEIGHT": [4, 5, 6]}, [4, 5, 6]),
        ({"WEIGHT": [4, 5, 6], "WEIGHT_SYS": [2] * 3, "WEIGHT_COMP": [3] * 3}, [4, 5, 6]),
        (PATCHY_COLUMNS, [2, 0, 1]),
    ],
    ids=["boss", "boss randoms", "boss with a total", "desi", "patchy with names"],
)
def test_default_weights_follow_the_survey_format_and_exclude_fkp(tmp_path, columns, weights):
    Table(COORDINATE_COLUMNS | FKP_COLUMNS | columns).write(path := tmp_path / "survey.fits.gz")
    assert_catalog_has_weights(path, weights)
    assert_catalog_has_weights(path, [1, 1, 1], weight="none")
    assert_catalog_has_weights(path, FKP_COLUMNS["WEIGHT_FKP"], weight="weight_fkp")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"WEIGHT_NOZ": None}, "no one column 'weight', but has WEIGHT_CP"),
        ({"WEIGHT_NOZ": [1.1, 1, 1], "COMP": None}, "eBOSS multiplies"),
        ({"WEIGHT_SYSTOT": [1, -1, 1]}, "'WEIGHT_SYSTOT' has 1 negative weights"),
        ({"WEIGHT_CP": [0] * 3, "WEIGHT_NOZ": [0] * 3}, r"- 1\) has 3 negative"),
    ],
)
def test_ambiguous_or_negative_boss_weights_are_rejected(tmp_path, changes, message):
    columns = {
        name: values
        for name, values in (COORDINATE_COLUMNS | BOSS_COLUMNS | changes).items()
        if values is not None
    }
    Table(columns).write(tmp_path / "survey.fits")
    with pytest.raises(ValueError, match=message):
        read_sky_catalog(tmp_path / "survey.fits")


@pytest.mark.parametrize("omitted_columns", [[], [3]], ids=["galaxies", "randoms"])
def test_patchy_text_is_detected_only_if_its_values_match_the_schema(tmp_path, omitted_columns):
    rows = np.delete(
        np.transpose(list((COORDINATE_COLUMNS | PATCHY_COLUMNS).values())), omitted_columns, axis=1
    )
    np.savetxt(path := tmp_path / "mock.dat", rows)
    coordinate_names = ["col1", "col2", "col3"]
    assert_catalog_has_weights(path, [2, 0, 1])
    assert_catalog_has_weights(path, [2, 0, 1], columns=coordinate_names)
    assert_catalog_has_weights(path, [1, 1, 1], weight="none")

    rows[1, -2] = 0.5
    np.savetxt(path, rows)
    with pytest.raises(ValueError, match=r"not a Patchy file: its VETO, col[67], is 0.5 in row 1"):
        read_sky_catalog(path)
    assert_catalog_has_weights(
        path, [2, 1, 1], columns=coordinate_names, weight=f"col{rows.shape[1]}"
    )
