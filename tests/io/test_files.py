import gzip

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from jaxmf import read_catalog
from jaxmf.io import write_atomically
from jaxmf.png.files import read_matrix
from jaxmf.survey import read_sky_catalog

ROWS = np.array([[1.5, 2.0, -3.0, 1.0], [40.0, 5.25, 6.0, 0.5], [7.0, 8.0, 90.0, 2.0]] * 2)
TABLE = Table(ROWS, names=["X", "Y", "z", "Weight"])
CSV = "x,y,z,weight\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)
SPACE_SEPARATED = CSV.replace(",", " ")
HEADERLESS = "".join(f"{n + 0.5},{n + 0.25},{n}\n" for n in range(6))


def assert_catalog_matches_rows(path, weighted=True, **options):
    catalog = read_catalog(path, **options)
    np.testing.assert_array_equal(catalog.positions, ROWS[:, :3])
    np.testing.assert_array_equal(catalog.weights, ROWS[:, 3] if weighted else 1)


def write_datasets(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


WRITERS = {
    "table.fits": TABLE.write,
    "table.ecsv": TABLE.write,
    "table.csv": TABLE.write,
    "compound.h5": lambda path: TABLE.write(path, path="mock/galaxies"),
    "columns.h5": lambda path: write_datasets(
        path, n=6, **{f"a/{n}": TABLE[n] for n in TABLE.colnames}
    ),
    "vectors.h5": lambda path: write_datasets(
        path, Position=ROWS[:, :3], Velocity=ROWS[:, 1:], Weight=ROWS[:, 3]
    ),
    "vectors.fits": Table({"POS": ROWS[:, :3], "W": ROWS[:, 3]}).write,
    "records.npy": lambda path: np.save(path, TABLE.as_array()),
    "columns.npz": lambda path: np.savez(path, **TABLE.columns),
    "vectors.npz": lambda path: np.savez(path, positions=ROWS[:, :3], weights=ROWS[:, 3]),
    "loose.npz": lambda path: np.savez(path, ROWS[:, :3], w=ROWS[:, 3:], notes={"seed": 1}),
    "savetxt.dat": lambda path: np.savetxt(path, ROWS, header="A mock\nx y z weight"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_plain_and_gzipped(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_catalog_matches_rows(tmp_path / name)
    (tmp_path / "no_suffix").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    assert_catalog_matches_rows(tmp_path / "no_suffix")


TEXTS = {
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", " | "),
    "aligned": SPACE_SEPARATED.replace(" ", "    ").replace("\n", "\n  "),
    "tabs and spaces": SPACE_SEPARATED.replace("0 ", "0\t"),
    "upper case": CSV.upper(),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "no last newline": CSV.strip(),
    "empty rows": "\n" + CSV.replace("\n", "\n\n,,,\n"),
    "title": "Galaxies of mock 12, café run\n\n" + CSV,
    "title of four words": "Galaxies of the mock\n" + SPACE_SEPARATED,
    "count above": "6\n" + SPACE_SEPARATED,
    "comments": "# 1 2 3\n" + CSV.replace("\n", "\n# checked\n"),
    "units": CSV.replace("x,y,z", "x [Mpc/h],y (Mpc/h),z [Mpc/h]"),
    "row of units": SPACE_SEPARATED.replace("weight\n", "weight\nMpc/h Mpc/h Mpc/h 1\n"),
    "labelled header": "# Columns: " + SPACE_SEPARATED,
    "rule": SPACE_SEPARATED.replace("weight\n", "weight\n--- --- --- ---\n"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CSV.splitlines())),
    "text column": "".join(f"NGC é{i},{line}\n" for i, line in enumerate(CSV.splitlines())),
    "trailing separator": CSV.replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_dialects_are_parsed(tmp_path, name):
    (tmp_path / "mock.txt").write_bytes(TEXTS[name].encode())
    assert_catalog_matches_rows(tmp_path / "mock.txt")


@pytest.mark.parametrize(
    ("name", "save"), [("a.npy", np.save), ("a.npz", np.savez), ("a.txt", np.savetxt)]
)
def test_unnamed_columns_are_inferred_only_if_there_are_three(tmp_path, name, save):
    save(tmp_path / name, ROWS[:, :3])
    assert_catalog_matches_rows(tmp_path / name, weighted=False)
    save(tmp_path / name, ROWS[:, ::-1])
    with pytest.raises(ValueError, match="no column 'x'; its columns are: col1, col2, col3, col4"):
        read_catalog(tmp_path / name)
    assert_catalog_matches_rows(tmp_path / name, columns=["col4", "COL3", "col2"], weight="col1")


@pytest.mark.parametrize(
    "text",
    [
        f"My mock,,\n{HEADERLESS}",
        HEADERLESS.replace("\n", ",\n"),
        f"Mock number 12\n{HEADERLESS}".replace(",", " "),
    ],
)
def test_headerless_text_dialects_are_parsed(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    expected = np.add.outer(np.arange(6), [0.5, 0.25, 0])
    np.testing.assert_array_equal(read_catalog(tmp_path / "a.csv").positions, expected)
    np.testing.assert_array_equal(read_matrix(tmp_path / "a.csv"), expected)


def test_rows_that_only_resemble_totals_or_counts_are_kept(tmp_path):
    geometric_series = np.outer([1, 1, 2, 4, 8, 16], [1, 2, 3])
    for rows in (
        geometric_series,
        np.arange(18).reshape(6, 3),
        np.indices((2, 2, 2)).reshape(3, 8).T * 0,
    ):
        np.savetxt(tmp_path / "a.txt", rows, "%d")
        np.testing.assert_array_equal(read_catalog(tmp_path / "a.txt").positions, rows)


def test_correlation_matrix_is_rejected_as_a_covariance(tmp_path):
    np.savetxt(tmp_path / "a.txt", 0.9 * np.eye(4) + 0.1)
    with pytest.raises(ValueError, match="correlations and not a covariance"):
        read_matrix(tmp_path / "a.txt")


def test_weights_are_never_dropped_silently(tmp_path):
    path = tmp_path / "mock.csv"
    path.write_text(CSV.replace("weight", "WEIGHT_SYSTOT"))
    with pytest.raises(ValueError, match="has WEIGHT_SYSTOT; combine them"):
        read_catalog(path)
    assert_catalog_matches_rows(path, weight="weight_systot")
    assert_catalog_matches_rows(path, weighted=False, weight="none")
    path.write_text(CSV.replace("weight", "WEIGHT_FKP"))
    assert_catalog_matches_rows(path, weighted=False)


def test_unrelated_columns_are_not_selected_as_weights(tmp_path):
    write_datasets(tmp_path / "a.h5", **{"LRG/pos": ROWS[:, :3], "ELG/weight": ROWS[:, 3]})
    assert_catalog_matches_rows(tmp_path / "a.h5", weighted=False)
    np.savetxt(tmp_path / "a.txt", np.hstack([ROWS[:, :3], -ROWS[:, :3]]), header="x y z u v w")
    assert_catalog_matches_rows(tmp_path / "a.txt", weighted=False)
    with pytest.raises(ValueError, match="'w' has 4 negative weights, the first in row 1"):
        read_catalog(tmp_path / "a.txt", weight="w")
    np.savetxt(tmp_path / "a.txt", ROWS, header="x y z VETO")
    with pytest.raises(ValueError, match="but has VETO"):
        read_catalog(tmp_path / "a.txt")


def test_multiple_fits_tables_require_qualified_column_names(tmp_path):
    tables = [fits.BinTableHDU(TABLE[::-1], name="ELG"), fits.BinTableHDU(TABLE, name="LRG")]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "both.fits")
    with pytest.raises(ValueError, match="could be any of ELG/X, LRG/X"):
        read_catalog(tmp_path / "both.fits")
    assert_catalog_matches_rows(
        tmp_path / "both.fits", columns=["lrg/x", "lrg/y", "lrg/z"], weight="lrg/weight"
    )


def test_sky_columns_are_selected_and_converted_to_degrees(tmp_path):
    columns = {"Z": [300.0], "RA": [12.0], "Dec": [np.pi / 6], "Redshift": [0.1]}
    Table(columns, units={"RA": "hourangle", "Dec": "rad"}).write(tmp_path / "sky.ecsv")
    np.testing.assert_allclose(read_sky_catalog(tmp_path / "sky.ecsv"), [[180], [30], [0.1], [1]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows of numbers"),
        (b"x,y,z\n", "no rows of numbers"),
        (CSV.encode()[:-9], "line 7 has 3 fields, but line 2 has 4"),
        (CSV.replace("1.5,2.0,-3.0,1.0", "1.5,2.0", 1).encode(), "line 3 has 4 fields"),
        (CSV.replace("1.5,2.0", "a,b", 1).encode(), "first row is not all numbers"),
        (CSV.replace("5.25", "n/a").encode(), "column 'y' holds 'n/a'"),
        (CSV.replace("40.0", "#N/A").encode(), "column 'x' holds '#N/A'"),
        (CSV.replace("5.25", "").encode(), "NaN or infinite position, the first in row 1"),
        (CSV.replace(",", ";").replace(".", ",").encode(), "column 'x' holds '1,5'"),
        (CSV.replace("y", "x").encode(), "names a column twice"),
        (f"{CSV}97,30.5,186,7\n".encode(), "last row holds totals"),
        (f"{TEXTS['text column']}Mean:,16.2,5.1,31,1.2\n".encode(), "last row holds totals"),
        (f"6,2000,0.5\n{HEADERLESS}".encode(), "first row counts the rows"),
        (f"0,1,2\n{HEADERLESS}".encode(), "first row counts the rows or the columns"),
        (f"n/a,-,3\n{HEADERLESS}".encode(), "first row is not all numbers"),
        (f"\u22121,\u22122,3\n{HEADERLESS}".encode(), "column 'col1' holds '\u22121'"),
        (f'"1,200.5","1,300.5",3\n{HEADERLESS}'.encode(), "column 'col1' holds '1,200.5'"),
        (b"a" * 200_000, "field larger than"),
        (CSV.encode("utf-16"), "UTF-16"),
        (gzip.compress(CSV.encode(), mtime=0)[:-20], "ended before"),
        (b"\x89HDF\r\n\x1a\n" + bytes(30), "open file"),
        (b"PK\x03\x04 broken", "zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_names_the_path_and_cause(tmp_path, content, message):
    (tmp_path / "mock").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read .*mock: .*{message}"):
        read_catalog(tmp_path / "mock")


def test_transposed_positions_error_names_the_shape(tmp_path):
    np.savez(tmp_path / "a.npz", pos=np.ones((3, 500)))
    with pytest.raises(ValueError, match=r"pos has shape \(3, 500\)"):
        read_catalog(tmp_path / "a.npz")


def test_truncated_fits_and_pickles_are_rejected(tmp_path):
    Table(np.ones((2000, 3)), names=list("xyz")).write(tmp_path / "a.fits")
    (tmp_path / "a.fits").write_bytes((tmp_path / "a.fits").read_bytes()[:-5000])
    with pytest.raises(ValueError, match="truncated"):
        read_catalog(tmp_path / "a.fits")
    np.save(tmp_path / "a.npy", {"x": 1})
    with pytest.raises(ValueError, match="allow_pickle"):
        read_catalog(tmp_path / "a.npy")


def test_interrupted_write_preserves_the_existing_file(tmp_path):
    def write_and_interrupt():
        with write_atomically(tmp_path / "result") as temporary:
            temporary.write_text("new")
            raise KeyboardInterrupt

    (tmp_path / "result").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
