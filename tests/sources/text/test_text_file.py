import bz2
import gzip
import io
import lzma
import os
import pickle
import sqlite3
import tarfile
import threading
import zipfile
from contextlib import closing

import h5py
import pyarrow as pa
import pytest
import scipy.io
from pyarrow import orc

from streamlda.errors import InputError
from streamlda.sources.files import File
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import ReadOptions, Scan
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.text_file import TextTable

TEXT = ("x,y\n" + "".join(f'{n},"é\n{n % 3}"\n' for n in range(500))).encode()
COLUMNS = {"x": list(range(500)), "y": [f"é\n{n % 3}" for n in range(500)]}


def zipped(data, names=("logs/", "__MACOSX/._log.csv", ".DS_Store", "README.txt", "logs/log.csv")):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data if name.endswith("log.csv") else b"")
    return out.getvalue()


PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "joined gzip": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
    "bz2": bz2.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.fixture
def piped(tmp_path):
    if os.name == "nt":
        pytest.skip("Windows has no mkfifo")

    def pipe(data):
        path = tmp_path / "pipe"
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
        return TextTable.open(File(str(path)), ReadOptions(), TextOptions())

    return pipe


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("packer", PACKERS)
def test_compression_is_told_from_the_content(read, packer, portable):
    result = read(PACKERS[packer](TEXT), block=200, portable=portable)
    assert (result.columns, result.lines) == (COLUMNS, list(range(2, 1002, 2)))


@pytest.mark.parametrize("packer", ["gzip", "bz2", "zstd", "zip"])
def test_a_truncated_archive_is_an_error(read, packer):
    with pytest.raises(InputError, match="log: cannot be read as text"):
        read(PACKERS[packer](TEXT)[:-30], on_bad_rows="skip")


@pytest.mark.parametrize("packer", ["plain", "gzip", "bz2", "zstd"])
def test_a_pipe_is_read_once_with_its_sample(piped, read_table, short_sample, packer):
    table = piped(PACKERS[packer](TEXT))
    assert not table.rereadable
    assert read_table(table, block=200).columns == COLUMNS
    with pytest.raises(InputError, match="only once"):
        read_table(table)


def test_other_archives_are_named(read):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        entry = tarfile.TarInfo("log.csv")
        entry.size = len(TEXT)
        archive.addfile(entry, io.BytesIO(TEXT))
    with pytest.raises(InputError, match="a tar archive"):
        read(packed.getvalue(), on_bad_rows="skip")
    with pytest.raises(InputError, match="xz -dc"):
        read(lzma.compress(TEXT))


def test_other_formats_are_named_with_what_works(read, tmp_path):
    with h5py.File(tmp_path / "hdf5", "w") as file:
        file["x"] = [1.5]
    orc.write_table(pa.table({"x": [1.5]}), tmp_path / "orc")
    scipy.io.savemat(tmp_path / "mat", {"x": [1.5]}, appendmat=False)
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("create table t (x)")
    with scipy.io.netcdf_file(tmp_path / "nc", "w") as file:
        file.createDimension("x", 1)
    named = {
        "nc": "netCDF.*xarray",
        "hdf5": r"HDF5.*\.h5",
        "orc": "ORC.*pyarrow",
        "mat": "MATLAB.*loadmat",
        "db": "SQLite.*-csv",
    }
    for name, message in named.items():
        with pytest.raises(InputError, match=message):
            read((tmp_path / name).read_bytes())
    with pytest.raises(InputError, match=r"Excel workbook. Save the sheet as CSV"):
        read(zipped(b"", ["xl/workbook.xml", "xl/styles.xml"]))
    assert read("ORC,y\n1,a\n").columns == {"ORC": [1], "y": ["a"]}


def test_a_zip_needs_a_file_and_one_member(read, piped):
    with pytest.raises(InputError, match="cannot be read from a pipe"):
        piped(zipped(TEXT)).schema()
    with pytest.raises(InputError, match=r"holds 2 files \(a.log.csv, b.log.csv\)"):
        read(zipped(TEXT, ["a.log.csv", "b.log.csv"]))


@pytest.mark.parametrize("packer", ["plain", "gzip"])
@pytest.mark.parametrize("portable", [False, True])
def test_parts_can_be_pickled_and_add_up_to_the_file(saved, packer, portable):
    table = saved(PACKERS[packer](TEXT))
    scan = Scan({"x": pa.float64()}, Plan(400, portable))
    pickles = [pickle.dumps(part) for part in table.partitions(scan)]
    parts = [pickle.loads(data) for data in pickles]
    assert sum(part.size for part in parts) == table.size
    chunks = [chunk for part in parts for chunk in part.batches()]
    assert [x for chunk in chunks for x in chunk.X["x"].to_pylist()] == COLUMNS["x"]
    assert any("é".encode() in data for data in pickles) != portable


@pytest.mark.parametrize("packer", ["plain", "gzip", "zip"])
@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("cp1252", r"line \d: this is not UTF-8 text.*--encoding"),
        ("utf-16", "this is UTF-16 text. Pass --encoding utf-16"),
        ("utf-32", "this is UTF-32 text. Pass --encoding utf-32"),
    ],
)
def test_other_encodings_need_the_option(read, encoding, message, packer):
    data = PACKERS[packer](TEXT.decode().encode(encoding))
    with pytest.raises(InputError, match=message):
        read(data)
    assert read(data, encoding=encoding, block=200).columns == COLUMNS


def test_other_bytes_after_the_sample_are_named_by_line(read, short_sample):
    with pytest.raises(InputError, match="line 1002: this is not UTF-8"):
        read(TEXT + b"1,\xe9\n", block=200)
    with pytest.raises(InputError, match=r"not ascii text.*--encoding"):
        read(b"x,y\n" + b"1,a\n" * 500 + b"1,\xe9\n", encoding="ascii")


@pytest.mark.parametrize("at", [1, 90])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        (b"x,y\n", b"%d,a%s\n"),
        (b"x,y\n", b'%d,"a\nb%s"\r\n'),
        (b"", b'{"x": %d, "y": "a%s"}\n'),
        (b"", b"x=%d y=a%s\n"),
    ],
)
def test_a_stray_byte_costs_only_its_row(read, short_sample, header, row, at):
    text = header + b"".join(row % (x, b"\xff" * (x == at)) for x in range(100))
    with pytest.raises(InputError, match=r"not UTF-8.*--on-bad-rows skip"):
        read(text)
    for block in (64, 1 << 20):
        result = read(text, on_bad_rows="skip", block=block)
        assert result.columns["x"] == [x for x in range(100) if x != at]
        assert result.skipped == {"bad row": 1}
        assert "not UTF-8" in result.notes[0]


@pytest.mark.parametrize("text", ["x,y\n" + "1,é\n2,a\n" * 50, "x,é\n" + "1,a\n" * 500])
def test_another_encoding_is_not_skipped_as_damage(read, text):
    with pytest.raises(InputError, match=r"not UTF-8 text.*utf-16\.$"):
        read(text.encode("cp1252"), on_bad_rows="skip")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "klingon"}, 'no encoding "klingon"'),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"decimal": ";"}, "decimal must be"),
        ({"date_order": "ymd"}, "date_order must be"),
        ({"on_bad_rows": "ignore"}, "on_bad_rows must be"),
    ],
)
def test_a_wrong_option_is_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read(TEXT, **options)


@pytest.mark.parametrize(("option", "mark"), [("tab", "\t"), ("\\t", "\t"), (" ", " "), (":", ":")])
def test_any_delimiter_can_be_given(read, option, mark):
    assert read(TEXT.replace(b",", mark.encode()), delimiter=option).columns == COLUMNS


def test_making_a_table_reads_nothing(tmp_path):
    table = TextTable.open(File(str(tmp_path / "absent.csv"), 10), ReadOptions(), TextOptions())
    with pytest.raises(InputError, match=r"absent\.csv: cannot be read"):
        table.schema()
