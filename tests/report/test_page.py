import html
import json
import re
import sys
import warnings

import fsspec
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import streamlda as sl
from streamlda.report import page as page_module
from tests.support import as_table, blobs, naive_statistics


@pytest.fixture
def report(tmp_path):
    def write(model, *rows, **options):
        sl.write_report(model, tmp_path / "report.html", *rows, **options)
        return (tmp_path / "report.html").read_text("utf-8")

    return write


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a report's time, so tests of its words go without."""
    monkeypatch.setattr(page_module.Picture, "render", lambda picture: None)


def pictures(page):
    return re.findall(r"<figcaption><h3>(.*?)</h3>", page)


def slider_data(page):
    return json.loads(re.search(r'id="turn-data">(.*?)</script>', page)[1])


def accuracy(page):
    return re.search(r"<span>Accuracy</span><b>(.*?)</b>", page)[1]


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (sl.LDA(), (1, 2), "ROC Kolmogorov Effect Scores Decision Loadings"),
        (sl.QDA(), (3, 3), "Decision"),
        (sl.SparseLDA(max_features=1), (5, 3), "Effect Projection Decision Loadings"),
        (sl.KernelLDA(n_basis=8), (1, 3), "Effect Projection Decision Explained"),
        (
            sl.HierarchicalLDA(blocks=[[0, 1], [2]]),
            (4, 3),
            "Effect Effect Effect Projection PCA Decision Explained",
        ),
        (sl.FlexibleLDA(), (2, 2), "ROC Kolmogorov Effect Effect Scores PCA Decision"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_model_gets_the_plots_that_apply_to_it(report, model, shape, expected):
    X, y = blobs(150, *shape)
    page = report(model.fit(X, y), X, y)
    found = [re.match(r"[A-Za-z]+", title)[0] for title in pictures(page)]
    assert found == ["Confusion", "Calibration", *expected.split()]
    assert accuracy(page) == f"{(model.predict(X) == y).mean():.1%}"
    assert "Top features" in page or "Top columns" in page
    assert ("<h3>Commonest mistakes</h3>" in page) == (model.predict(X) != y).any()


def test_a_saved_model_alone_gives_a_report_with_no_rows(report, tmp_path):
    X, y = blobs(150, 3, 3)
    sl.LDA().fit(X, y).save(tmp_path / "model.npz")
    page = report(sl.load(tmp_path / "model.npz"))
    assert pictures(page) == ["Projection", "Decision regions", "Loadings", "Explained variance"]
    assert [group["points"] for group in slider_data(page)["groups"]] == [[], [], []]
    assert "holds no rows" in page


def test_a_kernel_model_alone_says_nothing_of_features_it_has_no_statistics_of(report):
    page = report(sl.KernelLDA(n_basis=8).fit(*blobs(150, 2, 2)))
    assert pictures(page) == ["Scores and threshold"]
    assert "Top features" not in page and "<script" not in page


@pytest.mark.usefixtures("no_plots")
def test_the_quality_says_which_rows_it_is_of(report, tmp_path):
    X, y = blobs(1000, 2, 2)
    pq.write_table(as_table(X, y), tmp_path / "rows.parquet")
    source = sl.read(tmp_path / "rows.parquet", label="label")
    train, test = source.split(0.2)
    part, whole = sl.LDA().fit(train), sl.LDA().fit(source)
    assert "1,000 rows of rows.parquet. Their class counts are" in (page := report(whole, source))
    assert str(tmp_path) not in page
    assert "They were held out" in report(part, test)
    assert "They were held out" not in report(whole, test)
    assert "They were held out" not in report(part, source.split(0.1, seed=1)[1])
    flipped = sl.evaluate(whole, X[:50], 1 - y[:50])
    page = report(whole, source, evaluation=flipped)
    assert accuracy(page) == f"{(whole.predict(X[:50]) != y[:50]).mean():.1%}"
    assert "Measured on 50 rows" in page


@pytest.mark.usefixtures("no_plots")
def test_input_that_can_be_read_once_is_scored_and_sampled(report):
    X, y = blobs(200, 2, 2)
    table, model = as_table(X, y), sl.LDA().fit(X, y)
    page = report(
        model, pa.RecordBatchReader.from_batches(table.schema, table.to_batches()), "label"
    )
    assert accuracy(page) == f"{(model.predict(X) == y).mean():.1%}"
    assert slider_data(page) == slider_data(report(model, table, "label"))
    assert "Drawn from 200 rows" in page


@pytest.mark.usefixtures("no_plots")
def test_it_opens_with_the_data_set_and_the_rarer_class(report, tmp_path):
    X, y = blobs(900, 2, 3)
    X += np.random.default_rng(0).normal(size=X.shape) * X.std()
    y = np.where(y == 0, "late", "ok")
    pq.write_table(as_table(X, y), tmp_path / "trips.parquet", row_group_size=100)
    source = sl.read(tmp_path / "trips.parquet", label="label")
    model = sl.LDA().fit(source)
    page, is_flagged = html.unescape(report(model, source)), model.predict(source) == "late"
    assert "<title>label in trips.parquet: LDA</title>" in page
    found, late = (is_flagged & (y == "late")).sum(), (y == "late").sum()
    opening = page.split("</h1>\n")[1].split("\n")[0]
    assert f'Finds {found / late:.0%} of "late" ({found} of {late})' in opening
    assert f'<span>late</span></td><td class="text">ok</td><td>{late - found}<' in re.sub(
        r">\s+<", "><", page
    )
    assert sl.evaluate(model, source).threshold_for(recall=0.8).flag in page


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_every_kind_of_column_gets_an_effect_curve_or_none(report, tmp_path, monkeypatch, suffix):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    n, gaps = rng.integers(0, 40, 300) + 10 * y, rng.random(300) < 0.1
    columns = {
        "number": pa.array(n, mask=gaps),
        "decimal": pa.array(n.astype("i4") // 2).cast(pa.decimal128(12, 2)),
        "boolean": pa.array(n > 20, mask=gaps),
        "code": pa.array(n % 7 + y, mask=gaps),
        "level": pa.array((n // 3).astype(str).astype(object) + "a", mask=gaps).dictionary_encode(),
        "date": pa.array(n.astype("i4") + 19000, pa.date32(), mask=gaps),
        "time": pa.array(n.astype("i4") * 1000, pa.time32("s"), mask=gaps),
        "zoned": pa.array(n * 10**4, pa.timestamp("s", "Asia/Tokyo"), mask=gaps),
        "naive": pa.array(n * 10**14, pa.timestamp("ns")),
    }
    if suffix == "parquet":
        columns["duration"] = pa.array(n**2, pa.duration("ms"), mask=gaps)
        columns["bytes"] = pa.array([b"a", b"b", b"c"]).take(n // 20)
        columns["list"] = pa.array(np.column_stack([n % 5 + y, n % 3]).tolist())
    write = pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv
    write(pa.table(columns | {"label": y}), tmp_path / f"rows.{suffix}")
    source = sl.read(tmp_path / f"rows.{suffix}", label="label")
    model = sl.LDA(shrinkage=0.5, features=sl.Features(categorical=["code"])).fit(source)
    for name in columns.keys() - {"list"}:
        ax = sl.plot.effect(model, source, column=name)
        assert name in ax.get_xlabel() + ax.get_ylabel()
    monkeypatch.setattr(page_module.Picture, "render", lambda picture: None)
    ranked = [row[0] for row in sl.summary(model)["top_columns"].rows if row[0] != "list"]
    titles = [title for title in pictures(report(model, source)) if title.startswith("Effect")]
    assert titles == [f"Effect of {name}" for name in ranked[:4]]


def test_tuning_adds_its_curve_and_its_accuracy(report):
    X, y = blobs(200, 2, 3)
    result = sl.cross_validate(sl.QDA(), X, y, grid={"pooling": [0, 0.5, 1]})
    page = report(result.best_model, tuning=result)
    assert "Tuning curve" in pictures(page)
    assert f"<span>Cross-validated</span><b>{result.accuracy:.1%}" in page


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("model", [sl.LDA(covariance="diagonal"), sl.KernelLDA(n_basis=8)])
def test_the_slider_measures_covariances_that_the_model_does_not_keep(report, model, container):
    X, y = blobs(300, 2, 3)
    data = slider_data(report(model.fit(X, y), container(X), y))
    X = X[:, [int(name[1:]) for name in data["names"]]]
    np.testing.assert_allclose(data["within"], naive_statistics(X / X.std(axis=0), y).scatter / 300)


@pytest.mark.parametrize(
    "X",
    [
        np.ones((12, 2)),
        np.column_stack([np.arange(12) % 2, np.arange(12) % 5]),
        np.repeat([[1.0, 1.0], [3.0, 3.0], [4.0, 4.0]], 4, axis=0),
    ],
    ids=["constant", "leak", "equal means"],
)
def test_degenerate_data_gives_a_report_and_no_numerical_warning(report, X):
    y = np.arange(12) % 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", sl.StreamLDAWarning)
        model = sl.LDA().fit(X, y)
        assert accuracy(report(model, X, y)) == f"{(model.predict(X) == y).mean():.1%}"


@pytest.mark.usefixtures("no_plots")
def test_any_name_leaves_the_structure_of_the_page_alone(report):
    X, y = blobs(40, 2, 2)

    def elements(name):
        table = pa.table({f"a{name}": X[:, 0], "b": X[:, 1]})
        model = sl.LDA().fit(table, np.array([f"c{name}.", "d"])[y])
        return re.findall(r"</?[!\w]+", report(model, title=name))

    expected = elements("plain")

    @settings(derandomize=True, deadline=None, max_examples=25)
    @given(st.lists(st.sampled_from(["</script>", "<b ", "<!--", '"', "&", "\0", "\u2028", "é"])))
    def check(parts):
        assert elements("".join(parts)) == expected

    check()


def test_the_page_is_reproducible_and_leaves_matplotlib_as_it_was(report):
    model = sl.QDA().fit(*blobs(90, 2, 3))
    first = report(model)
    with matplotlib.rc_context({"axes.facecolor": "black", "text.usetex": True}):
        before = dict(matplotlib.rcParams)
        assert report(model) == first
        assert dict(matplotlib.rcParams) == before
    assert plt.get_fignums() == []


def test_without_matplotlib_the_report_keeps_its_tables_and_slider(report, monkeypatch):
    X, y = blobs(90, 2, 3)
    with monkeypatch.context() as patch, pytest.warns(sl.StreamLDAWarning, match="no plots"):
        patch.setitem(sys.modules, "matplotlib", None)
        page = report(sl.LDA().fit(X, y), X, y)
    assert pictures(page) == []
    assert "<h3>Confusion</h3>" in page and len(slider_data(page)["groups"]) == 3


@pytest.mark.usefixtures("no_plots")
def test_a_report_can_go_to_a_url():
    sl.write_report(sl.LDA().fit(*blobs(90, 2, 3)), "memory://reports/a.html", title="Tickets")
    assert b"<h1>Tickets</h1>" in fsspec.filesystem("memory").cat("reports/a.html")


def test_a_refused_report_leaves_every_file_as_it_was(tmp_path):
    X, y = blobs(90, 2, 3)
    model, path, rows = sl.LDA().fit(X, y), tmp_path / "old.html", tmp_path / "rows.parquet"
    path.write_text("old")
    pq.write_table(as_table(X, y), rows)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    other = sl.evaluate(sl.LDA().fit(X, y > 0), X, y > 0)
    refusals = {
        "Evaluate this model": lambda: sl.write_report(model, path, evaluation=other),
        "features": lambda: sl.write_report(model, path, X[:, :1], y),
        "without X": lambda: sl.write_report(model, path, y=y),
        "folder": lambda: sl.write_report(model, tmp_path / "absent" / "a.html"),
        "input": lambda: sl.write_report(model, rows, sl.read(rows, label="label")),
    }
    for message, call in refusals.items():
        with pytest.raises(sl.InputError, match=message):
            call()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_table_in_memory_lends_the_title_no_name(report):
    X, y = blobs(90, 2, 3)
    source = sl.read(pa.table({"a": X[:, 0], "b": X[:, 1], "kind": y}), label="kind")
    assert (
        "the table" not in re.search("<title>.*</title>", report(sl.LDA().fit(source), source))[0]
    )
