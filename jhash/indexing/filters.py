"""Row masks from conditions on details (`where`) and from collections of ids (`allowed_ids`)."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jhash.errors import InputError, check_choice
from jhash.indexing.columns import ArrayColumn, NumberColumn, TextColumn, encode_text
from jhash.indexing.ids import NO_ROW, validate_ids
from jhash.indexing.item_table import ItemTable

Where = Mapping[str, Any]
Mask = Bool[np.ndarray, " rows"]

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_MAX_EQUALITY_SCANS = 8
_MAX_CACHED_CONDITIONS = 16


class Condition(NamedTuple):
    """A test of the detail `name`: "in" a frozenset, or one of `COMPARISONS` with a number."""

    name: str
    operator: str
    operand: Any


def parse_where(where: Where | None) -> tuple[Condition, ...]:
    """Returns `where` as hashable conditions, all of which an item must meet."""
    if where is None:
        return ()
    if not isinstance(where, Mapping):
        raise InputError(f'where is {where!r}; pass a mapping, such as {{"language": "en"}}')
    return tuple(condition for item in where.items() for condition in _parse_condition(*item))


def _parse_condition(name: str, value: Any) -> list[Condition]:
    if isinstance(value, str):
        return [Condition(name, "in", frozenset([value]))]
    if isinstance(value, range) and value.step == 1:
        value = {">=": value.start, "<": value.stop}
    if isinstance(value, Mapping):
        conditions = []
        for symbol, bound in value.items():
            check_choice(f"comparison in where[{name!r}]:", symbol, COMPARISONS)
            conditions.append(Condition(name, symbol, _validate_operand(name, bound)))
        return conditions
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    operands = [_validate_operand(name, item) for item in (value if is_collection else [value])]
    if isinstance(value, tuple) and len(value) == 2 and not isinstance(operands[0], str):
        raise InputError(
            f"where[{name!r}] is {value}, which could be two values or a range; "
            f"pass {list(value)} or {{'>=': {value[0]}, '<=': {value[1]}}}"
        )
    return [Condition(name, "in", frozenset(operands))]


def _validate_operand(name: str, operand: Any) -> Any:
    operand = operand.item() if isinstance(operand, np.number | np.bool) else operand
    is_too_large = isinstance(operand, int) and not -(2**63) <= operand < 2**63
    if not isinstance(operand, str | numbers.Real) or operand != operand or is_too_large:
        raise InputError(
            f"where[{name!r}] has the value {operand!r}; pass text, a 64-bit number, a list of "
            "either, or bounds such as {'>=': 1, '<': 5}"
        )
    return operand


class ConditionCache:
    """Evaluates conditions on tables that differ only by appended rows and tombstones.

    Results are kept, so a repeated condition is evaluated on the new rows only. Threads may share
    the cache: entries are immutable, and a lost update only costs a recomputation.
    """

    def __init__(self) -> None:
        self._masks: dict[Any, Mask] = {}
        self._dictionaries: dict[str, Any] = {}

    def evaluate_condition(self, table: ItemTable, condition: Condition) -> Mask:
        """Returns whether each row of `table`, live or not, meets `condition`."""
        if condition.name not in table.details:
            raise InputError(
                f"where names {condition.name!r}, which is not a detail of the index "
                f"(its details: {', '.join(table.details) or 'none'})"
            )
        column = table.details[condition.name]
        # Appending can widen a column's dtype, and with it the rounding of the operand.
        key = condition, isinstance(column, NumberColumn) and column.numbers.values.dtype.char
        mask = self._masks.get(key, np.zeros(0, bool))
        if len(mask) < len(column):
            _check_operand_type(condition, isinstance(column, TextColumn))
            if isinstance(column, TextColumn):
                new_mask = self._match_text(column, condition, len(mask))
            else:
                new_mask = _match_numbers(column, condition, len(mask))
            mask = np.concatenate([mask, new_mask]) if len(mask) else new_mask
            self._masks = insert_bounded(self._masks, key, mask, _MAX_CACHED_CONDITIONS)
        return mask[: len(column)]

    def _match_text(self, column: TextColumn, condition: Condition, start: int) -> Mask:
        import pyarrow as pa
        import pyarrow.compute as pc

        value_set = pa.array(map(encode_text, condition.operand), pa.large_binary())

        def match_strings(strings: Any) -> Mask:
            return pc.is_in(strings, value_set).to_numpy(zero_copy_only=False)

        if start:
            return match_strings(column.arrow_array[start:])
        # With dictionary encoding, each further condition on the column compares only integers.
        encoded = self._dictionaries.get(condition.name)
        if encoded is None or len(encoded) < len(column) * 15 // 16:
            encoded = self._dictionaries[condition.name] = column.arrow_array.dictionary_encode()
        matching_entries = np.flatnonzero(match_strings(encoded.dictionary)).tolist()
        mask = _match_values(encoded.indices.to_numpy(), matching_entries)
        if len(mask) >= len(column):
            return mask
        return np.concatenate([mask, match_strings(column.arrow_array[len(mask) :])])


def _check_operand_type(condition: Condition, is_text: bool) -> None:
    if is_text and condition.operator != "in":
        raise InputError(f"where[{condition.name!r}] is a range, but that detail holds text")
    for operand in condition.operand if condition.operator == "in" else [condition.operand]:
        if isinstance(operand, str) != is_text:
            raise InputError(
                f"where[{condition.name!r}] has the value {operand!r}, but that detail holds "
                f"{'text' if is_text else 'numbers'}"
            )


def _match_numbers(column: NumberColumn, condition: Condition, start: int) -> Mask:
    values, operand = column.numbers.values[start:], condition.operand
    if condition.operator != "in":
        if values.dtype.kind == "i" and isinstance(operand, float) and math.isfinite(operand):
            # An integer bound keeps the comparison exact above 2**53.
            operand = (math.ceil if condition.operator in (">=", "<") else math.floor)(operand)
        mask = COMPARISONS[condition.operator](values, operand)
    elif values.dtype.kind == "f":
        mask = _match_values(values, list(operand))
    else:
        low, high = (0, 2) if values.dtype == bool else (-(2**63), 2**63)
        integers = [int(item) for item in operand if low <= item < high and item == int(item)]
        mask = _match_values(values, integers)
    return mask & column.is_present.values[start:]


def _match_values(values: np.ndarray, accepted: Sequence[Any]) -> Mask:
    accepted_array = np.array(accepted, values.dtype)
    if not 0 < len(accepted) <= _MAX_EQUALITY_SCANS:
        return np.isin(values, accepted_array)
    mask = values == accepted_array[0]
    for value in accepted_array[1:]:
        mask |= values == value
    return mask


class AllowedIds:
    """A copy of an `allowed_ids` argument, which can be compared faster than it can be resolved."""

    def __init__(self, given: Any) -> None:
        self._ids = validate_ids(given, "allowed_ids")
        is_copyable = isinstance(given, np.ndarray | list | set)
        self._given = given.copy() if is_copyable else given
        self._is_comparable = is_copyable or isinstance(given, tuple | frozenset | range)

    def equals_argument(self, given: Any) -> bool:
        if not self._is_comparable or type(given) is not type(self._given):
            return False
        if isinstance(given, np.ndarray):
            if given.dtype != self._given.dtype:
                return False
            if given.dtype.kind in "OU":  # Equal bytes are equal characters, or the same objects.
                return given.tobytes() == self._given.tobytes()
            return np.array_equal(given, self._given)
        # Booleans compare equal to 0 and 1, and must reach `validate_ids`.
        is_mask = isinstance(next(iter(given), None), bool | np.bool)
        return not is_mask and (given is self._given or given == self._given)

    def build_mask(self, table: ItemTable) -> Mask:
        """Returns whether each row of `table` has one of the ids. Absent ids are ignored."""
        ids, column = self._ids, table.ids
        if (
            isinstance(column, ArrayColumn)
            and ids.dtype == column.values.dtype
            and len(ids) > table.row_count // 8
            and int(ids.max()) - int(ids.min()) < 16 * table.row_count
        ):
            # For many integers in a narrow range, one pass is faster than the hash table.
            return np.isin(column.values, ids, kind="table") & table.build_live_mask()
        rows = table.find_rows(ids, "allowed_ids")
        mask = np.zeros(table.row_count, bool)
        mask[rows[rows != NO_ROW]] = True
        return mask


def insert_bounded[K, V](cache: dict[K, V], key: K, value: V, max_size: int) -> dict[K, V]:
    """Returns a copy of `cache` with the new entry, and without the oldest beyond `max_size`."""
    entries = [entry for entry in cache.items() if entry[0] != key]
    return dict([*entries, (key, value)][-max_size:])
