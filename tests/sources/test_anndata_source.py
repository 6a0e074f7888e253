import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamlda as sl
from streamlda.cli.main import main
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import Use
from tests.support import assert_same_statistics, naive_statistics

anndata = pytest.importorskip("anndata")
pytestmark = pytest.mark.filterwarnings(
    "ignore:Writing zarr v2", "ignore:The .* option is deprecated"
)

RNG = np.random.default_rng(0)
CODES = RNG.integers(3, size=300)
Y = np.array(["B", "NK", "T"])[CODES]
X = RNG.poisson(RNG.gamma(1, 1, (3, 12))[CODES] + 0.2).astype(np.float32)
GENES = [f"g{j}" for j in range(12)]
EXPECTED = naive_statistics(X.astype(float), Y)
PEER = LinearDiscriminantAnalysis().fit(X.astype(float), Y)


@pytest.fixture(autouse=True)
def pandas_3_strings():
    with anndata.settings.override(allow_write_nullable_strings=True):
        yield


def cells(container=sparse.csr_array, **layers):
    columns = {"kind": pd.Categorical(Y), "donor": np.arange(300) % 5 + 1}
    obs = pd.DataFrame(columns, [f"c{i}" for i in range(300)])
    return anndata.AnnData(container(X), obs, pd.DataFrame(index=GENES), layers=layers)


def saved(adata, path):
    (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path)
    return path


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, sparse.csr_matrix])
def test_every_form_gives_the_model_of_the_rows_in_memory(container, tmp_path):
    adata = cells(container)
    h5ad, store = saved(adata, tmp_path / "a.h5ad"), saved(adata, tmp_path / "a.zarr")
    backed = anndata.read_h5ad(h5ad, backed="r")
    inputs = [(given, "kind") for given in (adata, backed, h5ad, store)]
    for given, label in [*inputs, (adata, adata.obs["kind"]), (backed, Y)]:
        with warnings.catch_warnings(action="error", category=sl.StreamLDAWarning):
            model = sl.LDA().fit(given, label)
        assert_same_statistics(model.stats_, EXPECTED)
        assert model.feature_names_in_.tolist() == GENES
        np.testing.assert_allclose(model.predict_proba(given), PEER.predict_proba(X), atol=1e-10)
    assert_same_statistics(sl.accumulate(backed.X, Y), EXPECTED)
    backed.file.close()


def test_obs_chooses_weighs_and_groups_cells_and_columns_choose_genes(tmp_path):
    adata = cells()
    adata.obs.loc["c0", "kind"] = None
    options = {"weight": "donor", "where": "donor < 5", "unlabelled": "NK", "columns": ["g3", "g1"]}
    stats = sl.accumulate(sl.read(saved(adata, tmp_path / "a.h5ad"), label="kind", **options))
    donors = adata.obs["donor"].to_numpy()
    rows = (donors < 5) & (Y != "NK") & (np.arange(300) > 0)
    expected = naive_statistics(X[rows][:, [3, 1]].astype(float), Y[rows], donors[rows])
    assert_same_statistics(stats, expected)
    assert stats.feature_names == ["g3", "g1"]
    assert sl.accumulate(sl.read(adata, label="kind", exclude="g0")).feature_names == GENES[1:]
    held = sl.accumulate(sl.read(cells(), label="kind", group="donor").split(0.5)[1])
    assert held.n_rows % 60 == 0


def test_a_model_reads_the_layer_that_it_was_fitted_on(tmp_path):
    adata = cells(logged=np.log1p(X.astype(float)))
    expected = LinearDiscriminantAnalysis().fit(adata.layers["logged"], Y)
    for given in (adata, saved(adata, tmp_path / "a.h5ad")):
        model = sl.LDA().fit(sl.read(given, label="kind", layer="logged"))
        shares = expected.predict_proba(adata.layers["logged"])
        np.testing.assert_allclose(model.predict_proba(given), shares, atol=1e-10)
    with pytest.raises(sl.InputError, match=r'no layer "logged".*: X\.$'):
        model.predict(cells())
    np.testing.assert_array_equal(model.predict(sl.read(cells(), layer="X")), expected.predict(X))


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    "model",
    [
        sl.LDA(),
        sl.LDA(calibrate=True),
        sl.QDA(),
        sl.FlexibleLDA(),
        sl.SparseLDA(max_features=9),
        sl.KernelLDA(n_basis=16),
        sl.HierarchicalLDA(blocks=4),
    ],
    ids=repr,
)
def test_genes_match_by_name_and_absent_ones_count_as_the_average(model, container):
    adata = cells(container)
    model.fit(adata, "kind")
    np.testing.assert_allclose(model.predict_proba(adata[:, ::-1]), model.predict_proba(X), 0, 1e-6)
    filled = X.astype(float)
    filled[:, :4] = filled[:, :4].mean(axis=0)
    with pytest.warns(sl.StreamLDAWarning, match=r"of the model's \d+ genes are absent: g"):
        found = model.predict_proba(adata[:, :3:-1])
    np.testing.assert_allclose(found, model.predict_proba(filled), atol=1e-6)


def test_files_with_genes_in_another_order_are_read_together(tmp_path):
    saved(cells()[:100].copy(), tmp_path / "a.h5ad")
    model = sl.LDA().update(sl.read(tmp_path, label="kind"))
    saved(cells(np.array)[100:, ::-1].copy(), tmp_path / "b.zarr")
    source = sl.read(tmp_path, label="kind")
    assert_same_statistics(sl.accumulate(source), EXPECTED)
    assert_same_statistics(model.update(source).stats_, EXPECTED)


def test_cross_validation_and_options_for_columns_know_the_genes():
    ours, theirs = sl.cross_validate(sl.LDA(), cells(), "kind"), sl.cross_validate(sl.LDA(), X, Y)
    assert ours.accuracy == theirs.accuracy
    assert ours.best_model.feature_names_in_.tolist() == GENES
    logged = sl.accumulate(cells(), "kind", features=sl.Features(log="g2", clip=(0, 1)))
    np.testing.assert_allclose(logged.means[0, 2], np.log1p(X[Y == "B", 2].astype(float)).mean())


def test_a_wide_sparse_matrix_stays_sparse_and_is_solved_as_without_names():
    wide = sparse.hstack([X, sparse.random_array((300, 5000), density=0.005, rng=0)], "csr")
    adata = anndata.AnnData(wide, cells().obs)
    ours, theirs = (sl.LDA(shrinkage=0.5).fit(given, Y) for given in (adata, wide))
    np.testing.assert_allclose(ours.predict_proba(adata), theirs.predict_proba(wide), atol=1e-10)


def test_a_file_is_read_in_bands(tmp_path):
    matrix = sparse.random_array((2000, 1000), density=0.2, format="csr", rng=0)
    adata = anndata.AnnData(matrix, {"kind": np.arange(2000) % 2})
    source = sl.read(saved(adata, tmp_path / "a.h5ad"), label="kind").prepared(Use())
    parts = list(source.partitions(Plan(batch_bytes=200_000)))
    tracemalloc.start()
    stored = sum(batch.X.nnz for part in parts for batch in part.batches())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stored == matrix.nnz and peak < matrix.data.nbytes / 2


def test_the_command_fits_and_names_the_cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(cells(lambda X: X * 0, counts=sparse.csr_array(X)), tmp_path / "a.h5ad")
    assert main(["fit", "a.h5ad", "--label", "kind", "--layer", "counts", "-o", "m.npz"]) == 0
    assert (
        main(["predict", "m.npz", "a.h5ad", "--keep", "obs_names", "--explain", "1", "-o", "p.csv"])
        == 0
    )
    table = pd.read_csv("p.csv")
    assert table["obs_names"][299] == "c299" and set(table["reason1"]) <= set(GENES)
    np.testing.assert_array_equal(table["prediction"], PEER.predict(X))


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_the_command_as_a_process_reads_cells_in_several_batches(tmp_path, name):
    rng = np.random.default_rng(0)
    values, kinds = rng.normal(size=(50_000, 60)), rng.integers(2, size=50_000)
    labels = pd.array(kinds, "Int64")
    labels[::100] = None
    obs = pd.DataFrame({"kind": labels}, index=[f"c{n}" for n in range(len(kinds))])
    saved(anndata.AnnData(values, obs), tmp_path / name)
    command = [sys.executable, "-m", "streamlda", "fit", name, "--label", "kind", "-o", "m.npz"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    means = [values[(labels == k).fillna(False).to_numpy(bool)].mean(axis=0) for k in (0, 1)]
    np.testing.assert_allclose(sl.load(tmp_path / "m.npz").means_, means, atol=1e-12)


def test_a_lost_chunk_of_a_sparse_matrix_is_reported(tmp_path):
    store = saved(cells(), tmp_path / "a.zarr")
    next(path for path in (store / "X/data").rglob("0") if path.is_file()).unlink()
    with pytest.warns(sl.StreamLDAWarning, match="data: 1 of 1 chunks are not stored"):
        sl.accumulate(store, "kind")


def test_cells_that_cannot_be_read_say_why(tmp_path, monkeypatch):
    model, broken = sl.LDA().fit(cells(), "kind"), cells(np.array)
    broken.X[7, 2] = np.nan
    by_columns = saved(cells(sparse.csc_array), tmp_path / "a.h5ad")
    refusals = {
        "10 of the model's 12 genes are absent": lambda: model.predict(cells()[:, :2]),
        "Missing: g0": lambda: model.partial_fit(cells()[:, 1:], "kind"),
        r"CSC.*tocsr": lambda: sl.accumulate(by_columns, "kind"),
        'no column "knd"': lambda: sl.accumulate(cells(), "knd"),
        "row 7, column g2: the value is NaN": lambda: sl.accumulate(broken, "kind"),
    }
    for message, call in refusals.items():
        with pytest.raises(sl.InputError, match=message):
            call()
    for module in ("anndata", "h5py"):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(sl.InputError, match=r"streamlda\[anndata\]"):
            sl.read(by_columns, label="kind")


def test_a_model_keeps_its_layer_as_it_goes_on_learning(tmp_path):
    adata = cells(log=np.log1p(X))
    model = sl.LDA().fit(sl.read(adata, label="kind", layer="log")).partial_fit(adata, "kind")
    np.testing.assert_allclose(model.predict_proba(adata), model.predict_proba(np.log1p(X)))
    model.save(tmp_path / "m.npz")
    adata.to_df("log").to_csv(tmp_path / "log.csv", index=False)
    paths = [str(tmp_path / name) for name in ("m.npz", "log.csv", "out.csv")]
    assert main(["predict", *paths[:2], "-o", paths[2]]) == 0
    assert pd.read_csv(paths[2])["prediction"].tolist() == model.predict(adata).tolist()


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_a_file_holds_in_memory_only_the_columns_of_obs_that_are_used(name, tmp_path):
    count = 20_000
    columns = {f"score{j}": np.full(count, j + 0.5) for j in range(40)}
    obs = pd.DataFrame(columns | {"kind": np.arange(count) % 2}, map(str, range(count)))
    source = sl.read(
        saved(anndata.AnnData(np.ones((count, 1)), obs), tmp_path / name), label="kind"
    )
    tracemalloc.start()
    try:
        assert sum(len(y) for _, y in source) == count
        assert tracemalloc.get_traced_memory()[1] < 8 * count * len(columns) / 2
    finally:
        tracemalloc.stop()
