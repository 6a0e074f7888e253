"""FlexibleLDA's top columns, against Pratt's measure worked out from every row's reasons."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import streamlda as sl


def rows(count, seed, odds):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 3)), columns=list("abc"))
    table["site"], table["verb"] = rng.choice(list("wxyz"), count), "GET"
    return table, rng.logistic(size=count) < odds(table)


def top_columns(model):
    return sl.summary(model).to_pandas("top_columns").reset_index().set_index("column")


def shares_by_row(model, table, labels):
    reasons = model.explain(table)
    separation = (labels - labels.mean()) @ reasons.values
    return pd.Series(separation / separation.sum(), reasons.columns)


@pytest.mark.parametrize(
    "odds",
    [
        lambda t: 1.5 * t.a - 0.7 * t.b + (t.site == "x") - 2,
        lambda t: 3 * np.sign(t.a * t.b) + t.c,
    ],
    ids=["additive", "crossed"],
)
def test_shares_match_those_of_the_rows(odds):
    table, labels = rows(4000, 0, odds)
    model = sl.FlexibleLDA().fit(table, labels)
    shares = top_columns(model)["share"]
    assert "verb" not in shares
    assert_allclose(shares, shares_by_row(model, table, labels)[shares.index], atol=0.03)


def test_shares_and_directions_follow_added_rows_and_the_change_is_named():
    old, new = rows(2000, 0, lambda t: 1.5 * t.a - 0.5 * t.b), rows(40_000, 1, lambda t: 2.5 * t.b)
    model = sl.FlexibleLDA().fit(*old)
    assert top_columns(model).index[0] == "a"
    with pytest.warns(sl.StreamLDAWarning, match="added rows poorly.*fit a new one"):
        ranked = top_columns(model.partial_fit(*new))
    both = pd.concat([old[0], new[0]]), np.append(old[1], new[1])
    assert_allclose(ranked["share"], shares_by_row(model, *both)[ranked.index], atol=0.05)
    is_high, toward = " > " in ranked.loc["b", "when"], ranked.loc["b", "pushes toward"]
    assert str(toward) == str(is_high)


@pytest.mark.parametrize("first", [100, 1000])
def test_more_rows_of_the_same_kind_give_no_warning(first):
    table, labels = rows(40_000, 2, lambda t: t.a - t.b * t.c - 2)
    with warnings.catch_warnings(action="error"):
        model = sl.FlexibleLDA().fit(table[:first], labels[:first])
        assert model.partial_fit(table[first:], labels[first:]).score(table, labels) > 0.8


def added(old, new):
    with warnings.catch_warnings(action="ignore", category=sl.StreamLDAWarning):
        model = sl.FlexibleLDA().fit(*old).partial_fit(*new)
        return model, top_columns(model), pd.concat([old[0], new[0]]), np.append(old[1], new[1])


def test_interactions_that_later_rows_lack_fade():
    old = rows(4000, 0, lambda t: 3 * np.sign(t.a * t.b))
    model, ranked, *both = added(old, rows(80_000, 1, lambda t: 2 * t.c))
    assert_allclose(ranked["share"], shares_by_row(model, *both)[ranked.index], atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_each_condition_pushes_as_the_reasons_of_its_rows_do(seed):
    def odds(t):
        return 1.5 * t.a - 0.7 * t.b + (t.site == "x") - 1

    model, ranked, table, _ = added(rows(6000, seed, odds), rows(20_000, 9, lambda t: -odds(t)))
    reasons = pd.DataFrame(model.explain(table).values, columns=table.columns)
    for column, (_, when, toward) in ranked[["share", "when", "pushes toward"]].iterrows():
        query = re.sub(r"(\w) in \((.*), (.*)\]", r"\2 < \1 <= \3", when)
        having = table.eval(re.sub(r"site=(\w)", r"site == '\1'", query)).to_numpy()
        assert str(reasons[column][having].mean() > 0) == toward


def test_a_word_that_changes_sides_is_reported_on_its_new_one():
    def notes(count, seed, sign):
        rng = np.random.default_rng(seed)
        is_bad = rng.random(count) < 0.3
        texts = [f"job {rng.integers(900)} was {'bad' * int(bad)} today" for bad in is_bad]
        return pd.DataFrame({"note": texts}), rng.logistic(size=count) < sign * (4 * is_bad - 2)

    model, ranked, *_ = added(notes(1000, 0, 1), notes(40_000, 1, -1))
    assert ranked.loc["note", ["when", "pushes toward"]].tolist() == ["note has bad", "False"]
    assert sl.summary(model)["top_words"].rows[0][2] == "False"


def test_a_rare_class_counts_in_full_toward_interactions():
    table, labels = rows(60_000, 4, lambda t: 4 * np.sign(t.a * t.b) + 0.5 * t.c - 10)
    model = sl.FlexibleLDA().fit(table, labels)
    shares = top_columns(model)["share"]
    assert_allclose(shares, shares_by_row(model, table, labels)[shares.index], atol=0.05)


def test_a_step_is_named_by_where_it_starts():
    table, labels = rows(4000, 3, lambda t: 4 * (t.a.round() > 0) - 3)
    model = sl.FlexibleLDA().fit(table.assign(a=table.a.round()), labels)
    assert top_columns(model).loc["a", "when"] == "a > 0.5"


def test_a_text_is_named_by_a_word_and_as_a_leak_by_its_column():
    rng = np.random.default_rng(4)
    labels = rng.choice(["disk", "net", "ok"], 3000, p=[0.2, 0.1, 0.7])
    words = {"disk": "full", "net": "", "ok": ""}
    notes = [f"job {rng.integers(900)} was {words[label]} today" for label in labels]
    table = pd.DataFrame({"note": notes, "delay": rng.normal(size=3000) + (labels == "net")})
    with warnings.catch_warnings(action="ignore", category=sl.StreamLDAWarning):
        model = sl.FlexibleLDA().fit(table, labels)
    ranked = top_columns(model)
    assert ranked.loc["note", ["when", "pushes toward"]].tolist() == ["note has full", "disk"]
    assert model.leaking_features_ == ["note"]


def test_two_columns_that_a_rare_class_needs_alike_get_like_reasons():
    table, labels = rows(100_000, 2, lambda t: 9 * ((t.a > 1.5) & (t.b > 1.5)) + 0.5 * t.c - 10.5)
    reasons = sl.FlexibleLDA().fit(table, labels).explain(table[labels])
    assert_allclose(reasons.values[:, :2].mean(axis=0), 4.5, atol=1.2)
