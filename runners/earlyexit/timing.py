"""The `timing` stage, which times the language model with and without early exit.

It also checks that the model's decisions equal those computed earlier from stored hidden states.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from runners.earlyexit.backbone.record import Backbone
from runners.earlyexit.classifier import Classifier
from runners.earlyexit.exits.readout import Readout
from sealbook import Arrays, CheckError, InputError, Job

# Different devices round differently in every block, which can move a probability by up to this much.
NEAR_TIE = 1e-3


@dataclass(frozen=True)
class TimedCall:
    """One timed classification of one message.

    Attributes:
        path: "early" with early exit, or "full" with all decoder blocks.
        repeat: The index of the pass over the messages.
        row: The message's index in its split.
        depth: The decoder block after which the message was classified.
        blocks: The numbers of the decoder blocks that actually ran for it.
        milliseconds: Its batch's duration, divided by the number of messages in the batch.
    """

    path: str
    repeat: int
    row: int
    prediction: int
    depth: int
    blocks: tuple[int, ...]
    milliseconds: float


def time_paired_calls(
    paths: Mapping[str, Classifier], messages: Sequence[str], batch: int, passes: int
) -> Iterator[TimedCall]:
    """Time each classifier in `paths` on `messages`, and yield one result per message, classifier and pass.

    Each batch runs on all classifiers back to back, so that a temporary slowdown affects them equally.

    Args:
        paths: The classifiers to compare, by name.
        batch: The batch size.
        passes: How many times to classify all messages.
    """
    for classifier in paths.values():
        classifier.classify_batch(messages[:batch])  # Warm-up.
    for repeat in range(passes):
        for position, start in enumerate(range(0, len(messages), batch)):
            chunk = messages[start : start + batch]
            for path in list(paths)[:: -1 if (position + repeat) % 2 else 1]:
                with paths[path].decoder.trace_blocks() as log:
                    # Decisions are read back to the CPU, so the device is idle at both timer readings.
                    start_time = time.perf_counter()
                    decisions = paths[path].classify_batch(chunk)
                    milliseconds_per_message = 1000 * (time.perf_counter() - start_time) / len(chunk)
                for i in range(len(chunk)):
                    blocks = tuple(block for row, block in log if row == i)
                    yield TimedCall(
                        path,
                        repeat,
                        start + i,
                        int(decisions.prediction[i]),
                        int(decisions.depth[i]),
                        blocks,
                        milliseconds_per_message,
                    )


def check_matches_cached_decision(
    call: TimedCall, cached: Arrays, margin_at: Callable[[int], float] = lambda _: math.inf
) -> bool:
    """Check that a live classification agrees with the one computed earlier from stored hidden states.

    Both the predicted class and the number of decoder blocks that ran are compared.

    Args:
        call: The result of running the language model on one message.
        cached: The earlier results for all messages.
        margin_at: Takes a decoder depth, and returns the smallest change in probability that could alter the
            message's result there.

    Returns:
        False if the results are equal. True if they differ, but the margin is at most `NEAR_TIE`.

    Raises:
        CheckError: The results differ at a larger margin, or the blocks that ran are not exactly 1 to
            `call.depth`.
    """
    subject = f"Message {cached['id'][call.row]} on the {call.path} path"
    prediction, depth = cached["predictions"][call.row], cached["depth"][call.row]
    differs = bool((call.prediction, call.depth) != (prediction, depth))
    if differs and not margin_at(min(call.depth, int(depth))) <= NEAR_TIE:
        mismatch = f"gave {call.prediction} at depth {call.depth}, but its cached features gave {prediction}"
        advice = "and it is no near-tie. Time it with the libraries that extracted them."
        raise CheckError(
            f"{subject} {mismatch} at depth {depth}, {advice}",
            without_values=f"A message on the {call.path} path disagrees with its cached features, {advice}",
        )
    if call.blocks != tuple(range(1, call.depth + 1)):
        raise CheckError(
            f"{subject} left at depth {call.depth}, but ran the blocks {list(call.blocks)}.",
            without_values=f"A message on the {call.path} path ran other blocks than those up to its exit.",
        )
    return differs


def _build_timed_call_columns(calls: Sequence[TimedCall], split: Arrays) -> Arrays:
    records = [asdict(call) | {"blocks": " ".join(map(str, call.blocks))} for call in calls]
    columns = {name: np.array([record[name] for record in records]) for name in records[0]}
    rows = columns.pop("row")
    return columns | {"id": split["id"][rows], "label": split["label"][rows]}


def measure(job: Job) -> None:
    """Time the language model on the test split with and without early exit, and record the timings.

    The stage `nominate` chose the rule that decides when to exit. Each message's predicted class and exit
    depth are checked against those that the stage `evaluate` computed from stored hidden states.
    """
    nominee = job.input("nominate").policies["timed"]
    head, batch, passes = nominee["head"], job.params["batch"], nominee["passes"]
    if type(batch) is not int or batch < 1:
        raise InputError(f"timing.batch is {batch!r}. Give whole numbers above zero.")
    heads, evaluation = (
        next(candidate for candidate in job.inputs(stage) if candidate.params["arm"] == head)
        for stage in ("heads", "evaluate")
    )
    readout = Readout.from_arrays(heads.weights("final"))
    prompt, decoder = Backbone.from_job(job).load_decoder(job.device)
    names = {"full": "full", "early": nominee["policy"]}
    paths = {path: Classifier(prompt, decoder, readout, nominee[path]) for path in names}
    cached = {path: evaluation.policy_arrays(name, "test") for path, name in names.items()}
    split = job.split("test")
    messages = [str(text) for text in split["text"]]

    calls, near_ties = [], set()
    for call in time_paired_calls(paths, messages, batch, passes):
        if check_matches_cached_decision(
            call, cached[call.path], partial(paths[call.path].measure_margin, messages[call.row])
        ):
            near_ties.add(call.row)
        calls.append(call)
        job.progress(len(calls) / (2 * passes * len(messages)))

    columns = _build_timed_call_columns(calls, split)
    job.save("calls", columns)
    job.log({"near_ties": len(near_ties)})
    for path, name in names.items():
        on_path = columns["path"] == path
        seconds = np.bincount(columns["repeat"][on_path], columns["milliseconds"][on_path]) / 1000
        job.timing(
            name, seconds.tolist(), items=len(messages), labels={"batch": batch, "path": path}, arm=head
        )
