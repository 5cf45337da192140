"""Sentence models in the layout of sentence-transformers: tokenise, run BERT or MPNet, pool."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jhash.encoders import sentence_config
from jhash.encoders.interface import check_items, choose_encoder_batch_size
from jhash.encoders.tokenization import TextTokenizer
from jhash.networks.bert import compute_bert_states, load_bert
from jhash.networks.pretrained import Pretrained
from jhash.progress import Progress
from jhash.runtime import threads
from jhash.runtime.batching import choose_batch_size
from jhash.runtime.devices import jit_with_wide_vectors

_MAX_CPU_BATCH_TOKENS = 1024
_MIN_ROW_LENGTH = 64

_compute_bert_states = jit_with_wide_vectors(compute_bert_states)


class PackedBatch(NamedTuple):
    """The shape of a token matrix, and the (text index, row, columns) of each text in it."""

    shape: tuple[int, int]
    token_spans: list[tuple[int, int, slice]]


class SentenceEncoder:
    """Computes the embeddings of sentence-transformers. The class is its own `EncoderFactory`."""

    view = "text"

    def __init__(self, pretrained: Pretrained, view: str | None = None) -> None:
        self._head = sentence_config.read_pooling_head(pretrained)
        self._options = sentence_config.read_options(pretrained)
        self._network = load_bert(pretrained)
        max_length, lower_case = sentence_config.read_tokenizer_settings(
            pretrained, len(self._network.position_embeddings)
        )
        self._tokenizer = TextTokenizer(pretrained, max_length, lower_case)
        self.spec = pretrained.build_spec(options=self._options)

    def __call__(self, items: Sequence[str], progress: Progress = iter) -> Float[np.ndarray, "n d"]:
        """Returns one row for each text in `items`, with the document prompt and truncated."""
        return self._encode_texts(items, self._options.get("document_prompt", ""), progress)

    def encode_queries(
        self, items: Sequence[str], progress: Progress = iter
    ) -> Float[np.ndarray, "n d"]:
        """Returns one row for each text in `items`, with the query prompt and truncated."""
        return self._encode_texts(items, self._options.get("query_prompt", ""), progress)

    def _encode_texts(self, texts: Sequence[str], prompt: str, progress: Progress) -> np.ndarray:
        check_items(texts, "texts", (str,))
        # A text that starts with a prompt such as "query: " does not get a second one. A prompt
        # without a colon could also be the start of an ordinary text.
        prompts = tuple(text for text in self._options.values() if ":" in str(text))
        sequences = self._tokenizer.tokenize_texts(
            [text if text.startswith(prompts) else prompt + text for text in texts]
        )
        first_pooled_token = 0
        if prompt and not self._head.include_prompt:
            first_pooled_token = self._tokenizer.count_prefix_tokens(prompt)

        def compute_states(batch: PackedBatch) -> np.ndarray:
            token_ids, positions = np.zeros((2, *batch.shape), np.int32)
            for index, row, columns in batch.token_spans:
                token_ids[row, columns] = sequences[index]
                positions[row, columns] = np.arange(len(sequences[index]))
            return np.asarray(_compute_bert_states(self._network, token_ids, positions))

        width = self._network.token_embeddings.shape[1] * len(self._head.poolings)
        features = np.zeros((len(texts), width), np.float32)
        batches = pack_sequences([len(sequence) for sequence in sequences])
        results = threads.map_in_threads(compute_states, batches)
        for batch, states in zip(progress(batches), results, strict=True):
            for index, row, columns in batch.token_spans:
                if len(tokens := states[row, columns][first_pooled_token:]):
                    features[index] = np.hstack([pool(tokens) for pool in self._head.poolings])
        if self._head.normalize:
            features /= np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
        return np.ascontiguousarray(features[:, : self._options.get("truncate_dim")])


def pack_sequences(lengths: Sequence[int]) -> list[PackedBatch]:
    """Concatenates sequences of the given `lengths` into rows, with little padding and few shapes.

    Each row takes the longest remaining sequences, and is then filled with the shortest.
    """
    pending = collections.deque(sorted(range(len(lengths)), key=lengths.__getitem__))
    batches = []
    while pending:
        min_length = max(_MIN_ROW_LENGTH, lengths[pending[-1]])
        row_length = choose_batch_size(min_length, 2 * min_length, growth_factor=2)
        max_row_count = max(1, _MAX_CPU_BATCH_TOKENS // row_length)
        row_count = choose_encoder_batch_size(len(lengths), max_row_count)
        token_spans = []
        for row in range(row_count):
            offset = 0
            for end, pop_index in ((-1, pending.pop), (0, pending.popleft)):
                while pending and offset + (length := lengths[pending[end]]) <= row_length:
                    token_spans.append((pop_index(), row, slice(offset, offset + length)))
                    offset += length
        batches.append(PackedBatch((row_count, row_length), token_spans))
    return batches
