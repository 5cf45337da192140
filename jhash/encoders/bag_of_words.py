"""Binary bag-of-words features, which the hashing papers use for tags."""

import collections
import itertools
import unicodedata
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from jhash import limits
from jhash.data.encoder_spec import EncoderSpec
from jhash.encoders.interface import check_items
from jhash.errors import InputError
from jhash.progress import Progress


class BagOfWords:
    """One column for each word of `vocabulary`. Letter case and punctuation are ignored."""

    view = "text"

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self.spec = EncoderSpec("bag-of-words", vocabulary=self.vocabulary).format_json()

    def __call__(self, items: Sequence[str], progress: Progress = iter) -> Float[np.ndarray, "n d"]:
        """Returns a 0/1 matrix that marks the vocabulary words in each text of `items`."""
        check_items(items, "texts", (str,))
        shape = (len(items), len(self.vocabulary))
        limits.check_memory("the bag of words", 4 * shape[0] * shape[1], "use fewer words")
        features = np.zeros(shape, np.float32)
        columns = {word: column for column, word in enumerate(self.vocabulary)}
        for row, text in zip(features, progress(items), strict=True):
            row[[columns[word] for word in _extract_words(text) if word in columns]] = 1
        if empty_count := np.count_nonzero(~features.any(axis=1)):
            warnings.warn(
                f"{empty_count} of {len(items)} texts have no word of the vocabulary, "
                "so their features are all zero",
                stacklevel=2,
            )
        return features


def select_frequent_words(texts: Iterable[str], word_count: int) -> list[str]:
    """Returns the `word_count` words of highest document frequency. Ties are alphabetical."""
    frequencies = collections.Counter(word for text in texts for word in _extract_words(text))
    if not frequencies:
        raise InputError("bag-of-words has no words to choose from; give it a corpus of texts")
    return sorted(frequencies, key=lambda word: (-frequencies[word], word))[:word_count]


def _extract_words(text: str) -> set[str]:
    # Runs of letters, marks and digits. A regular expression's \w splits words at the
    # combining vowel marks of Hindi and Thai.
    text = unicodedata.normalize("NFKC", text).casefold()
    runs = itertools.groupby(text, lambda character: unicodedata.category(character)[0] in "LMN")
    return {"".join(run) for is_word, run in runs if is_word}
