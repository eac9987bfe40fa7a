"""Tune each kind of model with Optuna, keep the best one, and score it on the held-out patients."""

import pickle

import numpy as np
import optuna
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sealbook import Job
from sealbook.optuna import SealbookCallback


def features(visits: dict[str, NDArray]) -> NDArray:
    return np.column_stack([visits[name] for name in ("age", "pressure", "glucose")])


def build(trial: optuna.trial.BaseTrial, arm: str, seed: int) -> BaseEstimator:
    if arm == "logistic":
        inverse_penalty = trial.suggest_float("C", 1e-3, 1e2, log=True)
        return make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / inverse_penalty))
    return HistGradientBoostingClassifier(
        learning_rate=trial.suggest_float("learning_rate", 0.02, 0.5, log=True),
        max_depth=trial.suggest_int("max_depth", 1, 4),
        max_iter=30,
        random_state=seed,
    )


def search(job: Job) -> None:
    arm, seed = job.params["arm"], job.params["seed"]
    train = job.split("train")
    x, y = features(train), train["readmitted"]
    # The folds keep each patient's visits together, as the held-out split does.
    folds = list(GroupKFold(3).split(x, y, train["patient"]))

    def objective(trial: optuna.Trial) -> float:
        return cross_val_score(build(trial, arm, seed), x, y, cv=folds, scoring="roc_auc").mean()

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(objective, n_trials=job.params["trials"], callbacks=[SealbookCallback(job)])

    job.policy("best", study.best_params)
    job.file("model.pickle", pickle.dumps(build(study.best_trial, arm, seed).fit(x, y)))


def evaluate(job: Job) -> None:
    model = pickle.loads(job.input("search").file("model.pickle").read_bytes())
    job.scores("test", {"risk": model.predict_proba(features(job.split("test")))[:, 1]})
