import numpy as np
import pyarrow as pa
import pytest

from tests.support import blobs

AWKWARD = ["</script><script>window.ran=1</script>", "$x$", "_hidden", "$\\bad{$", "<!--\x1b\n"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture
def awkward():
    """A table whose columns and classes have names that look like markup or formulas."""
    X, y = blobs(200, len(AWKWARD), len(AWKWARD))
    columns = {f"{name} col": X[:, j].copy() for j, name in enumerate(AWKWARD)}
    return pa.table(columns | {"label": np.array(AWKWARD)[y]})
