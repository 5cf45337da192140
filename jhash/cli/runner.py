"""Runs a launcher: flags, help, one-line errors, signals, output streams and progress bars."""

import atexit
import functools
import gc
import io
import os
import re
import signal
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from absl import flags

import jhash
from jhash import limits
from jhash.cli.compilation_cache import enable_compilation_cache
from jhash.errors import InputError
from jhash.progress import Progress

_HOSTS_MODULE = "jhash.runtime.hosts"
# The modules that define flags for several launchers, in the order that --help lists them.
_SHARED_FLAG_HEADINGS = {
    "jhash.cli.data_flags": "data flags",
    "jhash.cli.experiment_flags": "split and scoring flags",
    "jhash.cli.host_flags": "multi-host flags",
}


def run_launcher(main: Callable[[], None]) -> None:
    """Parses the command line and calls `main`. Invalid input prints one line and exits with 2."""
    # Python's handler would wait for XLA to return. Saves are atomic, so termination is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout, sys.stderr = _reopen_stream(sys.stdout), _reopen_stream(sys.stderr)
    if {"-h", "-help", "--help"} & set(sys.argv[1:]):
        print(_format_help(main))
        return
    if {"-version", "--version"} & set(sys.argv[1:]):
        print(f"jhash {jhash.__version__}")
        return
    # Importing and tracing allocate millions of long-lived objects. Cycle detection over them,
    # during the run and at exit, would take a seventh of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        if positional_arguments := flags.FLAGS(sys.argv)[1:]:
            raise InputError(
                f"unexpected argument {positional_arguments[0]!r}; write flags as --name=value, "
                "and switches as --name or --noname"
            )
        limits.limit_native_threads()
        enable_compilation_cache()
        main()
        sys.stdout.flush()  # A full disk must be reported like any other error.
    except (InputError, flags.Error, OSError) as error:
        message = re.sub(r"invalid literal for int\(\).*", "give one whole number", str(error))
        _exit_with_error(message)
    except Exception as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            _exit_with_error("out of memory; reduce --train_rows, k or the hyperparameters")
        if not _is_multi_host():
            raise
        if re.search("gloo|nccl|coordination", str(error), re.IGNORECASE):
            _exit_with_error("another process of this run has stopped; restart all to resume")
        _exit_with_error(traceback.format_exc())


def make_progress_bar(description: str) -> Progress:
    """Returns a progress bar on standard error that appears after two seconds of work."""
    import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    return functools.partial(
        tqdm.tqdm, desc=description, delay=2, leave=False, mininterval=interval
    )


class _PipeOutput(io.FileIO):
    """Discards output after the reader, such as `head`, has exited, so that the work completes."""

    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.has_failed else super().write(data)
        except OSError as error:
            self.has_failed = True  # Any other error is raised once, and not again at exit.
            if isinstance(error, BrokenPipeError):
                return len(data)
            raise


def _reopen_stream(stream: Any) -> Any:
    """Returns `stream` in a form that neither a closed pipe nor an unencodable character breaks."""
    if stream is None:  # The descriptor was closed when the process started.
        return io.StringIO()
    if stream.isatty():
        stream.reconfigure(errors="replace")
        return stream
    return io.TextIOWrapper(
        io.BufferedWriter(_PipeOutput(stream.fileno(), "w", closefd=False)),
        stream.encoding,
        errors="replace",
        line_buffering=stream.line_buffering or stream.write_through,
    )


def _is_multi_host() -> bool:
    return _HOSTS_MODULE in sys.modules and sys.modules[_HOSTS_MODULE].get_process_count() > 1


def _exit_with_error(message: str) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr, flush=True)
    if _is_multi_host():  # A normal exit would wait for the other processes.
        os._exit(2)
    sys.exit(2)


def _format_help(main: Callable[[], None]) -> str:
    """Lists the launcher's own flags in definition order, and then each shared group."""
    groups: dict[str, list[str]] = {"flags": []} | {h: [] for h in _SHARED_FLAG_HEADINGS.values()}
    for module, module_flags in flags.FLAGS.flags_by_module_dict().items():
        groups[_SHARED_FLAG_HEADINGS.get(module, "flags")] += map(_format_flag, module_flags)
    groups["flags"].append("  --version\n      Print the version of jhash.")
    sections = ["\n".join([f"{heading}:", *lines]) for heading, lines in groups.items() if lines]
    return "\n\n".join([main.__globals__["__doc__"].strip(), *sections])


def _format_flag(flag: flags.Flag) -> str:
    default = ",".join(flag.default) if isinstance(flag.default, list) else flag.default
    suffix = "" if default in (None, "") or default is False else f" (default: {default})"
    # absl appends type-specific text after a semicolon and a line break.
    text = textwrap.fill(flag.help.split(";\n")[0] + suffix, 94, break_on_hyphens=False)
    return f"  --{flag.name}\n{textwrap.indent(text, ' ' * 6)}"
