"""A model's tokenizer.json, with the overrides that transformers applies to it."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jhash.errors import InputError, require_extra
from jhash.networks.pretrained import Pretrained

_TEXTS_PER_CALL = 4096
# For these classes, tokenizer_config.json overrides the fields of tokenizer.json's BertNormalizer.
_WORDPIECE_CLASSES = ("BertTokenizer", "MPNetTokenizer")


class TextTokenizer:
    """Converts texts to at most `max_length` token ids, with special tokens and no padding."""

    def __init__(self, pretrained: Pretrained, max_length: int, lower_case: bool) -> None:
        require_extra("encoders", "tokenizers")
        from tokenizers import Tokenizer

        config = pretrained.read_config("tokenizer_config.json", optional=True)
        config.get_supported("split_special_tokens", False)
        direction = config.get_supported("truncation_side", "right", "left")
        definition = pretrained.read_config("tokenizer.json")
        definition |= {
            "normalizer": _build_normalizer(definition.get("normalizer"), config, lower_case),
            "padding": None,
            "truncation": {
                "max_length": max_length,
                "direction": direction.capitalize(),
                "strategy": "LongestFirst",
                "stride": 0,
            },
        }
        try:
            tokenizer = Tokenizer.from_str(json.dumps(definition))
            # tokenizers 1.x has a compile step. transformers 5.27 requires 0.23, which has none.
            self._tokenizer: Any = getattr(tokenizer, "compile", lambda: tokenizer)()
        except MemoryError:
            raise
        except Exception as error:  # tokenizers 0.23 raises no narrower type.
            raise InputError(
                f"{definition.source} is corrupt ({error}); download it again"
            ) from error

    def tokenize_texts(self, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
        """Returns the token ids of each text. A lone surrogate is read as a question mark."""
        texts = [text.encode(errors="replace").decode() for text in texts]
        return [
            np.array(encoding.ids, np.int32)
            for start in range(0, len(texts), _TEXTS_PER_CALL)
            for encoding in self._tokenizer.encode_batch(texts[start : start + _TEXTS_PER_CALL])
        ]

    def count_prefix_tokens(self, prefix: str) -> int:
        """Returns the token count of `prefix`, without the special token that ends a text."""
        prefix_ids, empty_ids = self.tokenize_texts([prefix, ""])
        return len(prefix_ids) - np.array_equal(prefix_ids[-1:], empty_ids[-1:])

    def get_token_id(self, token: str) -> int | None:
        """Returns the id of `token`, or None if it is not in the vocabulary."""
        return self._tokenizer.token_to_id(token)


def _build_normalizer(
    normalizer: dict[str, Any] | None, config: dict[str, Any], lower_case: bool
) -> dict[str, Any] | None:
    is_wordpiece = (config.get("tokenizer_class") or "BertTokenizer").startswith(_WORDPIECE_CLASSES)
    if config and is_wordpiece and normalizer and normalizer.get("type") == "BertNormalizer":
        normalizer = normalizer | {
            "lowercase": config.get("do_lower_case", True),
            "strip_accents": config.get("strip_accents"),
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        }
    if not lower_case:
        return normalizer
    return {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *filter(None, [normalizer])]}
