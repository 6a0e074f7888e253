"""FlexibleLDA, on tables whose true probabilities are known."""

import pickle
import re
import subprocess
import sys
import warnings

import duckdb
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import streamlda as sl
from streamlda.cli.main import main
from streamlda.engine import sampling
from streamlda.engine.checkpoint import Checkpoint
from streamlda.models.flexible import core, many_levels
from streamlda.sources.scan import Use
from tests.support import blobs


def requests(count, seed):
    """Return awkward columns, labels, and the true probability of "slow"."""
    rng = np.random.default_rng(seed)
    size, load, idle = rng.normal(size=(3, count))
    seconds, site = rng.integers(30 * 86_400, size=count), rng.integers(4, size=count)
    has_gap, is_night = rng.random(count) < 0.2, seconds % 86_400 < 6 * 3600
    odds = size + 1.5 * np.where(has_gap, 1, load * (site == 1)) + 2 * is_night - 2.5
    table = pd.DataFrame(
        {
            "bytes": np.exp(5 * size),
            "load": np.where(has_gap, np.nan, load),
            "time": (1_700_006_400 + seconds) * 1000,
            "site": np.array(list("abcd"))[site],
            "idle": np.where(rng.random(count) < 0.002, 1e30, idle),
            "version": 3,
        }
    )
    return table, np.where(rng.random(count) < expit(odds), "slow", "ok"), expit(odds)


X, y, _ = requests(9000, 0)
NEW, new_y, TRUTH = requests(5000, 1)


@pytest.fixture(scope="module")
def model():
    return sl.FlexibleLDA().fit(X, y)


def excess_loss(model):
    return log_loss(new_y, model.predict_proba(NEW)) - log_loss(new_y, TRUTH)


def test_skew_outliers_gaps_epoch_times_and_interactions_need_no_options(model):
    assert excess_loss(model) < 0.02 < 0.1 < excess_loss(sl.LDA().fit(X, y))
    assert model.dropped_features_ == ["version"]
    assert model.stats_.n_rows == len(X)
    assert model.feature_names_in_.tolist() == list(X)


def test_it_is_as_good_as_logistic_regression_where_that_is_the_truth():
    rows, labels = blobs(5600, 8, 3)
    train, test = (rows[:600], labels[:600]), rows[600:]
    ours, theirs = (
        log_loss(labels[600:], each.fit(*train).predict_proba(test))
        for each in (sl.FlexibleLDA(), LogisticRegression())
    )
    assert ours < 1.02 * theirs


def test_the_trees_of_a_wide_table_get_its_telling_columns():
    rows = np.random.default_rng(0).normal(size=(700, 300))
    labels = rows[:, 250] > 0.3
    model = sl.FlexibleLDA().fit(rows[:200], labels[:200])
    assert len(model.basis_.forest.variables) == 5 * 128
    assert model.score(rows[200:], labels[200:]) > 0.95


def test_explanations_add_up_and_name_the_column_behind_them(model):
    found = model.explain(NEW)
    assert_allclose(found.base + found.values.sum(axis=1), model.decision_function(NEW), atol=1e-9)
    assert np.ptp(found.base) < 1e-9
    shares = pd.DataFrame(found.values, columns=found.columns)
    assert np.corrcoef(shares["bytes"], np.log(NEW["bytes"]))[0, 1] > 0.9
    assert shares["idle"].std() < shares["time"].std() / 5
    assert (shares["version"] == 0).all()


def test_the_summary_ranks_the_columns_and_says_where_they_push(model):
    ranked = sl.summary(model).to_pandas("top_columns").reset_index().set_index("column")
    assert set(ranked.index[:3]) == {"bytes", "time", "load"}
    assert ranked["share"].sum() == pytest.approx(1)
    assert "version" not in ranked.index
    assert ranked.loc["load", ["when", "pushes toward"]].tolist() == ["load is missing", "slow"]
    assert re.fullmatch(r"time time of day <= 0[56]:\d\d UTC", ranked.loc["time", "when"])


def test_a_number_far_past_the_sample_is_far_from_every_class(model):
    ordinary = model.mahalanobis(NEW[NEW["idle"] < 1e9].assign(bytes=1.0), nearest=True)
    odd = model.mahalanobis(NEW[:1].assign(load=1000.0, bytes=1.0, idle=0.0), nearest=True)
    assert odd[0] > 100 * ordinary.max()


def test_dates_can_be_labels(tmp_path):
    days = np.where(y[:50] == "ok", *np.array(["2024-01-01", "2024-01-02"], "M8[D]"))
    sl.FlexibleLDA().fit(X[:50], days).save(tmp_path / "model.npz")
    assert set(sl.load(tmp_path / "model.npz").predict(X[:50])) <= set(days)


def test_the_rows_beyond_the_sample_teach_it_rare_levels(monkeypatch):
    monkeypatch.setattr(core, "SAMPLE_ROWS", 3000)
    monkeypatch.setattr(many_levels, "MOST_LEVELS", 400)
    rng = np.random.default_rng(0)
    hosts = np.where(rng.random(120_000) < 0.1, 0, rng.integers(500, size=120_000))
    truth = expit(rng.normal(size=500)[hosts] - 2)
    table, labels = pd.DataFrame({"host": [f"h{h}" for h in hosts]}), rng.random(120_000) < truth
    model = sl.FlexibleLDA().fit(table[:100_000], labels[:100_000])
    alone = sl.FlexibleLDA().fit(table[:3000], labels[:3000])
    best = log_loss(labels[100_000:], truth[100_000:])
    ours, theirs = (
        log_loss(labels[100_000:], each.predict_proba(table[100_000:])) - best
        for each in (model, alone)
    )
    assert ours < 0.7 * theirs
    assert "h0" in model.basis_.features.frequent["host"]
    assert model.predict_proba(table)[:, 1].mean() == pytest.approx(truth.mean(), rel=0.05)


def test_more_levels_than_features_are_learnt_as_well_as_by_logistic_regression(tmp_path):
    rng = np.random.default_rng(0)
    hosts, cached = rng.integers(2000, size=30_000), rng.random(30_000) < 0.5
    labels = rng.logistic(size=30_000) < rng.normal(size=2000)[hosts] + cached
    table = pd.DataFrame({"host": [f"h{h}" for h in hosts], "cached": cached})
    train, new = (table[:24_000], labels[:24_000]), table[24_000:]
    sl.FlexibleLDA().fit(*train).save(tmp_path / "model.npz")
    model = sl.load(tmp_path / "model.npz")
    peer = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()).fit(*train)
    ours, theirs = (log_loss(labels[24_000:], each.predict_proba(new)) for each in (model, peer))
    assert ours < 1.01 * theirs
    assert model.basis_.size < 1500
    assert "2,000 levels" in str(sl.summary(model))
    when = {column: when for column, _, when, _ in sl.summary(model)["top_columns"].rows}
    assert when["host"].startswith("host=h")
    assert when["cached"] in ("cached is true", "cached is false")

    some = pd.concat([new[:20], pd.DataFrame({"host": ["unknown", None], "cached": True})])
    with warnings.catch_warnings(action="ignore", category=sl.StreamLDAWarning):
        proba, found = model.predict_proba(some)[:, 1], model.explain(some)
        one_by_one = [model.predict_proba_one(row)[True] for row in some.to_dict("records")]
    assert_allclose(expit(found.base + found.values.sum(axis=1)), proba)
    assert_allclose(one_by_one, proba)
    with duckdb.connect() as database:
        answers = database.register("given", some).sql(model.to_sql("given")).df()
    assert_allclose(answers["proba_True"], proba)


def test_long_texts_make_the_sample_shorter_however_they_are_chunked(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_TEXT", 40_000)
    lengths = np.random.default_rng(0).integers(50, 350, size=3000)
    table = pd.DataFrame({"note": ["x" * n for n in lengths], "label": np.arange(3000) % 50 == 0})
    batch, use = sl.read(table, label="label").only_batch(), Use(sl.Features(), learning=True)
    found = []
    for parts in (1, 30):
        sampler = sampling._BalancedSampler(3000, 0, use=use, hashes=True)
        pieces = sampler.reduce(map(batch.take, np.split(np.arange(3000), parts)))
        found.append(sampler.thinned(pieces, spare=0))
    (whole, rates), (chunked, same_rates) = found
    assert whole.rows.X.to_pylist() == chunked.rows.X.to_pylist()
    kept = whole.rows.X.to_pandas()["note"].str.len().groupby(whole.rows.y.codes)
    assert 19_650 < kept.sum()[0] <= 20_000
    assert kept.size()[1] == 60
    assert_allclose(rates, same_rates)
    assert_allclose(rates, kept.size() / [2940, 60], rtol=0.3)


def test_shards_and_chunks_in_one_basis_equal_one_pass(model, tmp_path):
    more, labels, _ = requests(6000, 2)
    rows, labels = pd.concat([X, more]), np.append(y, labels)
    expected = sl.FlexibleLDA(basis=model.basis_).fit(rows, labels).predict_proba(NEW)
    slow, ok = (
        model.for_shard().partial_fit(rows[labels == k], labels[labels == k])
        for k in ("slow", "ok")
    )
    assert_allclose(slow.merge(ok).predict_proba(NEW), expected, atol=1e-9)
    model.save(tmp_path / "model.npz")
    resumed = sl.load(tmp_path / "model.npz").partial_fit(more, labels[len(X) :])
    assert_allclose(resumed.predict_proba(NEW), expected, atol=1e-9)
    assert excess_loss(resumed) < 0.02


def test_rows_that_contradict_the_pilot_move_the_model(model):
    flipped = np.where(X["site"] == "d", "slow", y)
    with pytest.warns(sl.StreamLDAWarning, match="fits the added rows poorly"):
        moved, at = sl.FlexibleLDA(basis=model.basis_).fit(X, flipped), NEW["site"] == "d"
    assert model.predict_proba(NEW[at])[:, 1].mean() < 0.3
    assert moved.predict_proba(NEW[at])[:, 1].mean() > 0.7


@pytest.mark.filterwarnings("ignore::streamlda.errors.StreamLDAWarning")
def test_a_class_that_the_basis_never_saw_is_learnt_with_a_warning(model):
    later = pickle.loads(pickle.dumps(model)).partial_fit(X[:900].assign(site="z"), ["down"] * 900)
    with pytest.warns(sl.StreamLDAWarning, match="no rows of down.*not calibrated"):
        assert later.predict(NEW[:3].assign(site="z")).tolist() == ["down"] * 3


def test_priors_and_class_weights_shift_the_log_odds(model):
    shift = -logit(np.mean(y == "slow"))
    for options in ({"priors": "uniform"}, {"class_weight": "balanced"}):
        changed = pickle.loads(pickle.dumps(model)).set_params(**options)
        assert_allclose(changed.decision_function(NEW), model.decision_function(NEW) + shift)


def test_weights_count_as_rows_do():
    weighted = sl.FlexibleLDA().fit(X, y, np.where(y == "slow", 4000.0, 1000.0))
    gaps = weighted.decision_function(NEW) - logit(TRUTH)
    assert gaps.mean() == pytest.approx(np.log(4), abs=0.2)


def test_copies_of_rows_count_as_weights_and_do_not_make_it_too_sure():
    times = np.random.default_rng(0).integers(1, 12, size=400)
    rows = np.arange(400).repeat(times)
    copied = sl.FlexibleLDA().fit(X.iloc[rows], y[rows])
    weighted = sl.FlexibleLDA().fit(X[:400], y[:400], times)
    assert_allclose(copied.predict_proba(NEW), weighted.predict_proba(NEW), atol=0.01)


def test_an_oversampled_class_does_not_make_it_too_sure():
    times = np.where(y[:600] == "slow", 5, 1)
    rows = np.arange(600).repeat(times)
    model = sl.FlexibleLDA(priors=[np.mean(y == "ok"), np.mean(y == "slow")])
    assert excess_loss(model.fit(X.iloc[rows], y[rows])) < 0.1


def test_the_counts_of_a_contingency_table_are_learnt_as_their_rows():
    cells = pd.DataFrame([(a, b) for a in "abc" for b in "xyz" for _ in "01"], columns=["a", "b"])
    truth = np.array([0.1, 0.9, 0.5, 0.8, 0.2, 0.6, 0.3, 0.4, 0.95])
    labels, counts = np.arange(18) % 2, (100 * np.c_[1 - truth, truth]).round().astype(int).ravel()
    rows = np.arange(18).repeat(counts)
    counted = sl.FlexibleLDA().fit(cells, labels, counts)
    repeated = sl.FlexibleLDA().fit(cells.iloc[rows], labels[rows])
    assert_allclose(counted.predict_proba(cells), repeated.predict_proba(cells), atol=1e-6)
    many = sl.FlexibleLDA().fit(cells, labels, counts * 10_000)
    assert_allclose(many.predict_proba(cells[::2])[:, 1], truth, atol=0.02)


def test_groups_are_held_out_whole_so_that_trees_do_not_learn_them():
    rng = np.random.default_rng(0)
    people = rng.integers(120, size=3000)
    table = pd.DataFrame(rng.normal(size=(120, 3))[people], columns=list("abc"))
    table = table.assign(person=people, label=rng.integers(2, size=120)[people])
    model = sl.FlexibleLDA().fit(sl.read(table, label="label", group="person"))
    strangers = pd.DataFrame(rng.normal(size=(500, 3)), columns=list("abc"))
    assert model.predict_proba(strangers)[:, 1].std() < 0.15


def test_a_leak_is_named():
    with pytest.warns(sl.StreamLDAWarning, match="Likely leak of the label: copy"):
        sl.FlexibleLDA().fit(X[:300].assign(copy=y[:300] == "ok"), y[:300])


def test_a_saved_file_holds_no_rows_and_predicts_without_scikit_learn(model, tmp_path):
    model.save(path := tmp_path / "model.npz")
    with np.load(path) as saved:
        numbers = np.concatenate([a.ravel() for a in saved.values() if a.dtype == float])
    assert not np.isin(X["bytes"], numbers).any()
    NEW.to_parquet(tmp_path / "new.parquet")
    script = "import sys; from streamlda.cli.main import main; sys.exit(main(sys.argv[1:]) or 'sklearn' in sys.modules)"  # noqa: E501
    words = "predict", path, tmp_path / "new.parquet", "-o", tmp_path / "out.parquet"
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    assert (pd.read_parquet(tmp_path / "out.parquet")["prediction"] == model.predict(NEW)).all()


def test_the_command_updates_and_merges_in_one_basis(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = X[:1200].assign(label=y[:1200])
    rows[:600].to_csv("a.csv", index=False)
    rows[600:].to_csv("b.csv", index=False)
    for words in (
        "fit a.csv --label label --model flexible -o a.npz",
        "fit b.csv --like a.npz -o b.npz",
        "merge a.npz b.npz -o both.npz",
        "fit a.csv b.csv --update -o a.npz",
    ):
        assert not main(words.split())
    merged, updated = sl.load("both.npz"), sl.load("a.npz")
    assert merged.stats_.n_rows == updated.stats_.n_rows == 1200
    assert_allclose(merged.predict_proba(NEW), updated.predict_proba(NEW), atol=1e-9)


def test_a_checkpoint_and_a_cluster_give_the_same_models(tmp_path, monkeypatch):
    monkeypatch.setattr(core, "SAMPLE_ROWS", 300)
    (tmp_path / "rows").mkdir()
    for part in range(3):
        X[part:1500:3].assign(label=y[part:1500:3]).to_parquet(
            tmp_path / "rows" / f"{part}.parquet", index=False
        )
    files, path = sl.read(tmp_path / "rows", label="label"), tmp_path / "progress.npz"
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        for each in (sl.FlexibleLDA(), sl.LDA(calibrate=True)):
            expected = each.fit(files, checkpoint=Checkpoint(path, lasting=True)).predict_proba(NEW)
            each.fit(files, checkpoint=(again := Checkpoint(path, lasting=True)))
            assert again.resumed
            assert_allclose(each.predict_proba(NEW), expected, atol=1e-9)
            assert_allclose(each.fit(files, client=client).predict_proba(NEW), expected, atol=1e-6)
            path.unlink()
