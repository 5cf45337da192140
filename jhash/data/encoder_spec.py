"""The JSON string with which a data file or a model records the encoder of a view."""

import dataclasses
import json
from typing import Any, Self

from jhash.errors import InputError

_CONTAINER_FIELDS = {"options": dict, "vocabulary": list}


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    """Identifies an encoder. It holds data and never code. Only `name` is required.

    Attributes:
        name: A hub repository, an absolute directory, `pixels:SIZE` or `bag-of-words`.
        view: For a checkpoint with an image and a text encoder, which of the two this is.
        revision: The commit of the hub repository.
        sha256: The checksum of model.safetensors.
        config_sha256: For a directory, which has no revision, the checksum of its JSON files.
        options: Values that change the features, such as prompts, as resolved at embedding time.
        vocabulary: The words of a bag of words, in column order.
    """

    name: str
    view: str | None = None
    revision: str | None = None
    sha256: str | None = None
    config_sha256: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    vocabulary: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def parse_json(cls, text: str) -> Self:
        """Returns the spec that `text` holds, or raises `InputError`."""
        try:
            fields = json.loads(text)
            spec = cls(**fields)
            if all(
                isinstance(value, _CONTAINER_FIELDS.get(key, str)) for key, value in fields.items()
            ) and all(isinstance(word, str) for word in spec.vocabulary):
                return spec
        except (TypeError, ValueError):
            pass
        raise InputError(f"{text[:60]!r} is not an encoder spec; embed the data again")

    def format_json(self) -> str:
        """Returns the JSON string, without the empty fields."""
        return json.dumps({key: value for key, value in vars(self).items() if value})


def is_same_encoder(first_spec: str, second_spec: str) -> bool:
    """Returns True if the two specs give features in the same space.

    A checksum is compared only if both specs have it. The revision is not compared, because a
    commit that leaves the weights unchanged, such as an edit of the model card, is compatible.
    """
    try:
        first, second = map(EncoderSpec.parse_json, (first_spec, second_spec))
    except InputError:  # A user's encoder may record any string.
        return first_spec == second_spec
    for field in ("view", "sha256", "config_sha256"):
        if len({getattr(first, field), getattr(second, field)} - {None}) > 1:
            return False
    is_moved_directory = bool(first.config_sha256 and second.config_sha256 and first.sha256)
    return (
        (first.name == second.name or is_moved_directory)
        and first.options == second.options
        and first.vocabulary == second.vocabulary
    )


def get_paired_spec(spec: str) -> str | None:
    """Returns the spec of the other view of an image-text model, or None for other encoders."""
    try:
        parsed = EncoderSpec.parse_json(spec)
    except InputError:
        return None
    other_view = {"image": "text", "text": "image"}.get(parsed.view or "")
    return other_view and dataclasses.replace(parsed, view=other_view).format_json()


def describe_spec(spec: str) -> str:
    """Returns a short description of `spec` for messages, with the fields that can differ."""
    try:
        parsed = EncoderSpec.parse_json(spec)
    except InputError:
        return spec[:80]
    details = [
        f"{field}={value[:12]}"
        for field in ("view", "sha256", "config_sha256")
        if (value := getattr(parsed, field))
    ]
    details += [f"{key}={value!r}" for key, value in parsed.options.items()]
    if parsed.vocabulary:
        details.append(f"{len(parsed.vocabulary)} words, first {parsed.vocabulary[0]!r}")
    return f"{parsed.name} ({', '.join(details)})" if details else parsed.name
