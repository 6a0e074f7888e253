from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamlda as sl
from tests.support import blobs

X, Y = blobs(600, 1, 3)
PICKS = (Y * 3 + np.arange(600) % 5) % 8
MOMENTS = pd.date_range("2024-03-01", periods=8, freq="7h")


def in_every_format(folder, **columns):
    frame = pd.DataFrame({"x": X[:, 0], "label": Y})
    for name, values in columns.items():
        frame[name] = pd.Series(values).take(PICKS).array
    paths = [folder / name for name in ("a.csv", "b.jsonl", "c.parquet")]
    frame.to_csv(paths[0], index=False)
    frame.to_json(paths[1], orient="records", lines=True, double_precision=15, date_format="iso")
    frame.to_parquet(paths[2])
    return [frame, *paths]


def probabilities(*columns):
    encoded = np.column_stack([X, *columns])
    return LinearDiscriminantAnalysis().fit(encoded, Y).predict_proba(encoded)


SPELLINGS = ["Oslo", "Oslo  ", "Köln", "Ko\u0308ln", "NA", "null", " ", None]


@pytest.mark.parametrize(
    ("values", "levels", "options"),
    [
        (SPELLINGS, [0, 0, 1, 1, 2, 2, 2, 2], {}),
        (SPELLINGS, [0, 0, 1, 1, 2, 2, 2, 2], {"hashed": {"c": 1000}}),
        (MOMENTS.time, range(8), {}),
        (MOMENTS.time, range(8), {"categorical": "c"}),
        (MOMENTS, range(8), {"categorical": "c"}),
        (MOMENTS.tz_localize("UTC"), range(8), {"categorical": "c"}),
        ([Decimal(f"{n // 2}.{n % 2 * 50:02}") for n in range(8)], range(8), {"categorical": "c"}),
    ],
    ids=["text", "hashed", "time of day", "time as a level", "timestamp", "zoned", "decimal"],
)
def test_a_model_from_any_format_knows_the_levels_of_every_other(tmp_path, values, levels, options):
    sources = in_every_format(tmp_path, c=values)
    expected = probabilities(pd.get_dummies(np.take(levels, PICKS), drop_first=True))
    for source in sources:
        model = sl.LDA(features=sl.Features(**options)).fit(sl.read(source, label="label"))
        assert len(model.stats_.feature_names) == 1 + len(set(levels))
        for other in sources:
            np.testing.assert_allclose(model.predict_proba(sl.read(other)), expected, atol=1e-8)


def test_numbers_stored_as_text_are_read_as_a_text_file_reads_them(tmp_path):
    sources = in_every_format(tmp_path, c=["200", " 404", "1e2", "2.5", "NA", "", "n/a", None])
    numbers, absent = np.take([200, 404, 100, 2.5, 0, 0, 0, 0], PICKS), PICKS >= 4
    model = sl.LDA().fit(sl.read(sources[1], label="label"))
    for source in sources:
        found = model.predict_proba(sl.read(source))
        np.testing.assert_allclose(found, probabilities(numbers, absent), atol=1e-8)


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["True", "False"], [True, False]),
        (["00:00", "07:00"], MOMENTS.time[:2]),
        (["1.5", "2"], [Decimal("1.50"), Decimal("2.00")]),
    ],
)
def test_levels_learnt_from_text_are_known_as_values(tmp_path, texts, values):
    frame = in_every_format(tmp_path, c=texts * 4)[0]
    found = sl.LDA().fit(frame, "label").predict_proba(frame.assign(c=np.take(values, PICKS % 2)))
    np.testing.assert_allclose(found, probabilities(PICKS % 2), atol=1e-8)


@pytest.mark.parametrize("timezone", [None, "Asia/Tokyo"])
def test_a_sample_takes_rows_from_files_of_several_formats(tmp_path, timezone):
    zoned = MOMENTS.tz_localize("America/New_York")
    _, text, _, typed = in_every_format(tmp_path, port=range(80, 88), at=zoned, flag=[0, 1] * 4)
    pd.read_parquet(typed).astype({"flag": bool}).to_parquet(typed)
    twin = tmp_path / "d.csv"
    # The same rows in other bytes, as a copy would count once.
    twin.write_bytes(text.read_bytes().replace(b",", b"\t"))
    features = sl.Features(categorical="port", clip=(0.1, 0.9), timezone=timezone)
    mixed, alike = (
        sl.KernelLDA(n_basis=20, features=features).fit(sl.read([text, other], label="label"))
        for other in (typed, twin)
    )
    assert mixed.basis_.encoding.layout.names == alike.basis_.encoding.layout.names
    np.testing.assert_allclose(
        mixed.predict_proba(sl.read(text)), alike.predict_proba(sl.read(text)), atol=1e-6
    )


def test_an_npy_table_may_have_gaps_and_coarse_times(tmp_path):
    gappy, minutes = np.where(PICKS, X[:, 0], np.nan), (PICKS * 60).astype("M8[m]")
    np.save(tmp_path / "plain.npy", np.column_stack([gappy, Y]))
    np.save(tmp_path / "fields.npy", np.rec.fromarrays([minutes, Y], names="t,y"))
    stats = sl.accumulate(sl.read(tmp_path / "plain.npy", label="x1"))
    assert stats.tally.missing == {"x0": np.count_nonzero(PICKS == 0)}
    stats = sl.accumulate(sl.read(tmp_path / "fields.npy", label="y"))
    assert stats.feature_names == [*(f"t.hour={hour}" for hour in range(8)), "t.weekday=Thu"]


def test_bytes_serve_as_levels_and_groups():
    keys = [bytes([255, n]) for n in PICKS]
    source = sl.read(
        pd.DataFrame({"x": X[:, 0], "key": keys, "user": keys, "y": Y}), label="y", group="user"
    )
    model = sl.LDA(features=sl.Features(categorical="key")).fit(source)
    expected = probabilities(pd.get_dummies(PICKS, drop_first=True))
    np.testing.assert_allclose(model.predict_proba(source), expected, atol=1e-8)
    sides = [{k for rows, _ in side for k in rows["key"].to_pylist()} for side in source.split(0.5)]
    assert sorted([*sides[0], *sides[1]]) == sorted(set(keys))


def test_a_list_where_the_model_has_text_is_refused(tmp_path):
    frame = in_every_format(tmp_path, c=list("abababab"))[0]
    with pytest.raises(sl.InputError, match="column c: expected one value in each row, found list"):
        sl.LDA().fit(frame, "label").predict(frame.assign(c=[[1]] * 600))


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris"])
def test_an_instant_is_one_class_in_whatever_zone_it_is_written(tmp_path, zone):
    frame, *paths = in_every_format(tmp_path, when=MOMENTS.tz_localize(zone))
    for some in (paths, paths[::-1], paths[:2]):
        stats = sl.accumulate(sl.read(some, label="when", columns="x"))
        assert stats.counts.tolist() == (len(some) * np.bincount(PICKS)).tolist()
    right = LinearDiscriminantAnalysis().fit(X, PICKS).score(X, PICKS)
    sources = [sl.read(rows, label="when", columns="x") for rows in (frame, *paths)]
    for model in map(sl.LDA().fit, sources):
        assert [model.score(source) for source in sources] == pytest.approx([right] * 4)
