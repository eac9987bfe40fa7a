from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

from registry import InputError
from runners.earlyexit.backbone.decoder import Decoder, load_model
from runners.earlyexit.backbone.features import compute_hidden_states_by_depth
from runners.earlyexit.backbone.prompt import Prompt, load_tokenizer, render_prompt_template
from runners.earlyexit.baselines import evaluation, own_answer, tfidf
from tests.runners.earlyexit.samples import make_messages, save_model

TEXTS = [text for text, _ in make_messages(6)]


def make_prompt(tokenizer):
    return Prompt(tokenizer, *render_prompt_template(tokenizer, "Answer SAFE or BLOCK."), 64)


@pytest.mark.parametrize(("family", "tied"), [("Llama", False), ("Qwen2", True)])
def test_the_answer_baseline_from_features_matches_the_full_models_logits(tmp_path, family, tied):
    directory = save_model(tmp_path, family, tie_word_embeddings=tied, num_hidden_layers=2)
    prompt = make_prompt(load_tokenizer(directory))
    safe, block = (prompt.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("SAFE", "BLOCK"))
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    with torch.inference_mode():
        logits = np.array(
            [model(torch.tensor([prompt.encode_message(t)])).logits[0, -1].numpy() for t in TEXTS]
        )

    decoder = Decoder(load_model(directory, "cpu"), prompt.encode_prefix())
    features = {
        "vectors": compute_hidden_states_by_depth(
            decoder, [prompt.encode_message(text) for text in TEXTS], [1, 2]
        )
    }
    head = own_answer.load_language_head(directory, own_answer.find_first_tokens(prompt, ["SAFE", "BLOCK"]))
    assert own_answer.compute_logit_difference(head, features) == pytest.approx(
        logits[:, block] - logits[:, safe], abs=1e-4
    )


def test_without_a_chat_template_the_answer_follows_a_space(llama_directory):
    tokenizer = load_tokenizer(llama_directory)
    tokenizer.chat_template = None
    tokens = own_answer.find_first_tokens(make_prompt(tokenizer), ["kind", "nasty"])
    assert [tokenizer.decode([token]) for token in tokens] == [" kind", " nasty"]


@pytest.mark.parametrize(("words", "cause"), [(["SAFE", "SPAM"], "same token"), (["\nA", "B"], "merges")])
def test_words_that_one_token_cannot_tell_apart_give_no_answer(llama_directory, words, cause):
    with pytest.raises(own_answer.BaselineUnavailableError, match=cause):
        own_answer.find_first_tokens(make_prompt(load_tokenizer(llama_directory)), words)


def test_a_missing_language_head_is_not_replaced_by_a_random_one(llama_directory, tmp_path):
    load_model(llama_directory, "cpu").save_pretrained(tmp_path)
    with pytest.raises(own_answer.BaselineUnavailableError, match="without its language head"):
        own_answer.load_language_head(tmp_path, [5, 6])


def make_split(pairs):
    return {"text": np.array([t for t, _ in pairs], dtype=object), "label": np.array([y for _, y in pairs])}


def fit_reference_pipeline(train, c):
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    classifier = LogisticRegression(alpha=1 / c, class_weight="balanced", tol=1e-8, max_iter=10_000)
    return make_pipeline(make_union(words, characters), classifier).fit(train["text"], train["label"])


def test_the_stored_tfidf_matches_the_scikit_learn_pipeline_and_contains_no_text():
    train = make_split(make_messages(60) + make_messages(60, seed=2)[::2])
    unseen = [text for text, _ in make_messages(20, seed=1)] + ["", "Völlig NEU 🙂", "AWFUL!!"]
    stored = tfidf.fit_classifiers(train, [10])[10].to_arrays()
    expected = fit_reference_pipeline(train, 10).decision_function(unseen)
    assert tfidf.TfidfClassifier.from_arrays(stored).predict_log_odds(unseen) == pytest.approx(
        expected, abs=1e-4
    )
    assert {array.dtype.kind for array in stored.values()} == {"i", "f"}


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize(
    ("c", "expected"),
    [(0.1, [0.081308, -0.024796, 0.03813, -0.017366]), (10, [1.222068, -0.243282, 0.691304, -0.11689])],
)
def test_tfidf_has_the_coefficients_of_release_0_2_0(c, expected):
    """`expected` has three weights and the bias from `LogisticRegression(C=c)` in scikit-learn 1.9.1."""
    model = tfidf.fit_classifiers(make_split([("a b", 0), ("a", 0), ("a a", 0), ("b", 1), ("b b", 1)]), [c])[
        c
    ]
    assert [*model.weight[:3], model.bias] == pytest.approx(expected, abs=1e-6)


def test_messages_of_only_symbols_can_be_learned():
    model = tfidf.fit_classifiers(make_split([("🙂", 0), ("🙂 🙂", 0), ("🤬", 1), ("🤬!", 1)]), [1])[1]
    assert (model.predict_log_odds(["🙂", "🤬"]) > 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("stage", "params", "parameter_name"),
    [
        (tfidf.fit, {"c": [1, 0]}, "tfidf.c"),
        (tfidf.fit, {"c": "strong"}, "tfidf.c"),
        (tfidf.fit, {"c": []}, "tfidf.c"),
        (own_answer.prepare, {"words": "SAFE"}, "own_answer.words"),
        (own_answer.prepare, {"words": ["SAFE", ""]}, "own_answer.words"),
        (evaluation.time_tfidf, {"batch": 0}, "tfidf_timing.batch"),
    ],
)
def test_a_bad_parameter_is_named(stage, params, parameter_name):
    with pytest.raises(InputError, match=parameter_name):
        stage(SimpleNamespace(params=params))
