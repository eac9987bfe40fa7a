"""A synthetic table of hospital visits. No patient is real, and the numbers say nothing about medicine."""

import numpy as np
from numpy.typing import NDArray


def load(patients: int = 600) -> dict[str, dict[str, NDArray]]:
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(patients), rng.integers(1, 6, patients))  # one to five visits each
    visits = len(patient)

    # No column holds a patient's frailty, so the visits of one patient are alike in a way that models miss.
    frailty = rng.normal(0, 0.8, patients)[patient]
    age = rng.uniform(30, 90, patients)[patient]
    pressure = rng.normal(130, 15, patients)[patient] + rng.normal(0, 8, visits)
    glucose = rng.lognormal(4.7, 0.25, visits)
    log_odds = -1.5 + 0.03 * (age - 60) + 0.5 * ((pressure - 130) / 17) ** 2 + (glucose > 140) + frailty
    readmitted = rng.random(visits) < 1 / (1 + np.exp(-log_odds))

    table = {
        "id": np.array([f"synthetic-visit-{i}" for i in range(visits)]),
        "patient": patient,
        "age": age,
        "pressure": pressure,
        "glucose": glucose,
        "readmitted": readmitted.astype(int),
    }
    is_test = patient >= patients * 2 // 3
    return {
        split: {name: column[rows] for name, column in table.items()}
        for split, rows in {"train": ~is_test, "test": is_test}.items()
    }
