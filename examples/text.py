"""Sort support tickets by topic from sparse TF-IDF features, and list each topic's words.

The tickets are generated: a few words of their topic among many words of none.
"""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

import streamlda as sl

TOPICS = {
    "billing": ["invoice", "refund", "charge", "card", "receipt", "price", "overdue", "tax"],
    "delivery": ["parcel", "courier", "late", "tracking", "address", "damaged", "depot", "van"],
    "login": ["password", "reset", "locked", "account", "code", "username", "token", "expired"],
}


def tickets(count, vocabulary, rng):
    common = np.array([f"word{rank}" for rank in range(vocabulary)])
    frequencies = 1 / np.arange(1, vocabulary + 1)
    filler = rng.choice(common, (count, 30), p=frequencies / frequencies.sum())
    topics = rng.choice(list(TOPICS), count)
    texts = []
    for topic, words in zip(topics, filler, strict=True):
        stray = rng.choice(TOPICS[rng.choice(list(TOPICS))])
        texts.append(" ".join([*words, *rng.choice(TOPICS[topic], 2), stray]))
    return texts, topics


def main(count=6_000, vocabulary=2_000):
    texts, topics = tickets(count, vocabulary, np.random.default_rng(0))
    half, tfidf = count // 2, TfidfVectorizer()
    X, X_test = tfidf.fit_transform(texts[:half]), tfidf.transform(texts[half:])

    model = sl.LDA(shrinkage="auto").fit(X, topics[:half])
    accuracy = model.score(X_test, topics[half:])
    print(f"{X.shape[1]:,} words, shrinkage {model.shrinkage_:.2f}, test accuracy {accuracy:.3f}")

    # A word's weight times its excess in the topic is what it adds to that topic's score.
    gains, words = model.coef_ * (model.means_ - model.xbar_), tfidf.get_feature_names_out()
    telling = {}
    for topic, gain in zip(model.classes_, gains, strict=True):
        telling[topic] = words[np.argsort(-gain)[:5]].tolist()
        print(f"{topic:<9}", *telling[topic])
    return accuracy, telling


if __name__ == "__main__":
    main()
