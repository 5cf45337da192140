import json
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, errors
from safetensors.numpy import load_file, save_file

from jhash import InputError
from jhash.data.encoder_spec import describe_spec, get_paired_spec, is_same_encoder
from jhash.encoders import DEFAULT_TEXT_ENCODER, load_encoder


def test_directory_spec_loads_from_any_working_directory(tiny_bert, monkeypatch):
    monkeypatch.chdir(tiny_bert.parent)
    encoder = load_encoder(tiny_bert.name)
    monkeypatch.chdir(tiny_bert)
    np.testing.assert_array_equal(load_encoder(encoder.spec)(["cat"]), encoder(["cat"]))


def test_cached_model_loads_without_request(load_hub_encoder, monkeypatch):
    spec = load_hub_encoder(DEFAULT_TEXT_ENCODER).spec
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *args, **_: pytest.fail(str(args))
    )
    assert load_encoder(spec).spec == spec


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{", "not an encoder spec"),
        ('{"name": 3}', "not an encoder spec"),
        ('{"name": "pixels", "class": "a.B"}', "not an encoder spec"),
        ('{"name": "bag-of-words", "vocabulary": [1]}', "not an encoder spec"),
        ("bag-of-words", "no words to choose from"),
        ("pixels:0", "integer from 1"),
        ("pixels:big", "integer from 1"),
        ("/no/such/directory", "neither a directory nor a model"),
        ("", "neither a directory nor a model"),
    ],
)
def test_load_encoder_rejects_invalid_name(name, message):
    with pytest.raises(InputError, match=message):
        load_encoder(name)


@pytest.mark.parametrize(
    ("filename", "contents", "message"),
    [
        ("config.json", '{"model_type": "t5"}', "architecture 't5'"),
        ("config.json", '{"architecture": "resnet50d"}', "architecture 'resnet50d'"),
        ("config.json", '{"model_type": "bert", "hidden_act": "relu"}', "hidden_act='relu'"),
        ("config.json", '{"model_type": "bert"}', "lacks 'num_attention_heads'"),
        ("config.json", "<html>", "is not JSON"),
        ("modules.json", '[{"type": "a.Transformer"}, {"type": "a.Dense"}]', "'Dense'"),
        ("1_Pooling/config.json", '{"pooling_mode_lasttoken": true}', "'lasttoken'"),
        ("config.json", '{"model_type": "bert", "is_decoder": true}', "is_decoder=True"),
        ("config_sentence_transformers.json", '{"truncate_dim": 0}', "truncate_dim"),
        ("sentence_bert_config.json", '{"query_length": 32}', "query_length=32"),
        ("sentence_bert_config.json", '{"processing_kwargs": {"common": {"a": 1}}}', "common="),
        ("tokenizer_config.json", '{"split_special_tokens": true}', "split_special_tokens"),
        ("model.safetensors", "truncated", "is corrupt"),
        ("tokenizer.json", "{}", "is corrupt"),
    ],
)
def test_load_encoder_rejects_unsupported_or_corrupt_model(tiny_bert, filename, contents, message):
    (tiny_bert / filename).write_text(contents)
    with pytest.raises(InputError, match=message):
        load_encoder(tiny_bert)


def test_pickled_weights_are_not_read(tiny_bert):
    (tiny_bert / "model.safetensors").rename(tiny_bert / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        load_encoder(tiny_bert)


def test_load_encoder_names_missing_tensor(tiny_bert):
    tensors = load_file(tiny_bert / "model.safetensors")
    del tensors["embeddings.LayerNorm.bias"]
    save_file(tensors, tiny_bert / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 'embeddings\.LayerNorm\.bias'"):
        load_encoder(tiny_bert)


def test_load_encoder_gives_install_command_without_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "huggingface_hub", "safetensors", "tokenizers"]))
from jhash.data.encoder_spec import describe_spec, get_paired_spec, is_same_encoder
from jhash.encoders import *
assert load_encoder("bag-of-words", corpus=["sky"])(["sky"]) == 1
load_encoder("facebook/dinov2-small")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.strip().endswith('pip install "jhash[encoders]"')


def modify_weights(directory):
    tensors = load_file(directory / "model.safetensors")
    tensors["embeddings.LayerNorm.bias"] += 1
    save_file(tensors, directory / "model.safetensors")


def modify_pooling(directory):
    (directory / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')


@pytest.mark.parametrize("modify_model", [modify_weights, modify_pooling])
def test_spec_rejects_modified_model_but_version_1_spec_loads(tiny_bert, modify_model):
    old_spec, version_1_spec = load_encoder(tiny_bert).spec, json.dumps({"name": str(tiny_bert)})
    modify_model(tiny_bert)
    with pytest.raises(InputError, match="checksum"):
        load_encoder(old_spec)
    new_spec = load_encoder(version_1_spec).spec
    assert is_same_encoder(version_1_spec, new_spec) and not is_same_encoder(old_spec, new_spec)
    assert describe_spec(old_spec) != describe_spec(new_spec)


def test_spec_loads_recorded_revision_after_main_branch_moves(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def download_file(name, filename, revision):
        raise huggingface_hub.errors.RevisionNotFoundError("404", response=mock.Mock(headers={}))

    def publish_revision(revision):
        shutil.copytree(tiny_bert, repository / "snapshots" / revision)
        (repository / "refs/main").write_text(revision)
        return load_encoder("owner/model")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    old_encoder = publish_revision("a" * 40)
    assert is_same_encoder(old_encoder.spec, publish_revision("b" * 40).spec)
    modify_weights(tiny_bert)
    assert not is_same_encoder(old_encoder.spec, publish_revision("c" * 40).spec)
    np.testing.assert_array_equal(load_encoder(old_encoder.spec)(["cat"]), old_encoder(["cat"]))
    shutil.rmtree(repository / "snapshots" / ("a" * 40))
    with pytest.raises(InputError, match="at revision aaaa"):
        load_encoder(old_encoder.spec)


def test_spec_matches_same_files_in_moved_directory(tiny_bert):
    spec = load_encoder(tiny_bert).spec
    assert is_same_encoder(spec, load_encoder(tiny_bert.rename(tiny_bert.with_name("moved"))).spec)


@pytest.mark.parametrize(
    "changes", [{"name": "b"}, {"view": "text"}, {"options": {"k": 1}}, {"vocabulary": ["sky"]}]
)
def test_specs_with_different_field_do_not_match(changes):
    spec = {"name": "a", "view": "image"}
    assert not is_same_encoder(json.dumps(spec), json.dumps(spec | changes))


def test_paired_spec_swaps_view_of_joint_model_only():
    spec = {"name": "a", "view": "image", "sha256": "0"}
    assert json.loads(get_paired_spec(json.dumps(spec))) == spec | {"view": "text"}
    assert get_paired_spec('{"name": "a"}') is None


@pytest.mark.parametrize(("configured", "expected"), [(10, 10), (10**9, 2_000_000)])
def test_hub_timeout_is_limited_to_range_of_poll(monkeypatch, configured, expected):
    timeouts = set()

    def download_file(name, filename, revision):
        timeouts.add(constants.HF_HUB_ETAG_TIMEOUT)
        raise errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", configured)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    with pytest.raises(InputError, match="cannot download"):
        load_encoder("owner/uncached-model")
    assert timeouts == {expected}
