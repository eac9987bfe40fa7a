"""The stages that extract features: each message's last-token hidden state at several decoder depths.

Each job reads only one split, so that the jobs' dependencies show which splits a later decision was based on.
"""

from collections.abc import Callable, Sequence

import numpy as np

from runners.earlyexit.backbone.decoder import Decoder
from runners.earlyexit.backbone.record import Backbone
from sealbook import CheckError, Job

_BATCH = 16


def compute_hidden_states_by_depth(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    depths: Sequence[int],
    progress: Callable[[float], None] = lambda _: None,
) -> np.ndarray:
    """Return the last token's hidden state for each of `prompts` after each number of blocks in `depths`.

    The result has the shape [depths, messages, width]. `progress` is called with the fraction completed.
    """
    batches = []
    for start in range(0, len(prompts), _BATCH):
        pack = decoder.embed_prompts(prompts[start : start + _BATCH])
        batches.append(np.stack([decoder.run_to_depth(pack, depth) for depth in depths]))
        progress(min(1.0, (start + _BATCH) / len(prompts)))
    return np.concatenate(batches, axis=1)


def extract(job: Job) -> None:
    """Run the language model on one split, and save its hidden states as the artifact `features`.

    The job parameter `split` names the split. The last token's hidden state is saved at each early-exit
    depth.
    """
    backbone = Backbone.from_job(job)
    prompt, decoder = backbone.load_decoder(job.device)
    split = job.split(job.params["split"])
    messages = [str(text) for text in split["text"]]
    prompts = [prompt.encode_message(message) for message in messages]
    exit_vectors = compute_hidden_states_by_depth(decoder, prompts, backbone.depths, job.progress)
    if not np.isfinite(exit_vectors).all():
        raise CheckError(f"{backbone.model} gave vectors that are not finite. Check its weights.")
    job.save(
        "features",
        {
            "id": split["id"],
            "label": split["label"],
            "depths": np.array(backbone.depths),
            "vectors": exit_vectors,
        },
    )
    job.log(
        {
            "truncated": sum(map(prompt.would_truncate, messages)),
            "mean_tokens": float(np.mean([len(tokens) for tokens in prompts])),
        }
    )
