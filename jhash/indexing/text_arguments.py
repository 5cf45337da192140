"""Command-line text converted for an index: ids, filters, and the names of vector files."""

import re
from collections.abc import Sequence
from typing import Any

from jhash.errors import InputError
from jhash.indexing.columns import NumberColumn, TextColumn
from jhash.indexing.index import Index
from jhash.indexing.queries import require_model

_CONDITION = re.compile(r"([^<>=]+?)(\s*)(!=|<>|<=|>=|==|<|>|=)(.*)", re.DOTALL)


def parse_ids(index: Index, texts: Sequence[str]) -> list[Any]:
    """Returns `texts` as ids of the type that `index` holds."""
    if isinstance(index.snapshot.table.ids, TextColumn):
        return list(texts)
    for text in texts:
        if not re.fullmatch(r"\s*[-+]?[0-9]{1,20}\s*", text):
            raise InputError(
                f"the index's ids are integers, and {text!r} is not one; repeat the flag for each"
            )
    return list(map(int, texts))


def parse_conditions(index: Index, texts: Sequence[str]) -> dict[str, Any] | None:
    """Returns the `where` argument for texts such as "language=en" and "year>=2020".

    Several values of one name are alternatives.
    """
    where: dict[str, Any] = {}
    for text in texts:
        if not (match := _CONDITION.fullmatch(text)) or match[3] in ("!=", "<>"):
            raise InputError(f"--where is {text!r}; write name=value, name>=number or name<number")
        name, symbol = match[1].strip(), match[3].replace("==", "=")
        # In "name = value", the white space surrounds the operator and is not part of the value.
        operand = match[4].strip() if match[2] else match[4]
        column = index.snapshot.table.details.get(name)
        condition = where.setdefault(name, [] if symbol == "=" else {})
        if isinstance(condition, list) != (symbol == "=") or (
            symbol != "=" and symbol in condition
        ):
            raise InputError(f"--where={text!r} conflicts with an earlier condition on {name!r}")
        is_numeric = isinstance(column, NumberColumn)
        if symbol != "=":
            condition[symbol] = _parse_number(text, operand) if is_numeric else operand
        elif is_numeric:
            condition += [_parse_number(text, operand)]
        else:
            _check_single_value(index, name, operand)
            condition.append(operand)
    return where or None


def read_query_vectors(
    index: Index, source: str, view: str | None
) -> tuple[Sequence[Any], Any, str | None]:
    """Returns the names, features and view of the queries in `source`, a file or file:key.

    `view` is needed only if the file names no view of the model, and the queries are not of the
    indexed view.
    """
    from jhash.data import read_vectors

    model = require_model(index.model)
    file = read_vectors(source, view or index.view)
    if view and file.view in model.hashers and file.view != view:
        raise InputError(f"--view is {view}, but {source} holds {file.view} features; omit --view")
    if not view and file.view not in (None, *model.hashers):
        raise InputError(
            f"{source} holds {file.view} features, and the model's views are "
            f"{', '.join(model.hashers)}; if they are of such a view, name it with --view"
        )
    view = model.resolve_view(view or file.view or index.view)
    model.check_encoder(view, file.encoder)
    return file.ids, file.rows, view


def read_indexed_vectors(index: Index, source: str) -> Any:
    """Returns the features of the indexed view in `source`, a file or file:key."""
    from jhash.data import read_vectors

    return read_vectors(source, index.view).rows


def _check_single_value(index: Index, name: str, operand: str) -> None:
    """Raises `InputError` if `operand` matches no item, but is a list of values that do."""
    if "," not in operand:
        return
    parts = [part.strip(" []'\"") for part in operand.split(",")]
    find_rows = index.snapshot.find_matching_rows
    if not len(find_rows({name: operand}, None)) and len(find_rows({name: parts}, None)):
        raise InputError(
            f"no item has {name}={operand!r}; for alternatives, repeat the flag, as in "
            f"--where {name}={parts[0]} --where {name}={parts[1]}"
        )


def _parse_number(condition: str, text: str) -> int | float:
    if (word := text.strip().lower()) in ("false", "true"):
        return word == "true"
    try:
        return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else float(text)
    except ValueError:
        raise InputError(
            f"--where is {condition!r}, but that detail holds numbers, and {text!r} is not one; "
            "write one number, such as 1200.5, and repeat --where for alternatives"
        ) from None
