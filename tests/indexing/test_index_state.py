"""`Index` against a dict, under seeded random sequences of operations."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings, stateful
from hypothesis import strategies as st

import jhash

ID_POOLS = {
    "automatic": list(range(40)),
    "integer": [-(2**63), -1, 2**53 + 1, 2**63 - 1, *range(12)],
    "string": ["", " ", "\0", "é", "e\u0301", "🙂", "\udce9", "0", *"abcdefgh"],
}
CODES = st.integers(0, 63).map(lambda value: (value, value % 5))
LANGUAGES = st.sampled_from(["en", "fr", ""])
YEARS = st.none() | st.integers(0, 3)
ITEMS = st.lists(st.tuples(st.integers(0, 39), CODES, LANGUAGES, YEARS), max_size=6)
Item = collections.namedtuple("Item", "code language year sequence_number")
STEP_COUNTS = collections.Counter()


class IndexMachine(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name) / "index"

    def teardown(self):
        self.directory.cleanup()

    @stateful.initialize(id_type=st.sampled_from(list(ID_POOLS)))
    def create_index(self, id_type):
        STEP_COUNTS["sequences"] += 1
        self.id_pool, self.has_ids = ID_POOLS[id_type], id_type != "automatic"
        self.index = jhash.Index(np.zeros((0, 2), np.uint8), [] if self.has_ids else None)
        self.expected, self.added_count, self.saved_state = {}, 0, None
        self.add_items([(0, (0, 0), "en", 0)], is_upsert=False)

    def get_ids(self, choices):
        self.is_just_loaded = False
        return [self.id_pool[choice % len(self.id_pool)] for choice in choices]

    @stateful.rule(items=ITEMS, is_upsert=st.booleans())
    def add_items(self, items, is_upsert):
        STEP_COUNTS["upsert" if is_upsert else "add"] += 1
        choices, codes, languages, years = zip(*items, strict=True) if items else ([],) * 4
        ids, is_automatic = self.get_ids(choices), not (self.has_ids or is_upsert)
        if is_automatic:
            ids = list(range(self.added_count, self.added_count + len(ids)))
        is_known = [item_id in self.expected for item_id in ids]
        is_valid = (self.has_ids or all(is_known)) if is_upsert else not any(is_known)
        change = self.index.upsert_items if is_upsert else self.index.add
        arguments = np.uint8(codes).reshape(-1, 2), None if is_automatic else ids
        details = {"language": languages, "year": years}
        if not is_valid or len(set(ids)) < len(ids):
            with pytest.raises(jhash.InputError):
                change(*arguments, details=details)
            return
        change(*arguments, details=details)
        for item_id, *fields in zip(ids, codes, languages, years, strict=True):
            self.expected.pop(item_id, None)
            self.expected[item_id] = Item(*fields, self.added_count if self.has_ids else item_id)
            self.added_count += self.has_ids or is_automatic

    @stateful.rule(choices=st.lists(st.integers(0, 39), max_size=3), only_present=st.booleans())
    def remove_items(self, choices, only_present):
        STEP_COUNTS["remove"] += 1
        ids = self.get_ids(choices)
        if only_present and self.expected:
            ids = [list(self.expected)[choice % len(self.expected)] for choice in choices]
        if not self.expected.keys() >= set(ids):
            with pytest.raises(jhash.InputError):
                self.index.remove(ids)
            return
        self.index.remove(ids)
        self.expected = {key: item for key, item in self.expected.items() if key not in ids}

    @stateful.rule(
        query=CODES,
        k=st.integers(1, 12),
        language=st.none() | LANGUAGES,
        min_year=YEARS,
        choices=st.none() | st.lists(st.integers(0, 39), max_size=12),
    )
    def search_items(self, query, k, language, min_year, choices):
        STEP_COUNTS["search"] += 1
        where = {} if language is None else {"language": language}
        where |= {} if min_year is None else {"year": {">=": min_year}}
        allowed_ids = None if choices is None else self.get_ids(choices)
        hits = [
            (sum((a ^ b).bit_count() for a, b in zip(query, item.code, strict=True)), item_id)
            for item_id, item in self.expected.items()
            if language in (None, item.language)
            and (min_year is None or (item.year is not None and item.year >= min_year))
            and (allowed_ids is None or item_id in allowed_ids)
        ]
        distances, ids = self.index.search(
            np.uint8(query), k, where=where or None, allowed_ids=allowed_ids
        )
        expected_hits = sorted(hits, key=lambda hit: hit[0])[:k]
        assert list(zip(distances.tolist(), ids.tolist(), strict=True)) == expected_hits

    @stateful.precondition(lambda self: self.saved_state != (self.expected, self.added_count))
    @stateful.rule()
    def save_index(self):
        STEP_COUNTS["save"] += 1
        self.index.save(self.path)
        self.saved_state = dict(self.expected), self.added_count

    @stateful.precondition(lambda self: self.saved_state and not self.is_just_loaded)
    @stateful.rule()
    def load_index(self):
        STEP_COUNTS["load"] += 1
        self.index, self.is_just_loaded = jhash.Index.load(self.path), True
        self.expected, self.added_count = dict(self.saved_state[0]), self.saved_state[1]

    @stateful.invariant()
    def check_contents(self):
        ids, items = list(self.expected), list(self.expected.values())
        assert (len(self.index), self.index.ids.tolist()) == (len(ids), ids)
        assert self.index.codes.tolist() == [list(item.code) for item in items]
        found = self.index.lookup(ids)
        columns = map(tuple, found["codes"]), found["language"], found["year"]
        assert list(zip(*columns, self.index.arrivals(ids), strict=True)) == items


@pytest.mark.parametrize("sequence_count", [30, pytest.param(300, marks=pytest.mark.thorough)])
def test_index_matches_dict_under_random_operations(sequence_count):
    STEP_COUNTS.clear()
    options = settings(
        max_examples=sequence_count,
        stateful_step_count=40,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    stateful.run_state_machine_as_test(seed(0)(IndexMachine), settings=options)
    print(dict(STEP_COUNTS))
    assert len(STEP_COUNTS) == 7
