"""The stages that evaluate the baseline classifiers on the test split, and time the TF-IDF baseline."""

import time

from runners.earlyexit.baselines import own_answer, tfidf
from runners.earlyexit.exits.readout import NumpyMlp
from sealbook import InputError, Job


def _load_tfidf(job: Job) -> tfidf.TfidfClassifier:
    return tfidf.TfidfClassifier.from_arrays(job.input("tfidf").load(tfidf.NAME))


def evaluate(job: Job) -> None:
    """Classify the test split with the baseline classifiers, and record their predictions on `job`.

    One baseline is a logistic regression on TF-IDF features. The other compares the language model's logits
    for two answer words, and is skipped if the stage `own_answer` could not build it.
    """
    tfidf.record_tfidf_outcome(job, "test", _load_tfidf(job))
    answer_input, name = job.input("own_answer"), own_answer.NAME
    if name in answer_input.saved:
        own_answer.record_next_token_predictions(
            job, "test", NumpyMlp.from_arrays(answer_input.load(name), name)
        )


def time_tfidf(job: Job) -> None:
    """Time the TF-IDF classifier on the test split, at each batch size in the job parameter `batch`.

    The study's other baseline, which uses the language model's next-token logits, is not timed here. It costs
    a pass through all decoder blocks, and the stage `timing` already measures that.
    """
    batch_param = job.params["batch"]
    batches = batch_param if isinstance(batch_param, list) else [batch_param]
    if not all(type(batch) is int and batch > 0 for batch in batches):
        raise InputError(f"tfidf_timing.batch is {batch_param!r}. Give whole numbers above zero.")
    model, texts = _load_tfidf(job), tfidf.list_texts(job.split("test"))
    passes = job.input("nominate").policies["timed"]["passes"]
    for batch in dict.fromkeys(batches):
        model.predict_log_odds(texts[:batch])  # Warm-up.
        seconds = []
        for _ in range(passes):
            start_time = time.perf_counter()
            for start in range(0, len(texts), batch):
                model.predict_log_odds(texts[start : start + batch])
            seconds.append(time.perf_counter() - start_time)
        job.timing(tfidf.NAME, seconds, items=len(texts), labels={"batch": batch, "baseline": tfidf.NAME})
