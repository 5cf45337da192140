import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special, stats

from jhash import InputError, load_dataset
from jhash.encoders import DEFAULT_TEXT_ENCODER, encode_queries, load_encoder
from jhash.encoders.sentences import pack_sequences

TEXTS = {
    "red cat": [1, 3, 5, 2],
    "": [1, 2],
    "blue sea lion unknown": [1, 4, 7, 8, 0, 2],
    "dog " * 150: [1, *[6] * 98, 2],
}


def compute_reference_states(directory, tokens):
    """Returns the BERT states of one text, computed head by head in float64."""
    tensors = {k: x.astype(float) for k, x in load_file(directory / "model.safetensors").items()}

    def apply_dense(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def apply_norm(x, name):
        name += ".LayerNorm"
        return stats.zscore(x, axis=1) * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["embeddings.word_embeddings.weight"][tokens]
    x += tensors["embeddings.position_embeddings.weight"][: len(tokens)]
    x = apply_norm(x + tensors["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for prefix in ("encoder.layer.0", "encoder.layer.1"):
        parts = [
            apply_dense(x, f"{prefix}.attention.self.{part}") for part in ("query", "key", "value")
        ]
        heads = np.split(np.stack(parts), 2, axis=2)
        y = np.hstack([special.softmax(q @ k.T / 2, axis=1) @ v for q, k, v in heads])
        x = apply_norm(
            x + apply_dense(y, f"{prefix}.attention.output.dense"), f"{prefix}.attention.output"
        )
        y = apply_dense(x, f"{prefix}.intermediate.dense")
        x = apply_norm(
            x + apply_dense(y * special.ndtr(y), f"{prefix}.output.dense"), f"{prefix}.output"
        )
    return x


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.mean(0) * np.sqrt(len(x))),
        ({"pooling_mode": ["max", "cls"]}, lambda x: np.r_[x.max(0), x[0]]),
    ],
)
def test_packed_texts_match_float64_numpy_on_single_texts(tiny_bert, pooling, pool):
    (tiny_bert / "1_Pooling/config.json").write_text(json.dumps(pooling))
    expected = [pool(compute_reference_states(tiny_bert, tokens)) for tokens in TEXTS.values()]
    np.testing.assert_allclose(load_encoder(tiny_bert)(list(TEXTS)), expected, atol=5e-4)


def test_normalize_module_lower_case_and_model_max_length_are_applied(tiny_bert):
    modules = [{"type": kind} for kind in ("a.Transformer", "a.Pooling", "a.Normalize")]
    (tiny_bert / "modules.json").write_text(json.dumps(modules))
    (tiny_bert / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    (tiny_bert / "tokenizer_config.json").write_text('{"model_max_length": 4}')
    expected = compute_reference_states(tiny_bert, [1, 3, 5, 2]).mean(axis=0)
    features = load_encoder(tiny_bert)(["RED Cat sea"])
    np.testing.assert_allclose(features[0], expected / np.linalg.norm(expected), atol=1e-4)


def test_bfloat16_weights_load(tiny_bert):
    path = tiny_bert / "model.safetensors"
    save_file({key: x.astype(jnp.bfloat16) for key, x in load_file(path).items()}, path)
    expected = compute_reference_states(tiny_bert, [1, 3, 5, 2]).mean(axis=0)
    np.testing.assert_allclose(load_encoder(tiny_bert)(["red cat"])[0], expected, atol=5e-4)


def test_minilm_matches_bundled_pytorch_features(load_hub_encoder):
    emoji = load_dataset()
    features = load_hub_encoder(DEFAULT_TEXT_ENCODER)(emoji.captions[::20])
    # The bundled features are stored as float16.
    np.testing.assert_allclose(features, emoji.views["text"][::20], atol=2e-4)


def test_pack_sequences_stores_each_text_once_with_few_shapes_and_little_padding():
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 5000).astype(int).clip(2, 256)
    batches = pack_sequences(lengths.tolist())
    stored_lengths = np.zeros_like(lengths)
    for shape, token_spans in batches:
        use_counts = np.zeros(shape, int)
        for index, row, columns in token_spans:
            use_counts[row, columns] += 1
            stored_lengths[index] += use_counts[row, columns].size
        assert use_counts.max() == 1
    np.testing.assert_array_equal(stored_lengths, lengths)
    assert len({shape for shape, _ in batches}) <= 3
    assert lengths.sum() > 0.85 * sum(np.prod(shape) for shape, _ in batches)


def test_bag_of_words_selects_words_by_document_frequency():
    corpus = ["sea sea sea sea", "Sky, sun", "sky|SUN", "sky café"]
    encoder = load_encoder("bag-of-words:3", corpus=corpus)
    assert encoder.vocabulary == ["sky", "sun", "café"]
    features = load_encoder(encoder.spec)(["sun sun!", "Cafe\u0301 sky sea"])
    assert features.tolist() == [[0, 1, 0], [1, 0, 1]]


def test_bag_of_words_does_not_split_words_at_vowel_marks():
    assert load_encoder("bag-of-words", corpus=["हिन्दी"]).vocabulary == ["हिन्दी"]


def test_bag_of_words_warns_of_texts_without_vocabulary_words():
    with pytest.warns(UserWarning, match="1 of 2 texts have no word"):
        load_encoder("bag-of-words", corpus=["sky"])(["sky", "zebra"])


def test_sentence_encoder_accepts_empty_list_and_rejects_non_texts(tiny_bert):
    encoder = load_encoder(tiny_bert)
    assert encoder([]).shape == (0, 8)
    with pytest.raises(InputError, match="pass a list"):
        encoder("red cat")
    with pytest.raises(InputError, match=r"items\[1\] has type float"):
        encoder(["red", np.nan])


@pytest.mark.parametrize(
    ("filename", "config", "tokens", "width"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 3}, [1, 3, 5, 6, 2], 3),
        (
            "config_sentence_transformers.json",
            {"prompts": {"task": "sea "}, "default_prompt_name": "task"},
            [1, 7, 3, 5, 6, 2],
            8,
        ),
        (
            "sentence_bert_config.json",
            {"max_seq_length": 100, "processing_kwargs": {"text": {"max_length": 3}}},
            [1, 3, 2],
            8,
        ),
    ],
)
def test_config_setting_is_applied(tiny_bert, filename, config, tokens, width):
    (tiny_bert / filename).write_text(json.dumps(config))
    expected = compute_reference_states(tiny_bert, tokens).mean(axis=0)[:width]
    encoder = load_encoder(load_encoder(tiny_bert).spec)
    np.testing.assert_allclose(encoder(["red cat dog"])[0], expected, atol=5e-4)


def test_tokenizer_config_overrides_tokenizer_json(tiny_bert):
    definition = json.loads((tiny_bert / "tokenizer.json").read_text())
    fields = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], False)
    definition["normalizer"] = {"type": "BertNormalizer", "strip_accents": None, **fields}
    (tiny_bert / "tokenizer.json").write_text(json.dumps(definition))
    (tiny_bert / "sentence_bert_config.json").unlink()
    config = {"do_lower_case": True, "truncation_side": "left", "model_max_length": 4}
    (tiny_bert / "tokenizer_config.json").write_text(json.dumps(config))
    expected = compute_reference_states(tiny_bert, [1, 5, 6, 2]).mean(axis=0)
    np.testing.assert_allclose(load_encoder(tiny_bert)(["Red CAT Dog"])[0], expected, atol=5e-4)


@pytest.mark.parametrize(("include_prompt", "first_token"), [(True, 0), (False, 2)])
def test_queries_and_documents_get_their_prompts(tiny_bert, include_prompt, first_token):
    prompts = {"prompts": {"query": "red ", "document": "blue "}}
    (tiny_bert / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (tiny_bert / "1_Pooling/config.json").write_text(json.dumps({"include_prompt": include_prompt}))
    query, document = (
        compute_reference_states(tiny_bert, [1, prompt, 5, 2])[first_token:].mean(axis=0)
        for prompt in (3, 4)
    )
    encoder = load_encoder(tiny_bert)
    np.testing.assert_allclose(encode_queries(encoder, ["cat"]), [query], atol=5e-4)
    np.testing.assert_allclose(encoder(["cat"]), [document], atol=5e-4)


def test_e5_gets_prompts_by_name_but_not_from_spec_without_options(tiny_bert):
    expected = load_encoder(tiny_bert)(["query: cat", "cat"])
    directory = tiny_bert.rename(tiny_bert.with_name("e5-small-v2"))
    names = (directory, json.dumps({"name": str(directory)}))
    actual = [encode_queries(load_encoder(name), ["cat"])[0] for name in names]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_checkpoint_with_prefix_legacy_keys_and_no_modules_loads(tiny_bert):
    expected = load_encoder(tiny_bert)(["red cat"])
    tensors = {"cls.predictions.bias": np.zeros(9, np.float32)}
    for key, tensor in load_file(tiny_bert / "model.safetensors").items():
        key = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{key}"] = tensor
    save_file(tensors, tiny_bert / "model.safetensors")
    (tiny_bert / "modules.json").unlink()
    np.testing.assert_array_equal(load_encoder(tiny_bert)(["red cat"]), expected)


def test_text_that_starts_with_a_prompt_gets_no_second_prompt(tiny_bert):
    expected = load_encoder(tiny_bert)(["red: cat", "blue: red cat"])
    prompts = {"prompts": {"query": "red: ", "document": "blue: "}}
    (tiny_bert / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    actual = load_encoder(tiny_bert)(["red: cat", "red cat"])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
