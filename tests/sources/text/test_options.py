"""The options of text files from end to end, and how a model remembers them."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamlda as sl
from streamlda.cli.main import main

RANDOM = np.random.default_rng(0)
Y = np.arange(120) % 2
LOG = pd.DataFrame(
    {
        "x": (700 + 500 * Y + 200 * RANDOM.normal(size=120)).astype(int),
        "day": RANDOM.choice(pd.to_datetime(["2024-01-02", "2024-01-03"]), 120),
        "city": RANDOM.choice(["Köln", "NA", '5", "wide: 2'], 120),
        "y": Y,
    }
)
ENCODED = pd.get_dummies(LOG[["x", "day", "city"]], columns=["day", "city"], drop_first=True)
EXPECTED = LinearDiscriminantAnalysis().fit(ENCODED, Y).predict_proba(ENCODED)
FOREIGN = {
    "names": list(LOG),
    "delimiter": ":",
    "decimal": ",",
    "date_order": "dmy",
    "encoding": "cp1252",
    "na_values": [],
    "quote": "'",
    "escape": "\\",
}
FLAGS = [
    text
    for name, value in FOREIGN.items()
    for text in (
        f"--{name.replace('_', '-')}",
        ",".join(value) if isinstance(value, list) else value,
    )
]


def write_foreign(path, rows=LOG):
    cities = "'" + rows.city + "'"
    lines = [
        f"{x:,}:{day:%d/%m/%Y}:{city}:{y}\n".replace(",", ".", x >= 1000)
        for x, day, city, y in zip(rows.x, rows.day, cities, rows.y, strict=True)
    ]
    Path(path).write_bytes("".join(lines).encode("cp1252"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_foreign("foreign.txt")
    LOG.to_csv("plain.csv", index=False)


def command(*words):
    assert not main(list(words))


@pytest.mark.parametrize("path", ["foreign.txt", "plain.csv"])
def test_every_verb_reads_files_as_the_fit_did_unless_they_differ(path):
    LOG.assign(x=LOG.x.astype(float)).to_csv("plain.csv", index=False)
    sl.LDA().fit(sl.read("foreign.txt", label="y", **FOREIGN)).save("m.npz")
    model, accuracy = sl.load("m.npz"), np.mean(EXPECTED.argmax(1) == Y)
    np.testing.assert_allclose(model.predict_proba(path), EXPECTED, atol=1e-9)
    assert model.score(path, "y") == pytest.approx(accuracy)
    assert sl.evaluate(model, sl.read(path, label="y")).accuracy == pytest.approx(accuracy)


@pytest.mark.parametrize("kind", [sl.LDA, sl.QDA, sl.SparseLDA, sl.KernelLDA])
@pytest.mark.parametrize("verb", ["partial_fit", "update"])
@pytest.mark.filterwarnings("ignore::streamlda.StreamLDAWarning")
def test_a_model_goes_on_learning_from_files_like_its_first(kind, verb):
    write_foreign("first.txt", LOG[:60])
    write_foreign("second.txt", LOG[60:])
    model = kind().fit(sl.read("first.txt", label="y", **FOREIGN))
    getattr(model, verb)(sl.read("second.txt", label="y"))
    assert model.stats_.n_rows == 120
    np.testing.assert_allclose(model.predict_proba("foreign.txt"), model.predict_proba(LOG))
    if kind is sl.LDA:
        np.testing.assert_allclose(model.predict_proba("foreign.txt"), EXPECTED, atol=1e-9)


def test_the_commands_remember_the_flags(capsys):
    for at, name in enumerate(["a.txt", "b.txt", "c.txt"]):
        write_foreign(name, LOG[40 * at : 40 * at + 40])
    command("fit", "a.txt", "--label", "y", *FLAGS, "-o", "ab.npz")
    command("fit", "b.txt", "--update", "-o", "ab.npz")
    command("fit", "c.txt", "--like", "ab.npz", "-o", "c.npz")
    command("merge", "ab.npz", "c.npz", "-o", "m.npz")
    command("predict", "m.npz", "foreign.txt", "--proba", "-o", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").iloc[:, 1:], EXPECTED, atol=1e-6)
    capsys.readouterr()
    command("evaluate", "m.npz", "foreign.txt", "--json")
    accuracy = json.loads(capsys.readouterr().out)["accuracy"]
    assert accuracy == pytest.approx(np.mean(EXPECTED.argmax(1) == Y))


def test_a_detected_style_is_remembered_and_yields_to_a_flag_or_to_the_file():
    Path("fit.csv").write_text("x;y\n0,5;a\n899,5;a\n1.300;b\n1.500;b\n")
    model = sl.LDA().fit("fit.csv", "y")

    def predicted(text, **options):
        Path("new.csv").write_text(text)
        return model.predict(sl.read("new.csv", **options)).tolist()

    assert predicted("x;y\n1.399;\n") == ["b"]
    assert predicted("x;y\n1.399;\n", decimal=".") == ["a"]
    assert predicted("x;y\n1.399;\n2.5;\n") == ["a", "a"]
    with pytest.raises(sl.InputError, match="--decimal"):
        predicted("x,y\n1.399,\n")


def test_a_column_keeps_its_unit_across_files_and_after_the_fit():
    for name, unit in (("a.csv", "ms"), ("b.csv", "s")):
        LOG[["x", "y"]].assign(x=LOG.x.astype(str) + f" {unit}").to_csv(name, index=False)
    model = sl.LDA().fit("a.csv", "y")
    np.testing.assert_allclose(model.means_.ravel(), LOG.x.groupby(Y).mean())
    assert model.predict(pd.read_csv("a.csv")).tolist() == model.predict(LOG).tolist()
    for attempt in (lambda: model.predict("b.csv"), lambda: sl.LDA().fit("[ab].csv", "y")):
        with pytest.raises(sl.InputError, match='"x" is in s, where earlier rows are in ms'):
            attempt()


def test_a_class_called_na_is_pointed_out_and_can_be_kept(capsys):
    command("fit", "plain.csv", "--label", "city", "-o", "m.npz")
    assert "--na-values ''" in capsys.readouterr().err
    command("fit", "plain.csv", "--label", "city", "--na-values", "", "-o", "m.npz")
    stats = sl.load("m.npz").stats_
    assert dict(zip(stats.classes, stats.counts, strict=True)) == LOG.city.value_counts().to_dict()


@pytest.mark.parametrize("name", ["dirty.csv", "dirty.jsonl", "dirty.parquet"])
@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--on-bad-rows missing", True),
        ("--na-values Infinity", True),
        ("--on-bad-rows skip", False),
    ],
)
def test_infinite_cells_are_missing_or_skipped_in_every_format(name, flags, kept):
    dirty = LOG[["x", "y"]].assign(x=LOG.x.mask(LOG.index < 4, np.inf))
    dirty.to_csv("dirty.csv", index=False)
    dirty.to_parquet("dirty.parquet")
    Path("dirty.jsonl").write_text("\n".join(map(json.dumps, dirty.to_dict("records"))))
    command("fit", name, "--label", "y", *flags.split(), "-o", "m.npz")
    stats, clean = sl.load("m.npz").stats_, LOG.x[4:]
    x = clean.reindex(LOG.index).fillna(clean.mean()) if kept else clean
    np.testing.assert_allclose(stats.means[:, 0], x.astype(float).groupby(LOG.y).mean())
    assert stats.tally.skipped == ({} if kept else {"bad row": 4})


@pytest.mark.parametrize(("label", "shown"), [("y", "1"), ("y > 0", "true")])
def test_a_skip_that_falls_on_one_class_is_pointed_out(label, shown):
    def fit(dirty):
        LOG[["x", "y"]].assign(x=LOG.x.mask(dirty, "#DIV/0!")).to_csv("dirty.csv", index=False)
        sl.LDA().fit(sl.read("dirty.csv", label=label, on_bad_rows="skip"))

    with pytest.warns(sl.StreamLDAWarning, match=f'15 of the 15 .* "{shown}", which loses 25%'):
        fit((LOG.index < 30) & (Y == 1))
    with warnings.catch_warnings(action="error", category=sl.StreamLDAWarning):
        fit(LOG.index < 30)


def test_the_names_of_an_array_file_are_remembered():
    np.save("rows.npy", LOG[["x", "y"]].to_numpy())
    model = sl.LDA().fit(sl.read("rows.npy", label="y", names=["x", "y"]))
    assert model.predict("rows.npy").tolist() == model.predict(LOG).tolist()


def test_a_skip_that_falls_on_one_class_of_a_typed_table_is_pointed_out():
    frame = LOG[["x", "y"]].assign(x=LOG.x.mask((LOG.index < 30) & (Y == 1), np.inf))
    frame.to_parquet("dirty.parquet")
    for rows in (frame, "dirty.parquet"):
        with pytest.warns(sl.StreamLDAWarning, match=r"15 of the 15 .* which loses 25%"):
            sl.LDA().fit(sl.read(rows, label="y", on_bad_rows="skip"))
