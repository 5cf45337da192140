"""The settings of a sentence-transformers model. Each one is either applied or rejected."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jhash.errors import InputError, check_choice, check_count
from jhash.networks.pretrained import Pretrained

type Pooling = Callable[[Float[np.ndarray, "tokens d"]], Float[np.ndarray, " d"]]

_POOLINGS: dict[str, Pooling] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
}
# Before sentence-transformers 5, a config had one flag for each mode. This is their output order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_KEYS = {
    "do_lower_case",
    "max_seq_length",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    "transformer_task",
    "unpad_inputs",
}
_TEXT_MODALITY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# E5 (Wang et al. 2022) requires these prompts, and only its model card says so.
_E5_NAME = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?")
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}


class PoolingHead(NamedTuple):
    """Reduces token states to one vector: the concatenated `poolings`, optionally of unit norm."""

    poolings: list[Pooling]
    include_prompt: bool
    normalize: bool


def read_pooling_head(pretrained: Pretrained) -> PoolingHead:
    """Reads modules.json. Without it the head is mean pooling, as in sentence-transformers."""
    modules = pretrained.read_config("modules.json", optional=True)
    if not modules:
        return PoolingHead([_POOLINGS["mean"]], include_prompt=True, normalize=False)
    module_types = [module["type"].rpartition(".")[2] for module in modules]
    if module_types not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(
            f"{pretrained.name} has the sentence-transformers modules {module_types}; "
            "use a model with Transformer, Pooling and optionally Normalize"
        )
    modules[0].get_supported("path", "")
    config = pretrained.read_config(f"{modules[1].get_supported('path', '1_Pooling')}/config.json")
    flagged_modes = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = np.atleast_1d(config.get("pooling_mode") or flagged_modes or "mean").tolist()
    for mode in modes:
        check_choice(f"pooling_mode in {pretrained.name}:", mode, _POOLINGS)
    poolings = [_POOLINGS[mode] for mode in modes]
    return PoolingHead(poolings, config.get("include_prompt", True), "Normalize" in module_types)


def read_options(pretrained: Pretrained) -> dict[str, Any]:
    """Returns those of `query_prompt`, `document_prompt` and `truncate_dim` that are set.

    A saved spec overrides the config, so that queries are embedded as the saved features were.
    """
    if pretrained.saved_spec:
        options = pretrained.saved_spec.options
    else:
        config = pretrained.read_config("config_sentence_transformers.json", optional=True)
        prompts = {name: text for name, text in config.get_section("prompts").items() if text}
        if not prompts and _E5_NAME.fullmatch(Path(pretrained.name).name.lower()):
            prompts = _E5_PROMPTS

        def select_prompt(*names: str) -> str | None:
            candidates = (*names, config.get("default_prompt_name"))
            return next((prompts[name] for name in candidates if name in prompts), None)

        options = {
            "query_prompt": select_prompt("query"),
            "document_prompt": select_prompt("document", "passage", "corpus"),
            "truncate_dim": config.get("truncate_dim"),
        }
    options = {key: value for key, value in options.items() if value is not None}
    for key, value in options.items():
        if key == "truncate_dim":
            check_count(f"truncate_dim of {pretrained.name}", value)
        elif key not in ("query_prompt", "document_prompt") or not isinstance(value, str):
            raise InputError(f"{pretrained.name} has the invalid option {key}={value!r}")
    return options


def read_tokenizer_settings(pretrained: Pretrained, position_count: int) -> tuple[int, bool]:
    """Returns the maximum token count, at most `position_count`, and whether to lower-case."""
    config = pretrained.read_config("sentence_bert_config.json", optional=True)
    config.check_keys(_TRANSFORMER_KEYS)
    config.get_supported("transformer_task", "feature-extraction")
    config.get_supported("module_output_name", "token_embeddings")
    config.get_supported("modality_config", _TEXT_MODALITY)
    processing = config.get_section("processing_kwargs")
    processing.check_keys({"text"})
    text_processing = processing.get_section("text")
    text_processing.check_keys({"max_length", "padding", "truncation", "add_special_tokens"})
    text_processing.get_supported("truncation", True, "longest_first", "only_first")
    text_processing.get_supported("add_special_tokens", True)
    max_length = (
        text_processing.get("max_length")
        or config.get("max_seq_length")
        or pretrained.read_config("tokenizer_config.json", optional=True).get("model_max_length")
        or position_count
    )
    return int(min(max_length, position_count)), bool(config.get("do_lower_case"))
