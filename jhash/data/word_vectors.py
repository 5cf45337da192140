"""Class vectors from a GloVe or word2vec text file, matched by class name."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jhash.data.readers.number_cells import is_number
from jhash.data.readers.text_table import open_text
from jhash.data.sources import path_exists
from jhash.errors import InputError
from jhash.storage.paths import PathLike, get_local_path

# Only ASCII separates the fields of a line; a word may contain a no-break space.
_FIELD_SEPARATOR = re.compile(r"[ \t]+")
_WORD = re.compile(r"[^\W_]+(?:['.][^\W_]+)*")
_SAMPLE_LINES = 100


def convert_class_name_to_words(name: str) -> str:
    """Returns a class name with spaces between its words: "plant_life" gives "plant life"."""
    return " ".join(name.replace("_", " ").replace("-", " ").split())


def is_word_vector_file(path: PathLike) -> bool:
    """Returns True for a text file whose lines are a word and numbers, separated by spaces."""
    if Path(str(path)).suffix.lower() not in (".txt", ".vec", "") or not path_exists(path):
        return False
    if not get_local_path(path).is_file():
        return False
    with open_text(path) as file:
        lines = (_split_fields(line) for line in file if not re.match(r"\s*(#|$)", line))
        return any(
            len(fields) > 1 and not is_number(fields[0].rstrip(",;")) and is_number(fields[-1])
            for fields in itertools.islice(lines, _SAMPLE_LINES)
        )


def read_word_vectors(path: PathLike, names: Iterable[str]) -> Float[np.ndarray, "classes width"]:
    """Returns a float32 vector for each of `names`: the name's own, or the mean over its words.

    A word is looked up as it is written, and then in any letter case. The file at `path` is read
    once, and only the required lines are parsed.
    """
    names = [str(name) for name in names]
    words = {name: _WORD.findall(name) or [name] for name in names}
    phrases = {
        name: [name, *(joiner.join(words[name]) for joiner in "_- \N{NO-BREAK SPACE}")]
        for name in names
    }
    requested = {word.casefold() for name in names for word in words[name] + phrases[name]}
    exact, folded = _read_entries(path, requested)

    def find_vectors(entries: list[str]) -> list[np.ndarray]:
        vectors = (exact.get(entry, folded.get(entry.casefold())) for entry in entries)
        return [vector for vector in vectors if vector is not None]

    missing = [
        f"{word!r} (class {name!r})"
        for name in names
        if not find_vectors(phrases[name])
        for word in words[name]
        if not find_vectors([word])
    ]
    if missing:
        raise InputError(
            f"{path} has no vector for {', '.join(missing[:5])}{', ...' * (len(missing) > 5)}; "
            "add lines for them, or give --class_vectors the name of a text encoder"
        )
    rows = [find_vectors(phrases[name])[:1] or find_vectors(words[name]) for name in names]
    return np.stack([np.mean(vectors, axis=0) for vectors in rows]).astype(np.float32)


def _split_fields(line: str, max_splits: int = 0) -> list[str]:
    return _FIELD_SEPARATOR.split(line.strip(" \t\n"), maxsplit=max_splits)


def _read_width(path: PathLike) -> int:
    """Returns the most frequent number of trailing numbers in the first lines."""
    with open_text(path) as file:
        lines = [_split_fields(line) for line in itertools.islice(file, _SAMPLE_LINES)]
    if len(lines) > 1 and len(lines[0]) == 2 and all(map(str.isdecimal, lines[0])):
        return int(lines[0][1])  # word2vec's header: the number of words and the width.
    widths = [len([*itertools.takewhile(is_number, fields[:0:-1])]) for fields in lines]
    return max(sorted(filter(None, widths)), key=widths.count, default=1)


def _read_entries(
    path: PathLike, requested: set[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns the vectors of the case-folded `requested` entries, by exact and by folded entry."""
    exact: dict[str, np.ndarray] = {}
    folded: dict[str, np.ndarray] = {}
    first_words, width = {entry.partition(" ")[0] for entry in requested}, _read_width(path)
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if _split_fields(line[:200], 1)[0].casefold() not in first_words:
                continue
            fields = _split_fields(line)
            if number == 1 and len(fields) == 2 and all(map(str.isdecimal, fields)):
                continue
            # An entry may contain spaces, so the vector is counted from the right.
            entry = " ".join(fields[: max(len(fields) - width, 1)])
            if entry.casefold() not in requested:
                continue
            values = fields[1:][-width:]
            try:
                vector = np.array(values, np.float64)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}; fix that line") from None
            if len(vector) != width or not np.isfinite(vector).all():
                raise InputError(
                    f"{path}, line {number}: {entry!r} does not have {width} finite numbers like "
                    "the other words; check that the file is complete"
                )
            exact.setdefault(entry, vector)
            folded.setdefault(entry.casefold(), vector)
    return exact, folded
