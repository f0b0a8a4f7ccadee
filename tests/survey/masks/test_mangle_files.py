import gzip

import numpy as np
import pytest
from astropy.table import Table

from jaxmf.survey import read_mask

MANGLE_TEXT = """3 polygons
pixelization 6s
snapped
balkanized
polygon 5 ( 2 caps, 0.75 weight, 1517 pixel, 0.01 str):
 0.6 0.0 0.8 4.75e-02
 0.0 1.0 0.0 -1
polygon 9 ( 0 caps, 0 weight, 1518 pixel, 12.566 str):
polygon 2 ( 1 caps, 1 weight, 1519 pixel, 0.785 str):
 0.0 0.0 -1.0 1.25e-01
"""
CAPS = [[0.6, 0, 0.8, 0.0475], [0, 1, 0, -1], [0, 0, -1, 0.125]]


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        (tmp_path / "mask").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_mask(tmp_path / "mask")

    return write_and_read


def get_mask_tables(mask):
    return [array.tolist() for array in (mask.caps, mask.counts, mask.weights, mask.ids)]


TEXT_DIALECTS = {
    "plain": MANGLE_TEXT,
    "gzipped": gzip.compress(MANGLE_TEXT.encode()),
    "sdss pixels": MANGLE_TEXT.replace("6s", "1d"),
    "adaptive pixels": MANGLE_TEXT.replace("6s", "-1s\nreal 10"),
    "no pixels": MANGLE_TEXT.replace("pixelization 6s\n", "").replace(" 1517 pixel,", ""),
    "no header": MANGLE_TEXT[MANGLE_TEXT.index("polygon 5") :],
    "reordered attributes": MANGLE_TEXT.replace("2 caps, 0.75 weight", "0.75 weight, 2 caps"),
    "bare count": MANGLE_TEXT.replace("( 1 caps, 1 weight, 1519 pixel, 0.785 str):", "1"),
    "one cap": MANGLE_TEXT.replace("1 caps", "1 cap"),
    "bom and crlf": "\ufeff" + MANGLE_TEXT.replace("\n", "\r\n"),
    "tabs and upper case": MANGLE_TEXT.replace(" ", "\t").upper(),
    "comments and blank lines": MANGLE_TEXT.replace("\n", "\n\n# checked\n"),
}


@pytest.mark.parametrize("name", TEXT_DIALECTS)
def test_all_text_dialects_parse_to_the_same_mask(read_content, name):
    assert get_mask_tables(read_content(TEXT_DIALECTS[name])) == [
        CAPS,
        [2, 0, 1],
        [0.75, 0, 1],
        [5, 9, 2],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3 polygons", "4 polygons", "ends at line 10, after 3 of its 4 polygons"),
        ("3 polygons", "2 polygons", "line 9 starts a polygon beyond the 2"),
        ("snapped", "snaped", "line 3 should be a mangle header"),
        ("2 caps", "3 caps", "line 8 should be cap 3 of 3"),
        ("2 caps", "1 caps", "line 7 should be 'polygon ID"),
        ("2 caps,", "", "line 5 should be 'polygon ID"),
        ("2 caps", "-2 caps", "line 5"),
        ("2 caps", "9" * 30 + " caps", "line 5"),
        ("polygon 5", "polygon " + "9" * 30, "line 5"),
        ("0.75 weight", "nan weight", "line 5"),
        ("0.75 weight", "1e999 weight", "line 5 should be a finite weight"),
        ("0.75 weight", "0,75 weight", "line 5"),
        ("0.75 weight", "0.75 wieght", "line 5"),
        ("1517 pixel", "1 weight", "line 5"),
        ("0.6 0.0", "0.6", "line 6 should be cap 1 of 2"),
        ("0.6 0.0", "0.6 0_0", "line 6"),
        ("0.6 0.0", "0.6 \u0660", "line 6"),
        ("0.6 0.0", "0.5 0.0", "line 6 .* unit vector"),
        ("0.6 0.0", "6e200 0.0", "line 6 .* unit vector"),
        ("4.75e-02", "4.75", "line 6 .* between -2 and 2"),
        ("e-01\n", "", "line 10 has no final newline, so the file may be truncated"),
    ],
)
def test_malformed_text_is_rejected_with_its_line_number(read_content, old, new, message):
    with pytest.raises(ValueError, match=f"cannot read .*mask: .*{message}"):
        read_content(MANGLE_TEXT.replace(old, new))


def test_text_truncated_at_any_byte_is_rejected(read_content):
    for content in (MANGLE_TEXT.encode(), gzip.compress(MANGLE_TEXT.encode())):
        for length in range(len(content)):
            with pytest.raises(ValueError, match=r"cannot read .*mask: .*line \d+"):
                read_content(content[:length])


def test_corrupt_gzip_stream_is_rejected(read_content):
    content = gzip.compress(MANGLE_TEXT.encode())
    for index in range(10, len(content) - 9):
        with pytest.raises(ValueError, match=r"cannot read .*mask: .*line \d+"):
            read_content(content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :])


def make_polygon_table(**changes):
    caps = np.array([[CAPS[0], CAPS[2], CAPS[1]], [[np.nan] * 4] * 3, [CAPS[2], *[[0] * 4] * 2]])
    columns = {"XCAPS": caps[..., :3], "CMCAPS": caps[..., 3], "NCAPS": [3, 0, 1]}
    columns |= {"WEIGHT": [0.75, 0, 1], "USE_CAPS": np.uint32([0b101, 0, 2**32 - 1])} | changes
    return Table({name: values for name, values in columns.items() if values is not None})


@pytest.mark.parametrize("name", ["mask.fits", "mask.fits.gz"])
def test_fits_reader_uses_only_the_enabled_caps(tmp_path, name):
    make_polygon_table().write(tmp_path / name)
    assert get_mask_tables(read_mask(tmp_path / name)) == [CAPS, [2, 0, 1], [0.75, 0, 1], [0, 1, 2]]


def test_fits_reader_accepts_one_cap_per_polygon(tmp_path):
    caps = np.array(CAPS)
    columns = {"xcaps": caps[:, :3], "cmcaps": caps[:, 3], "ncaps": [1] * 3, "weight": [1] * 3}
    Table(columns).write(tmp_path / "mask.fits")
    assert get_mask_tables(read_mask(tmp_path / "mask.fits"))[:2] == [CAPS, [1, 1, 1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"NCAPS": [3, 0, 4]}, "row 2 is malformed: NCAPS"),
        ({"NCAPS": [3, 0, 2]}, "row 2 is malformed: a cap must be a unit vector"),
        ({"WEIGHT": [1, np.nan, 1]}, "row 1 is malformed: WEIGHT"),
        ({"CMCAPS": None}, "has no CMCAPS"),
        ({"XCAPS": np.ones((3, 2, 3))}, "XCAPS must have 3 vectors"),
        ({"WEIGHT": [1j] * 3}, "WEIGHT must hold real numbers"),
        ({"WEIGHT": np.uint32([0x7FA00000] * 3).view(np.float32)}, "row 0 is malformed: WEIGHT"),
        ({"USE_CAPS": [np.nan] * 3}, "USE_CAPS must contain integers"),
    ],
)
def test_malformed_fits_is_rejected_with_its_row_index(tmp_path, changes, message):
    make_polygon_table(**changes).write(tmp_path / "mask.fits")
    with pytest.raises(ValueError, match=f"cannot read .*mask.fits: .*{message}"):
        read_mask(tmp_path / "mask.fits")


def test_corrupt_fits_is_rejected(tmp_path, read_content):
    make_polygon_table()[[0] * 100].write(tmp_path / "valid.fits")
    with pytest.raises(ValueError, match=r"cannot read .*mask: .*truncated"):
        read_content((tmp_path / "valid.fits").read_bytes()[:-4000])
    for old, new in ((b"TFORM1 ", b"TFORX1 "), (b"'NCAPS   '", b"1234567890")):
        with pytest.raises(ValueError, match=r"cannot read .*mask: "):
            read_content((tmp_path / "valid.fits").read_bytes().replace(old, new))
