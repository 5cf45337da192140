"""The files of a pretrained model, in a directory or on the Hugging Face hub. None is executed."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jhash.data.encoder_spec import EncoderSpec
from jhash.errors import InputError, require_extra

_WEIGHTS_FILENAME = "model.safetensors"
# Saved specs hold a checksum of these files in this order, so the tuple is a stored format.
_CONFIG_FILENAMES = (
    "config.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class FileEntries(dict[str, Any]):
    """The entries of a config or weights file. A missing key raises `InputError`."""

    def __init__(self, source: str, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.source = source

    def __missing__(self, key: str) -> NoReturn:
        raise InputError(f"{self.source} lacks {key!r}; use a complete copy of the model")

    def get_supported(self, key: str, *supported_values: Any) -> Any:
        """Returns `self[key]`, by default `supported_values[0]`. Rejects all other values."""
        value = self.get(key)
        if value is None:
            return supported_values[0]
        if value not in supported_values:
            raise InputError(
                f"{self.source} has {key}={value!r}, which is not supported; use a model with "
                f"{key}={' or '.join(map(repr, supported_values))}"
            )
        return value

    def check_keys(self, supported_keys: Collection[str]) -> None:
        """Raises `InputError` if a key outside `supported_keys` has a non-empty value."""
        for key, value in self.items():
            if value and key not in supported_keys:
                raise InputError(
                    f"{self.source} has {key}={value!r}, which is not supported; "
                    "use a model without it"
                )

    def get_section(self, key: str) -> "FileEntries":
        """Returns the nested object `key`, which is empty if it is absent."""
        return FileEntries(f"{key} in {self.source}", self.get(key) or {})


class Pretrained:
    """A model's directory or, if no directory has that name, its repository on the hub.

    Attributes:
        name: The repository, or the absolute path of the directory.
        revision: The hub commit from which all files are read; None for a directory.
        saved_spec: The spec that this model was requested by, if any.
    """

    def __init__(self, source: str | EncoderSpec) -> None:
        """Opens `source`. For a spec, opens its revision and verifies its checksums."""
        require_extra("encoders", "huggingface_hub", "safetensors")
        self.saved_spec = None if isinstance(source, str) else source
        spec = EncoderSpec(source) if isinstance(source, str) else source
        directory = Path(spec.name).expanduser()
        is_local = spec.name and not spec.revision and directory.is_dir()
        self.directory = directory.resolve() if is_local else None
        self.name = str(self.directory or spec.name)
        self.revision = spec.revision
        config_path = self.get_path("config.json")
        if not self.directory:
            self.revision = config_path.parent.name  # The cache layout is snapshots/COMMIT/FILE.
        for field, files in (("sha256", _WEIGHTS_FILENAME), ("config_sha256", "the JSON files")):
            expected = getattr(spec, field)
            if expected and expected != (actual := getattr(self._spec, field)):
                raise InputError(
                    f"the checksum of {files} of {self.name} is {str(actual)[:12]}, but the "
                    f"features were embedded with {expected[:12]}; restore that version of the "
                    "encoder, or embed and train again"
                )

    def build_spec(self, view: str | None = None, options: Mapping[str, Any] = {}) -> str:
        """Returns an encoder's `spec`. Pass `view` only if the checkpoint has both encoders."""
        return dataclasses.replace(self._spec, view=view, options=dict(options)).format_json()

    def get_path(self, filename: str) -> Path:
        """Returns the local path of `filename`, which is downloaded if it is not cached."""
        if path := self._find_file(filename):
            return path
        revision = f" at revision {self.revision}" if self.revision else ""
        raise InputError(
            f"{self.name} has no {filename}{revision}; check the name of the model or directory"
        )

    def read_config(self, filename: str = "config.json", optional: bool = False) -> Any:
        """Returns the parsed JSON file. An `optional` file that is absent has no entries."""
        source = f"{filename} of {self.name}"
        path = self._find_file(filename) if optional else self.get_path(filename)
        try:
            return json.loads(
                path.read_bytes() if path else "{}",
                object_hook=functools.partial(FileEntries, source),
            )
        except ValueError as error:
            raise InputError(f"{source} is not JSON ({error}); download it again") from error

    def read_tensors(self, anchor_key: str | None = None) -> FileEntries:
        """Returns the weights as float32. PyTorch's own files are pickles and are never read.

        Args:
            anchor_key: A key of the base network. If the file stores it under a prefix, such as
                `bert.`, only the tensors under that prefix are read, and the prefix is removed.
        """
        import safetensors

        path = self.get_path(_WEIGHTS_FILENAME)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                keys = file.keys()
                prefix = _find_prefix(keys, anchor_key) if anchor_key else ""
                tensors = {
                    _normalize_key(key, prefix): np.asarray(file.get_tensor(key), np.float32)
                    for key in keys
                    if key.startswith(prefix)
                }
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is corrupt ({error}); download it again") from error
        return FileEntries(str(path), tensors)

    @functools.cached_property
    def _spec(self) -> EncoderSpec:
        config_sha256 = None
        if self.directory:
            checksums = [self._compute_checksum(filename) for filename in _CONFIG_FILENAMES]
            config_sha256 = hashlib.sha256(json.dumps(checksums).encode()).hexdigest()
        sha256 = self._compute_checksum(_WEIGHTS_FILENAME)
        return EncoderSpec(self.name, None, self.revision, sha256, config_sha256)

    def _compute_checksum(self, filename: str) -> str | None:
        if not (path := self._find_file(filename)):
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _find_file(self, filename: str) -> Path | None:
        if self.directory:
            return path if (path := self.directory / filename).is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        # The hub client passes this to poll(), which overflows above 2**31 ms (24 days).
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2_000_000)
        try:
            # For a file that is known not to exist, the cache returns a sentinel object.
            result = try_to_load_from_cache(self.name, filename, revision=self.revision)
            result = result or hf_hub_download(self.name, filename, revision=self.revision)
        except (errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError):
            return None
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise InputError(
                f"{self.name!r} is neither a directory nor a model that you may read on the "
                "Hugging Face hub; check the name"
            ) from error
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            # A mirror of the hub reports a missing file by its status code alone.
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
            raise InputError(
                f"cannot download {filename} of {self.name} from the Hugging Face hub; "
                "check the name and the connection, or give a directory that holds the model"
            ) from error
        return Path(result) if isinstance(result, str) else None


def _find_prefix(keys: Collection[str], anchor_key: str) -> str:
    prefixes = [
        key.removesuffix(anchor_key) for key in keys if f".{key}".endswith(f".{anchor_key}")
    ]
    if len(prefixes) > 1:
        raise InputError(
            f"{_WEIGHTS_FILENAME} holds one network under each of {prefixes}; save one of them"
        )
    return "".join(prefixes)


def _normalize_key(key: str, prefix: str) -> str:
    """Removes `prefix`, and renames the layer-norm parameters of TensorFlow checkpoints."""
    key = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", key.removeprefix(prefix))
    return re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", key)
