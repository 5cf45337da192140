"""Escaping of users' text for Markdown, LaTeX, CSV and terminals."""

import re
from typing import Any

import tabulate

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_SYMBOLS = {
    **{chr(ord("\N{GREEK SMALL LETTER ALPHA}") + i): name for i, name in enumerate(_GREEK.split())},
    **dict(
        zip("πρστφχψω", ("pi", "rho", "sigma", "tau", "phi", "chi", "psi", "omega"), strict=True)
    ),
    **{"Γ": "Gamma", "Δ": "Delta", "Θ": "Theta", "Λ": "Lambda", "Σ": "Sigma", "Φ": "Phi"},
    **{"Ω": "Omega", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"},
}
_LATEX = {
    **tabulate.LATEX_ESCAPE_RULES,  # type: ignore[attr-defined]
    **{symbol: f"$\\{name}$" for symbol, name in _SYMBOLS.items()},
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    # After a line break, LaTeX would read these as its arguments.
    "[": "{[}",
    "*": "{*}",
}
# C0 and C1 controls except tab and line feed, and the bidirectional embeddings and isolates.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA_START = re.compile(r"\s*[=+@-]")
# One word, such as the id "-5" or "@name", has no call, link or range for a spreadsheet to run.
_SIGNED_WORD = re.compile(r"[+@-][\w.-]*")


def escape_controls(text: str) -> str:
    """Returns `text` with backslash escapes for the characters that a terminal would act on."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_surrogates(text: str) -> str:
    """Returns valid Unicode, with backslash escapes for the bytes of non-UTF-8 file names."""
    return text.encode(errors="backslashreplace").decode()


def format_one_line(text: str) -> str:
    """Returns printable `text` in which each run of white space is one space."""
    return escape_surrogates(escape_controls(" ".join(text.split())))


def escape_markdown(text: str) -> str:
    # An underscore inside a word, as in most hyperparameter names, needs no escape.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", format_one_line(text))


def escape_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in format_one_line(text))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would join as a dash.


def escape_csv_cell(cell: Any) -> Any:
    """Returns `cell` unchanged, except for an apostrophe before text that would be a formula."""
    is_formula = isinstance(cell, str) and _FORMULA_START.match(cell)
    return "'" + cell if is_formula and not _SIGNED_WORD.fullmatch(cell) else cell
