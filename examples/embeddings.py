"""Learn from embeddings in a Parquet list column, a day at a time, as new classes arrive.

No earlier day is read again, and nothing is forgotten: the result is the model of all the days.
The embeddings are generated. Writes embeddings/ and embeddings.npz.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamlda as sl


def products(kinds, centres, rows, rng):
    kind = rng.choice(kinds, rows)
    vectors = (centres[kind] + rng.normal(size=(rows, centres.shape[1]))).astype(np.float32)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), centres.shape[1])
    return pa.table({"embedding": column, "product": [f"product-{k:02}" for k in kind]})


def main(days=5, rows=20_000, width=128):
    rng, folder = np.random.default_rng(0), Path("embeddings")
    folder.mkdir(exist_ok=True)
    centres = rng.normal(size=(4 * days, width)) * 4 / np.sqrt(width)
    test = products(range(4 * days), centres, 2_000, rng)

    model, paths, accuracy = sl.LDA(), [], []
    for day in range(days):
        # Each day holds four new products and none of the old.
        paths.append(folder / f"day-{day + 1}.parquet")
        pq.write_table(products(range(4 * day, 4 * day + 4), centres, rows, rng), paths[-1])

        model.partial_fit(sl.read(paths[-1], label="product"))
        accuracy.append(model.score(test, "product"))
        print(
            f"Day {day + 1}: {len(model.classes_):>2} classes, accuracy on all {accuracy[-1]:.3f}"
        )
        model.save("embeddings.npz")
        model = sl.load("embeddings.npz")

    at_once = sl.LDA().fit(sl.read(paths, label="product"))
    gap = np.abs(model.predict_proba(test) - at_once.predict_proba(test)).max()
    print(f"The probabilities differ from those of one fit on every day by {gap:.1g}.")
    return accuracy, gap


if __name__ == "__main__":
    main()
