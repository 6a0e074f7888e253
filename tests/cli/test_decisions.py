import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import streamlda as sl
from streamlda.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        assert main(shlex.split(command)) == 0
        return capsys.readouterr().out

    return run


def write_rows(shift, scale=1):
    rng = np.random.default_rng(0)
    y = np.where(rng.random(600) < 0.25, "late", "ok")
    rows = pd.DataFrame({"x": rng.normal(size=600) + shift * (y == "late"), "y": y})
    rows.to_csv("train.csv", index=False)
    rows.assign(x=rng.normal(size=600) + (y == "late") + scale).to_csv("test.csv", index=False)
    return y == "late"


def flagged(run, option, label="late"):
    run(f"predict m.npz test.csv {option} -o p.csv")
    return (pd.read_csv("p.csv").prediction == label).to_numpy()


@pytest.mark.parametrize(
    ("shift", "offset"), [(1, 0), (200, 0), (200, 200), (20, 11)], ids=["plain", "0", "1", "near 1"]
)
def test_each_printed_threshold_gives_its_counts_when_passed_back(run, shift, offset):
    late = write_rows(shift, offset)
    run("fit train.csv --label y -o m.npz")
    printed = run("evaluate m.npz test.csv")
    rows = re.findall(r"^ +[\d.]+ +(\d+) +(\d+) .*(--threshold late=\S+)$", printed, re.MULTILINE)
    assert len(rows) == 11
    for found, false_alarms, option in rows[::5]:
        hits = flagged(run, option)
        assert (hits[late].sum(), hits[~late].sum()) == (int(found), int(false_alarms))
        again = json.loads(run(f"evaluate m.npz test.csv {option} --json"))
        assert np.array(again["confusion"])[:, 0].tolist() == [int(found), int(false_alarms)]
    result = json.loads(run("evaluate m.npz test.csv --json"))
    hits = flagged(run, f"--threshold {result['ks_threshold']}", "ok")
    assert hits[~late].mean() - hits[late].mean() == pytest.approx(result["ks"])


def test_a_bare_threshold_is_on_the_second_class_unless_one_is_named(run):
    write_rows(1, 0)
    assert "--threshold ok=" in run("fit train.csv --label y -o m.npz --holdout 0.3 --positive ok")
    model, rows = sl.load("m.npz"), pd.read_csv("test.csv")[["x"]]
    risk = model.predict_proba(rows)[:, 0]
    np.testing.assert_array_equal(flagged(run, "--threshold 0.9"), risk > 0.1)
    np.testing.assert_array_equal(
        flagged(run, "--positive late --threshold 0.3 --scores"), risk >= 0.3
    )
    np.testing.assert_allclose(pd.read_csv("p.csv").score, np.log(risk / (1 - risk)))
    assert "auc" in run("fit train.csv --label y -o m.npz --tune --scoring auc")


@pytest.mark.parametrize("positive", ["late", "ok"])
def test_a_reasons_effect_is_on_the_same_log_odds_as_the_score(run, positive):
    write_rows(1, 0)
    run("fit train.csv --label y -o m.npz")
    run(f"predict m.npz test.csv --positive {positive} --scores --explain 1 -o p.csv")
    answers = pd.read_csv("p.csv")
    assert np.ptp(answers.score - answers.reason1_effect) < 1e-9
    assert ((answers.reason1_effect > 0) == (answers.reason1_toward == positive)).all()
