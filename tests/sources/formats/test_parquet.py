"""How the memory that open columns take decides who reads a Parquet file."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamlda.errors import MemoryLimitError
from streamlda.sources.files import File
from streamlda.sources.formats.parquet import ParquetTable, RowGroups
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import Scan

# A column of a row group is 80 kB stored and as much unpacked, so all eight hold 1.3 MB.
VALUES = np.random.default_rng(0).random((8, 30_000))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    path = tmp_path_factory.mktemp("parquet") / "t.parquet"
    table = pa.table(list(VALUES), names=list("abcdefgh"))
    pq.write_table(table, path, row_group_size=10_000, use_dictionary=False)
    file = ParquetTable(File(str(path), path.stat().st_size))

    def parts(names="abcdefgh", **plan):
        scan = Scan(dict.fromkeys(names, pa.float64()), Plan(1 << 17, workers=2, **plan))
        return list(file.partitions(scan))

    return parts


@pytest.mark.parametrize(
    ("plan", "is_decoded"),
    [
        ({"memory": 1 << 26}, False),
        ({"memory": 1 << 20}, True),
        ({"memory": 1 << 20, "portable": True}, False),
    ],
)
def test_threads_share_one_reader_when_each_has_no_room_for_its_own(parts, plan, is_decoded):
    found = parts(**plan)
    assert {part.held_bytes > 0 for part in found} == {is_decoded}
    chunks = [chunk for part in found for chunk in part.batches()]
    np.testing.assert_array_equal(pa.concat_tables(c.X for c in chunks).columns, VALUES)
    places = np.concatenate([chunk.origin.positions(len(chunk.X)) for chunk in chunks])
    np.testing.assert_array_equal(places, np.arange(30_000))


def test_long_row_groups_are_cut_evenly_and_short_ones_are_joined(tmp_path):
    path, counts = tmp_path / "t.parquet", [10_000, 100, 200, 7000, 300]
    table = pa.table({"a": np.arange(float(sum(counts)))})
    with pq.ParquetWriter(path, table.schema) as writer:
        for count, stop in zip(counts, np.cumsum(counts), strict=True):
            writer.write_table(table[stop - count : stop])
    scan = Scan({"a": pa.float64()}, Plan(24 * 3000))
    chunks = list(RowGroups(File(str(path), path.stat().st_size), scan).batches())
    assert pa.concat_tables(chunk.X for chunk in chunks).equals(table)
    assert [len(chunk.X) for chunk in chunks] == [2500] * 4 + [2634, 2334, 2332, 300]


def test_columns_that_cannot_all_be_open_are_refused_with_their_size(parts):
    with pytest.raises(MemoryLimitError, match=r"t.parquet: decoding its 8 columns .* 1\.6 MB"):
        parts(memory=1 << 18)
    assert parts("ab", memory=1 << 18)
