"""Resolves a command-line name or `file.py:Class` to a method class or a flax network."""

import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from jhash.errors import InputError, check_choice
from jhash.experiment.user_sources import check_sibling_imports
from jhash.methods import METHODS
from jhash.runtime.pytree import get_field_types
from jhash.training.method import Method

if TYPE_CHECKING:
    from flax import linen as nn

_FILE_SPEC = re.compile(r"(?P<file>.+\.py)(?::(?P<class_name>\w*))?", re.DOTALL)
_NETWORK_LIST_ITEM = r"(auto|.+?\.py(?::\w+)?)(?:[,+]|$)"


def is_file_spec(spec: str) -> bool:
    """Returns True if `spec` has the form `file.py` or `file.py:Class`."""
    return _FILE_SPEC.fullmatch(spec) is not None


def load_method_class(spec: str) -> type[Method]:
    """Returns `METHODS[spec]`, or executes `file.py[:Class]` and returns its method class."""
    if is_file_spec(spec):
        return _load_subclass(spec, Method, "jhash.Method")
    check_choice("method", spec.lower(), METHODS)
    return METHODS[spec.lower()]


def build_method(method_class: type[Method], settings: Mapping[str, str]) -> Method:
    """Returns a method with `settings` in their command-line form.

    The setting `network` of a deep method may also be an argument of `load_networks`.
    """
    if "network" not in settings or "networks" not in get_field_types(method_class):
        return method_class.from_text(settings)
    other_settings = dict(settings)
    # A built-in network also replaces the networks that the class has by default.
    networks = load_networks(other_settings.pop("network")) if ".py" in settings["network"] else ()
    method = method_class.from_text(other_settings).replace(networks=networks)
    method.check()
    return method


def load_networks(specs: str | None) -> tuple["nn.Module | None", ...]:
    """Returns the networks for `jhash.load` or a deep method's field `networks`.

    Args:
        specs: One `file.py:Class` for all views, or one for each view, separated by "," or "+".
            "auto" in that list is the built-in network. None gives an empty tuple.
    """
    if not specs:
        return ()
    if not re.fullmatch(f"(?:{_NETWORK_LIST_ITEM})+", specs):
        raise InputError(f"network is {specs!r}; give a flax module as file.py:Class")
    parts = re.findall(_NETWORK_LIST_ITEM, specs)
    return tuple(None if spec == "auto" else load_network(spec) for spec in parts)


def load_network(spec: str) -> "nn.Module":
    """Executes `file.py[:Class]` and returns its flax module, with its default fields."""
    from flax import linen as nn

    from jhash.networks.flax_modules import create_network

    if not is_file_spec(spec):
        raise InputError(f"network is {spec!r}; give a flax module as file.py:Class")
    return create_network(_load_subclass(spec, nn.Module, "flax.linen.Module"))


def _load_subclass[Base](spec: str, base: type[Base], base_name: str) -> type[Base]:
    match = _FILE_SPEC.fullmatch(spec)
    assert match is not None
    file, class_name = match.groups()
    module = _import_file(file)
    subclasses = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
    }
    defined = {name: cls for name, cls in subclasses.items() if cls.__module__ == module.__name__}
    if class_name in subclasses:
        return subclasses[class_name]
    if class_name or len(set(defined.values())) != 1:
        raise InputError(
            f"{spec} must select one subclass of {base_name}, and {file} defines "
            f"{', '.join(defined) or 'none'}; write {file}:Class"
        )
    return defined.popitem()[1]


def _import_file(file: str) -> ModuleType:
    """Imports `file` once, so that the runs of a sweep share its classes and compiled programs."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}; give the path of a .py file")
    if str(path) not in sys.modules:
        spec = importlib.util.spec_from_file_location(str(path), path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:  # The file may import modules from its directory.
            sys.path.append(str(path.parent))
        check_sibling_imports(path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[spec.name])
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[str(path)]
