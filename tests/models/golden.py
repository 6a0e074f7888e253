"""The models behind the golden files. `python tests/models/golden.py` writes those files.

Files that a release has read must stay readable: for a new format version, add files beside them.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

import streamlda as sl
from streamlda import archive


def golden_rows():
    """Return a table and its labels, from arithmetic that no library version can change."""
    i = np.arange(120)
    labels = np.array(["high", "low", "middle"])[i % 3]
    columns = {
        "size": pa.array((i * 37 % 23) / 8 + i % 3, mask=i % 7 == 0),
        "count": i * i % 17 + 3 * (i % 3),
        "colour": np.array(["red", "green", "blue", "grey"])[i * i * i % 11 % 4],
    }
    return pa.table(columns), labels


def golden_models():
    return {
        "lda": sl.LDA(
            priors={"high": 0.5, "low": 0.3, "middle": 0.2}, features=sl.Features(log=["count"])
        ),
        "qda": sl.QDA(pooling=0.25, shrinkage=0.1, ddof=1),
    }


if __name__ == "__main__":
    for name, model in golden_models().items():
        path = Path(__file__).with_name(f"golden_v{archive.VERSION}_{name}.npz")
        model.fit(*golden_rows()).save(path)
