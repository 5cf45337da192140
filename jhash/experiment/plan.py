"""Expands a sweep's arguments into runs, and validates all of them before any training."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jhash import experiment
from jhash.data import Dataset
from jhash.errors import InputError
from jhash.experiment import ExperimentConfig
from jhash.experiment.method_loader import build_method, is_file_spec, load_method_class
from jhash.methods import METHODS
from jhash.runtime.pytree import get_field_types
from jhash.training.field_values import parse_field_value
from jhash.training.input_validation import build_training_set
from jhash.training.method import Method
from jhash.training.programs import trace_initialization

Assignments = tuple[tuple[str, str], ...]
_CONFIG_TYPES = get_field_types(ExperimentConfig)


@dataclasses.dataclass(frozen=True)
class Run:
    """One training run.

    Attributes:
        name: The method or variant, as typed.
        varied: The method's settings that `vary` assigned, as typed.
        varied_config: The fields of `config` that `vary` assigned, as typed.
        label: The name for tables and plots, if it is not `name`.
    """

    name: str
    method: Method
    config: ExperimentConfig
    seed: int
    varied: Assignments = ()
    varied_config: Assignments = ()
    label: str = ""


class _Entry(NamedTuple):
    """A row of the tables: a method class and, for a variant, its fixed settings."""

    name: str
    spec: str
    method_class: type[Method]
    fixed_settings: dict[str, str]

    def select_settings(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Returns the `settings` that apply to this entry. "method.name" overrides "name"."""
        aliases = {"", self.name.lower(), self.spec.lower(), self.method_class.__name__.lower()}
        names = get_field_types(self.method_class).keys() - self.fixed_settings.keys()
        selected = {}
        for key in sorted(settings, key=lambda key: "." in key):
            target, _, name = key.rpartition(".")
            if target.lower() in aliases and name in names:
                selected[name] = settings[key]
        return selected

    def build_method(self, settings: Mapping[str, str]) -> Method:
        return build_method(self.method_class, self.select_settings(settings) | self.fixed_settings)


def plan_runs(
    data: Dataset,
    config: ExperimentConfig,
    *,
    methods: Sequence[str] = (),
    variants: Sequence[str] = (),
    bits: Sequence[int | str] = (64,),
    seed_count: int = 1,
    settings: Mapping[str, str] | None = None,
    vary: Mapping[str, str] | None = None,
    grid: bool = True,
    is_cross_dataset: bool = False,
) -> list[Run]:
    """Returns every run of a sweep, with runs that share a compiled program adjacent.

    Args:
        methods: Arguments of `load_method_class`, or "all" for the methods that support `data`.
        variants: Further methods, each as "Name=method,setting=value,...".
        settings: Values by "setting" or "method.setting", for the methods that have the setting.
        vary: Comma-separated values by the same names, or by a field of `ExperimentConfig`.
        grid: Runs every combination of `vary`. If False, varies one name at a time.
        is_cross_dataset: Whether another data set is scored, so that no class need be held out.
    """
    settings, vary = settings or {}, vary or {}
    if not bits:
        raise InputError("bits is empty; give code lengths, such as --bits=16,32")
    entries = _build_entries(methods, variants, {**settings, "bits": str(bits[0])}, data, config)
    for key in [*settings, *(key for key in vary if key not in _CONFIG_TYPES)]:
        _check_setting_name(key, entries)
    if "protocol" in vary:
        raise InputError("a sweep has one protocol; run a sweep for each value of --protocol")
    axes = [[(key, value) for value in _parse_axis(key, text, data)] for key, text in vary.items()]
    points = itertools.product(*axes) if grid or not axes else zip(itertools.chain(*axes))
    is_zero_shot = any(entry.method_class.zero_shot for entry in entries) and not is_cross_dataset
    variations = [_build_variation(point, config, data, is_zero_shot) for point in points]
    runs = []
    for bit_count, entry, (varied, varied_config, run_config) in itertools.product(
        bits, entries, variations
    ):
        selected = entry.select_settings(varied)
        if varied and not (grid or selected) and entry.select_settings(vary):
            continue  # Another axis varies a setting of this entry.
        values = entry.select_settings(settings) | selected | {"bits": str(bit_count)}
        method = entry.build_method(values)
        experiment.select_views(method, data, run_config)
        label = _choose_label(entry, entries)
        runs += [
            Run(entry.name, method, run_config, seed, tuple(selected.items()), varied_config, label)
            for seed in range(seed_count)
        ]
    if len({run.config.protocol for run in runs}) > 1:
        raise InputError("only some of these runs would be zero-shot; give --protocol")
    return list(dict.fromkeys(runs))


def _build_entries(
    methods: Sequence[str],
    variants: Sequence[str],
    settings: Mapping[str, str],
    data: Dataset,
    config: ExperimentConfig,
) -> list[_Entry]:
    if not methods and not variants:
        raise InputError("there is nothing to run; give --methods, such as zsh,itq or all")
    specs = [spec for spec in dict.fromkeys(methods) if spec.lower() != "all"]
    entries = [_Entry(spec, spec, load_method_class(spec), {}) for spec in specs]
    entries += map(_parse_variant, variants)
    for entry in entries:
        if [other.name for other in entries].count(entry.name) > 1:
            raise InputError(f"two rows are named {entry.name!r}; give each variant its own name")
        _check_supports_data(entry.build_method(settings), data, config)
    if "all" not in map(str.lower, methods):
        return entries
    supported, names = [], {entry.name.lower() for entry in entries}
    for entry in (_Entry(name, name, METHODS[name], {}) for name in METHODS if name not in names):
        method = entry.build_method(settings)  # An invalid value is an error, not an omission.
        with contextlib.suppress(InputError):
            _check_supports_data(method, data, config)
            supported.append(entry)
    if not supported + entries:  # The error of the least demanding method names the cause.
        _check_supports_data(METHODS["lsh"](), data, config)
    return supported + entries


def _parse_variant(text: str) -> _Entry:
    name, _, definition = text.partition("=")
    spec, *parts = (part.strip() for part in definition.split(","))
    if not (name.strip() and spec and all("=" in part for part in parts)):
        raise InputError(
            f"the variant {text!r} is invalid; write Name=method,setting=value,... and a tuple "
            "value as 1+2"
        )
    settings = {key.strip(): value.strip() for key, value in (p.split("=", 1) for p in parts)}
    if "bits" in settings:
        raise InputError(f"the variant {name!r} sets bits; give the code lengths as --bits=16,32")
    return _Entry(name.strip(), spec, load_method_class(spec), settings)


def _choose_label(entry: _Entry, entries: Sequence[_Entry]) -> str:
    """Returns the class name for a method that is named by its file, if that name is unique."""
    class_name = entry.method_class.__name__
    names = [
        other.method_class.__name__ if is_file_spec(other.name) else other.name for other in entries
    ]
    return class_name if is_file_spec(entry.name) and names.count(class_name) == 1 else ""


def _check_supports_data(method: Method, data: Dataset, config: ExperimentConfig) -> None:
    """Raises the `InputError` that `fit` would for missing views, labels or class vectors."""
    views = {view: data.views[view] for view in experiment.select_views(method, data, config)}
    inputs = build_training_set(method, views, data.labels, data.class_vectors)
    try:
        trace_initialization(method, jax.random.key(0), inputs)
    except InputError:
        raise
    except Exception:  # A bug in one method fails only that method's runs.
        return


def _check_setting_name(key: str, entries: Sequence[_Entry]) -> None:
    if key.rpartition(".")[2] == "bits":
        raise InputError("bits has a flag of its own; write --bits=16,32")
    if not any(entry.select_settings({key: ""}) for entry in entries):
        names = {name for entry in entries for name in get_field_types(entry.method_class)}
        names -= {"bits", "networks"}
        advice = f"choose from {', '.join(sorted(names))}" if names else "these have no settings"
        if key in _CONFIG_TYPES:
            advice = f"write --{key}=value"
        raise InputError(f"no method of this sweep takes the setting {key!r}; {advice}")


def _parse_axis(key: str, text: str, data: Dataset) -> list[str]:
    if (key, text) == ("unseen", "each") and data.labels is not None:
        # A class needs one query and one relevant database item.
        classes = (data.labels.sum(axis=0) > 1).nonzero()[0]
        return list(map(str, classes if data.class_names is None else data.class_names[classes]))
    values = [value.strip() for value in text.split(",")]
    if not all(values):
        raise InputError(f"--vary {key}={text} has an empty value; write --vary {key}=v1,v2")
    return values


def _build_variation(
    point: Assignments, config: ExperimentConfig, data: Dataset, is_zero_shot: bool
) -> tuple[dict[str, str], Assignments, ExperimentConfig]:
    """Returns a point's method settings, its config fields, and the config with its protocol."""
    varied = {key: value for key, value in point if key not in _CONFIG_TYPES}
    varied_config = tuple((key, value) for key, value in point if key in _CONFIG_TYPES)
    changes = {key: _parse_config_value(key, value, data) for key, value in varied_config}
    config = dataclasses.replace(config, **changes)
    # The query counts may apply to a second data set, and do not affect the protocol.
    protocol = config.clear_query_counts().make_split(data, 0, is_zero_shot).protocol
    return varied, varied_config, dataclasses.replace(config, protocol=protocol)


def _parse_config_value(name: str, text: str, data: Dataset) -> Any:
    if name in ("unseen", "view"):
        names = data.views if name == "view" else data.class_names
        return text if names is not None and text in names else text.replace("+", ",")
    if text == "default":
        return getattr(ExperimentConfig, name)
    return parse_field_value(name, text, _CONFIG_TYPES[name])
