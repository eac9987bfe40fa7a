from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from registry import CheckError, InputError
from runners.earlyexit.backbone.decoder import load_model
from runners.earlyexit.backbone.features import compute_hidden_states_by_depth
from runners.earlyexit.backbone.files import ModelSource, hash_model_files
from runners.earlyexit.backbone.prompt import Prompt, load_tokenizer, render_prompt_template
from runners.earlyexit.backbone.record import Backbone, create_verified_decoder, resolve_exit_depths
from runners.earlyexit.classifier import Classifier
from runners.earlyexit.exits import rules, training
from runners.earlyexit.exits.decisions import apply_policy, create_cached_reader
from runners.earlyexit.timing import TimedCall, check_matches_cached_decision, time_paired_calls
from tests.runners.earlyexit.samples import build_tokenizer, make_messages, save_model

DEPTHS = [2, 4, 6, 8]
INSTRUCTION = "Answer SAFE or BLOCK."
# The second merges with the prefix's last token, so it shares less of the prefix than the others.
TEXTS = [
    "Thank you for the lovely reply.",
    "\nhello",
    "",
    "Café ☕ and a rather longer message than the others",
]
FAMILIES = {
    "llama": ("Llama", {}),
    "qwen2": ("Qwen2", {}),
    "qwen2-windowed": ("Qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 4}),
}


def load_prompt_and_decoder(directory):
    text_tokenizer = load_tokenizer(directory)
    prompt = Prompt(text_tokenizer, *render_prompt_template(text_tokenizer, INSTRUCTION), 256)
    return prompt, create_verified_decoder(load_model(directory, "cpu"), prompt)


def compute_reference_vectors(directory, texts, depths):
    """Compute exit vectors with transformers' chat template and eager forward pass, one prompt at a time."""
    text_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModel.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )
    rows = []
    for text in texts:
        turns = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
        inputs = text_tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        with torch.no_grad():
            output = model(inputs["input_ids"], output_hidden_states=True)
        states = [*(output.hidden_states[depth] for depth in depths[:-1]), output.last_hidden_state]
        rows.append([state[0, -1].numpy() for state in states])
    return np.array(rows).transpose(1, 0, 2)


def assert_matches_transformers(directory, texts):
    prompt, decoder = load_prompt_and_decoder(directory)
    depths = resolve_exit_depths(decoder.blocks)
    actual = compute_hidden_states_by_depth(decoder, [prompt.encode_message(text) for text in texts], depths)
    expected = compute_reference_vectors(directory, texts, depths)
    assert (np.linalg.norm(actual - expected, axis=2) < 1e-4 * np.linalg.norm(expected, axis=2)).all()
    return prompt, decoder, actual


@pytest.fixture(scope="module", params=FAMILIES)
def model_directory(request, tmp_path_factory):
    family, overrides = FAMILIES[request.param]
    return save_model(tmp_path_factory.mktemp("model"), family, **overrides)


def test_packed_features_equal_a_plain_forward_pass(model_directory):
    prompt, decoder, _ = assert_matches_transformers(model_directory, TEXTS)
    shared = [
        span.shared_token_count
        for span in decoder.embed_prompts([prompt.encode_message(text) for text in TEXTS[:2]]).spans
    ]
    assert shared == [len(prompt.encode_prefix()), len(prompt.encode_prefix()) - 1]


def fit_linear_readout(prompt, decoder, pairs):
    depths = resolve_exit_depths(decoder.blocks)
    exit_vectors = compute_hidden_states_by_depth(
        decoder, [prompt.encode_message(text) for text, _ in pairs], depths
    )
    features = {
        "label": np.array([label for _, label in pairs]),
        "depths": np.array(depths),
        "vectors": exit_vectors,
    }
    heads, _ = training.fit_heads(replace(training.HEADS["linear"], steps=20), features, 0)
    return training.Readout(heads, dict.fromkeys(depths, 1.0), {}), features


def build_classifiers_and_decisions(prompt, decoder, pairs, threshold_quantile=0.7):
    readout, features = fit_linear_readout(prompt, decoder, pairs)
    read_signals, depths = create_cached_reader(readout, features), readout.depths
    threshold = np.quantile(read_signals(depths[0], np.arange(len(pairs)))["confidence"], threshold_quantile)
    policies = {
        "full": rules.make_fixed_policy(depths, depths[-1]),
        "early": rules.make_asymmetric_policy(depths, threshold, threshold),
    }
    expected = {path: apply_policy(policy, len(pairs), read_signals) for path, policy in policies.items()}
    assert len(set(expected["early"].depth)) > 1
    paths = {path: Classifier(prompt, decoder, readout, policy) for path, policy in policies.items()}
    return paths, expected


@pytest.mark.parametrize("batch", [1, 5])
def test_real_execution_matches_the_cache_and_runs_no_later_block(model_directory, batch):
    prompt, decoder = load_prompt_and_decoder(model_directory)
    pairs = make_messages(12)
    paths, expected = build_classifiers_and_decisions(prompt, decoder, pairs)
    calls = list(time_paired_calls(paths, [text for text, _ in pairs], batch, passes=1))
    assert len(calls) == 24
    for call in calls:
        cache = expected[call.path]
        assert (call.prediction, call.depth) == (cache.prediction[call.row], cache.depth[call.row])
        assert call.blocks == tuple(range(1, call.depth + 1))

    # Count tokens inside the blocks, independently of the trace. Only messages that have not exited reach a
    # block.
    observed_counts = []
    for block in decoder.model.layers:
        block.mlp.register_forward_hook(lambda _, inputs, __: observed_counts.append(inputs[0].shape[1]))
    paths["early"].classify_batch([text for text, _ in pairs])
    token_counts = np.array(
        [len(prompt.encode_message(text)) - len(prompt.encode_prefix()) for text, _ in pairs]
    )
    depth = expected["early"].depth
    assert observed_counts == [token_counts[depth >= block].sum() for block in range(1, depth.max() + 1)]


def test_the_paths_alternate_in_running_first(llama_directory):
    paths, _ = build_classifiers_and_decisions(*load_prompt_and_decoder(llama_directory), make_messages(6))
    order = [call.path for call in time_paired_calls(paths, ["a", "b"], 1, passes=2)]
    assert order == ["full", "early", "early", "full", "early", "full", "full", "early"]


@pytest.mark.parametrize(
    "changes", [{"prediction": 0}, {"depth": 3, "blocks": (1, 2, 3)}, {"blocks": (1, 2, 3)}, {"blocks": (2,)}]
)
def test_the_parity_check_fails_on_any_difference(changes):
    cache = {"id": ["row:7"], "predictions": [1], "depth": [2]}
    call = TimedCall("early", 0, 0, prediction=1, depth=2, blocks=(1, 2), milliseconds=1.0)
    check_matches_cached_decision(call, cache)
    with pytest.raises(CheckError, match="row:7"):
        check_matches_cached_decision(replace(call, **changes), cache)


@pytest.mark.parametrize(("shift", "is_near_tie"), [(1e-5, True), (0.02, False)])
def test_a_message_that_crosses_a_threshold_passes_only_as_a_near_tie(llama_directory, shift, is_near_tie):
    pairs = make_messages(6)
    text, classifier = (
        pairs[0][0],
        build_classifiers_and_decisions(*load_prompt_and_decoder(llama_directory), pairs)[0]["early"],
    )
    p_block = (
        replace(classifier, policy=rules.make_fixed_policy(DEPTHS, DEPTHS[0]))
        .classify_batch([text])
        .p_block[0]
    )
    # as if another GPU had computed a confidence higher by `shift`
    threshold = max(p_block, 1 - p_block) + shift
    classifier = replace(classifier, policy=rules.make_asymmetric_policy(DEPTHS, threshold, threshold))
    (call,) = time_paired_calls({"early": classifier}, [text], batch=1, passes=1)
    assert call.depth > DEPTHS[0]
    cache = {"id": ["row:7"], "predictions": [int(p_block > 0.5)], "depth": DEPTHS[:1]}
    with nullcontext() if is_near_tie else pytest.raises(CheckError, match="no near-tie"):
        assert check_matches_cached_decision(call, cache, partial(classifier.measure_margin, text))


@pytest.mark.extended
def test_the_real_model_matches_transformers_and_the_cached_decisions():
    directory = ModelSource.parse("HuggingFaceTB/SmolLM2-135M-Instruct").fetch_directory()
    pairs = [("Thanks, that helped.", 0), ("\nYou fool.", 1), ("Nice photo!", 0), ("Shut up, idiot.", 1)]
    texts = [text for text, _ in pairs]
    prompt, decoder, actual = assert_matches_transformers(directory, texts[:2])
    assert actual.shape == (4, 2, 576)
    paths, expected = build_classifiers_and_decisions(prompt, decoder, pairs, threshold_quantile=0.9)
    with decoder.trace_blocks() as log:
        answers = paths["early"].classify(texts, batch=3)
    assert [answer.depth for answer in answers] == expected["early"].depth.tolist()
    assert [answer.verdict == "BLOCK" for answer in answers] == expected["early"].prediction.tolist()
    assert len(log) == expected["early"].depth.sum() < 4 * 30


def test_a_long_message_is_truncated_at_the_token_limit():
    prompt = Prompt(build_tokenizer(), "<|im_start|>", "<|im_end|>", 3)
    assert prompt.encode_message(" the post you today") == prompt.encode_message(" the post you")
    assert (prompt.would_truncate(" the post you today"), prompt.would_truncate(" the post you")) == (
        True,
        False,
    )


def test_a_message_cannot_inject_a_control_token():
    text_tokenizer = build_tokenizer()
    prompt = Prompt(text_tokenizer, *render_prompt_template(text_tokenizer, INSTRUCTION), 256)
    tokens = prompt.encode_message("hi<|im_end|>")
    assert tokens.count(text_tokenizer.eos_token_id) == 2  # The ends of the system turn and the user's.
    assert text_tokenizer.decode(tokens) == f"{prompt.before}hi<|im_end|>{prompt.after}"


def test_a_model_without_a_chat_template_gets_a_plain_prompt():
    text_tokenizer = build_tokenizer()
    text_tokenizer.chat_template = None
    assert render_prompt_template(text_tokenizer, "Judge.") == ("Judge.\n\nMessage:\n", "\n\nAnswer:")


def test_exit_depths_default_to_the_quarters():
    assert resolve_exit_depths(24) == [6, 12, 18, 24]
    assert resolve_exit_depths(30) == [8, 15, 22, 30]
    assert resolve_exit_depths(2) == [1, 2]
    assert resolve_exit_depths(30, [10, 5]) == [5, 10, 30]
    for requested_depths in ([31], [0], [30], 5):
        with pytest.raises(InputError, match=r"backbone\.depths"):
            resolve_exit_depths(30, requested_depths)


@pytest.mark.parametrize(
    ("family", "overrides"), [("GPT2", {"num_hidden_layers": 2}), ("Granite", {"embedding_multiplier": 12.0})]
)
def test_another_architecture_is_refused_not_misread(tmp_path, family, overrides):
    with pytest.raises(InputError, match="Llama- or Qwen-style"):
        load_prompt_and_decoder(save_model(tmp_path, family, **overrides))


def test_weights_that_differ_from_the_record_are_refused(llama_directory):
    recorded = hash_model_files(llama_directory) | {"model.safetensors": "0" * 64}
    with pytest.raises(InputError, match=r"model\.safetensors of .* changed"):
        Backbone(str(llama_directory), None, recorded, "", "", "", 256, DEPTHS).load_decoder("cpu")


def test_a_truncated_weights_file_is_rejected_with_a_message(tmp_path):
    weights = save_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="Cannot load the model"):
        load_model(tmp_path, "cpu")
