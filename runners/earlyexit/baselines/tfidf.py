"""Logistic regression on TF-IDF features of words and characters, stored as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.utils import murmurhash3_32
from threadpoolctl import threadpool_limits

from sealbook import Arrays, InputError, Job

NAME = "tfidf"
_ANALYZER_OPTIONS: dict[str, dict[str, Any]] = {
    # A symbol counts as a word, so that messages made of emoji have words too.
    "words": {"ngram_range": (1, 2), "token_pattern": r"\w+|[^\w\s]"},
    "characters": {"analyzer": "char_wb", "ngram_range": (2, 5)},
}


def _create_vectorizer(kind: str, vocabulary: list[int] | None = None) -> TfidfVectorizer:
    """Return a TF-IDF vectorizer for `kind`, "words" or "characters", that identifies terms by their hash.

    Hashes are used because a stored vocabulary of plain terms would reveal text from the messages.
    """
    analyze_text = CountVectorizer(**_ANALYZER_OPTIONS[kind]).build_analyzer()
    return TfidfVectorizer(
        analyzer=lambda text: map(murmurhash3_32, analyze_text(text)),
        vocabulary=vocabulary,
        sublinear_tf=True,
    )


def _vectorize_texts(vectorizers: dict[str, TfidfVectorizer], texts: Sequence[str]) -> Any:
    return sparse.hstack([vectorizer.transform(texts) for vectorizer in vectorizers.values()], format="csr")


@dataclass(frozen=True)
class TfidfClassifier:
    """A fitted logistic regression with its word and character TF-IDF vectorizers."""

    vectorizers: dict[str, TfidfVectorizer]
    weight: np.ndarray
    bias: float

    def predict_log_odds(self, texts: Sequence[str]) -> np.ndarray:
        """Return the log-odds that each of `texts` is in the positive class, BLOCK."""
        return np.asarray(_vectorize_texts(self.vectorizers, texts) @ self.weight + self.bias)

    def to_arrays(self) -> Arrays:
        """Return the weights, term hashes and IDF values as arrays that can be saved."""
        arrays = {"weight": self.weight, "bias": np.array([self.bias])}
        for kind, vectorizer in self.vectorizers.items():
            hashes = sorted(vectorizer.vocabulary_, key=vectorizer.vocabulary_.get)
            arrays |= {f"{kind}.hashes": np.array(hashes), f"{kind}.idf": vectorizer.idf_}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "TfidfClassifier":
        """Rebuild a classifier from the `arrays` that `to_arrays` returns."""
        vectorizers = {
            kind: _create_vectorizer(kind, arrays[f"{kind}.hashes"].tolist()) for kind in _ANALYZER_OPTIONS
        }
        for kind, vectorizer in vectorizers.items():
            vectorizer.idf_ = arrays[f"{kind}.idf"]
        return cls(vectorizers, arrays["weight"], float(arrays["bias"][0]))


def list_texts(split: Arrays) -> list[str]:
    """Return the `text` column of `split` as Python strings."""
    return [str(text) for text in split["text"]]


def fit_classifiers(train: Arrays, inverse_penalties: Sequence[float]) -> dict[float, TfidfClassifier]:
    """Fit a class-balanced classifier on `train` for each C in `inverse_penalties`, and return them by C."""
    texts = list_texts(train)
    vectorizers = {kind: _create_vectorizer(kind).fit(texts) for kind in _ANALYZER_OPTIONS}
    features, classifiers = _vectorize_texts(vectorizers, texts), {}
    for c in inverse_penalties:
        regression = LogisticRegression(alpha=1 / c, class_weight="balanced", tol=1e-8, max_iter=10_000)
        with threadpool_limits(1):  # The vectors are short, so BLAS threads would only wait for each other.
            regression.fit(features, train["label"])
        classifiers[c] = TfidfClassifier(vectorizers, regression.coef_[0], float(regression.intercept_[0]))
    return classifiers


def compute_log_loss(model: TfidfClassifier, split: Arrays) -> float:
    """Return the mean cross-entropy of `model` on the messages and labels of `split`."""
    return float(log_loss(split["label"], expit(model.predict_log_odds(list_texts(split))), labels=[0, 1]))


def record_tfidf_outcome(job: Job, split_name: str, model: TfidfClassifier) -> None:
    """Classify the split `split_name` with `model`, and record the predictions and log-odds on `job`."""
    split = job.split(split_name)
    gap = model.predict_log_odds(list_texts(split))
    job.policy_outcome(
        NAME,
        split_name,
        labels=split["label"],
        predictions=(gap > 0).astype(np.int64),
        cost=0.0,  # It runs none of the model's blocks.
        extra={"id": split["id"], "logit_gap": gap},
    )


def fit(job: Job) -> None:
    """Fit a TF-IDF logistic regression for each C in the job parameter `c`, and save the best.

    The best has the lowest cross-entropy on the split `tune`, and ties go to the lowest C. Its predictions on
    `tune` and `calibration` are recorded.
    """
    c_param = job.params["c"]
    grid = c_param if isinstance(c_param, list) else [c_param]
    if not grid or not all(type(c) in (int, float) and 0 < c < np.inf for c in grid):
        raise InputError(f"tfidf.c is {c_param!r}. Give numbers above zero, as in 0.1,1,10.")
    classifiers, tune = fit_classifiers(job.split("train"), sorted(grid)), job.split("tune")
    losses = {c: compute_log_loss(model, tune) for c, model in classifiers.items()}
    best = min(losses, key=losses.__getitem__)
    for c, loss in losses.items():
        job.trial({"c": c}, {"tune_ce": loss})
    job.policy(NAME, {"c": best})
    job.save(NAME, classifiers[best].to_arrays())
    for split in ("tune", "calibration"):
        record_tfidf_outcome(job, split, classifiers[best])
