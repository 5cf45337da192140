"""Finds the user's source files that a method or network imports, without executing them."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from jhash.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def read_user_sources(paths: Iterable[Path]) -> tuple[dict[Path, bytes], set[str]]:
    """Returns the content of `paths` and of the user's files that they import, transitively.

    The second result is the top-level names of all imports in those files.
    """
    pending, sources, imported = list(paths), dict[Path, bytes](), set[str]()
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path] = path.read_bytes()
            for name in set(_find_imported_packages(sources[path])) - imported:
                imported.add(name)
                pending += find_user_files(name)
    return sources, imported


def check_sibling_imports(path: Path) -> None:
    """Raises `InputError` if `path` would import another directory's module in place of its own.

    A process has one module of each name, so `a/method.py` and `b/method.py` would otherwise both
    run with `a/losses.py`.
    """
    for name in sorted(read_user_sources([path])[1]):
        candidates = path.with_name(name) / "__init__.py", path.with_name(f"{name}.py")
        sibling = next((file for file in candidates if file.is_file() and file != path), None)
        files = [file.resolve() for file in find_user_files(name)] if sibling else []
        if sibling and files and sibling.resolve() not in files:
            raise InputError(
                f"{path} imports {name}, which is {min(files)} in this process and not {sibling}; "
                "rename one of the two modules"
            )


def _find_imported_packages(source: bytes) -> Iterator[str]:
    """Yields the top-level name of each absolute import, including those inside functions."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # An unused file of a user's package need not be valid.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def find_user_files(name: str) -> list[Path]:
    """Returns the source files of the top-level module `name`, or none if it is a library."""
    if name in sys.stdlib_module_names or name == "__main__":
        return []
    spec = importlib.util.find_spec(name)
    if spec is None:
        return []
    locations = spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
    roots = [root for root in map(Path, locations) if is_user_file(root)]
    return [path for root in roots for path in (root.rglob("*.py") if root.is_dir() else [root])]


def is_user_file(path: Path) -> bool:
    """Returns True unless `path` is in jhash, an installed package or the standard library."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_standard = path.is_relative_to(Path(ast.__file__).parent)
    return not (is_installed or is_standard or path.is_relative_to(PACKAGE_DIRECTORY))
