"""A scikit-learn transformer for any one-view hashing method."""

import dataclasses
from typing import Any, Literal, Self, get_args

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jhash.errors import InputError, check_choice, require_extra
from jhash.evaluation.metrics import mean_average_precision
from jhash.evaluation.recall import float_neighbours
from jhash.indexing.index import Index
from jhash.methods import METHODS
from jhash.model import encode, project, reconstruct_vectors
from jhash.training.loop import fit
from jhash.training.method import Method

require_extra("sklearn", "sklearn")

from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state  # noqa: E402
from sklearn.utils.multiclass import type_of_target  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

Output = Literal["bits", "packed", "projection"]

_METHOD_PREFIX = "method__"
_LABEL_TYPES = ("binary", "multiclass", "multilabel-indicator")
_SCORE_QUERY_STRIDE = 5


class HashTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns binary codes in `fit`, and returns them from `transform`.

    The method's hyperparameters are nested parameters, such as `method__bits`.

    Args:
        method: A one-view method, such as `jhash.ITQ(bits=32)`, or its name in `jhash.METHODS`.
        output: "bits" gives one 0/1 column for each bit, "packed" the bytes of `jhash.encode`, and
            "projection" the real values of `jhash.project`.
        class_vectors: A word vector for each class. `y` must then hold class ids or be multi-hot.
        random_state: An integer seed, as in `jax.random.key`, a NumPy `RandomState`, or None.

    Attributes:
        model_: The trained `jhash.Model`.
    """

    def __init__(
        self,
        method: Method | str = "transfer",
        *,
        output: Output = "bits",
        class_vectors: Float[Any, "c p"] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.method = method
        self.output = output
        self.class_vectors = class_vectors
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the parameters and, if `deep`, the method's hyperparameters."""
        parameters = super().get_params(deep=False)
        if deep and (method := self._find_method()) is not None:
            for field in dataclasses.fields(method):  # type: ignore[arg-type]
                parameters[_METHOD_PREFIX + field.name] = getattr(method, field.name)
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Sets parameters. A name with the prefix `method__` replaces a field of the method."""
        nested = {
            name: parameters.pop(name) for name in [*parameters] if name.startswith(_METHOD_PREFIX)
        }
        super().set_params(**parameters)
        current = self.get_params()
        for name, value in nested.items():
            check_choice("parameter", name, current)
            if value is not current[name]:
                # Parameter grids are often NumPy arrays, and static fields must be Python values.
                value = value.item() if isinstance(value, np.generic) else value
                self.method = self._get_method().replace(
                    **{name.removeprefix(_METHOD_PREFIX): value}
                )
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains the method on the rows of `X`, with the class labels `y` if it uses labels."""
        method = self._get_method()
        check_choice("output", self.output, get_args(Output))
        if method.views != 1:
            raise InputError(
                f"method is {type(method).__name__}, which needs {method.views} views; "
                "HashTransformer takes a one-view method"
            )
        if y is None and method.labels == "needed":
            raise InputError(
                f"{type(method).__name__} requires y to be passed, but the target y is None"
            )
        X = self._validate_rows(X, reset=True, ensure_min_samples=2)
        labels = None if method.labels == "unused" else self._convert_labels(X, y)
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        model = fit(method, jax.random.key(seed), X, labels, self.class_vectors)
        self.model_ = jax.device_get(model)
        self._n_features_out = -(-model.bits // 8) if self.output == "packed" else model.bits
        return self

    def transform(self, X: Any) -> Shaped[np.ndarray, "n out"]:
        """Returns the codes of the rows of `X`, in the form that `output` selects."""
        check_is_fitted(self)
        X = self._validate_rows(X)
        if self.output == "projection":
            return np.array(project(self.model_, X))
        codes = encode(self.model_, X)
        if self.output == "packed":
            return codes
        return np.unpackbits(codes, axis=1, count=self.model_.bits)

    def inverse_transform(self, X: Any) -> Float[np.ndarray, "n d"]:
        """Returns the vectors that the output of `transform` approximates; see `jhash.Additive`."""
        check_is_fitted(self)
        X = check_array(X)
        codes = X.astype(np.uint8) if self.output == "packed" else np.packbits(X > 0, axis=1)
        return np.array(reconstruct_vectors(self.model_, codes))

    def score(self, X: Any, y: Any = None) -> float:
        """Searches with every fifth row of `X` among the other rows, and scores the retrieval.

        With class labels `y`, the score is the mAP of the Hamming ranking. Otherwise it is the
        recall@10 of the cosine neighbours by `Index.search_vectors`.
        """
        check_is_fitted(self)
        X = self._validate_rows(X, ensure_min_samples=2)
        codes, labels = encode(self.model_, X), self._convert_labels(X, y)
        is_query = np.arange(len(codes)) % _SCORE_QUERY_STRIDE == 0
        if labels is not None:
            return float(
                mean_average_precision(
                    codes[is_query], codes[~is_query], labels[is_query], labels[~is_query]
                )
            )
        expected = float_neighbours(X[is_query], X[~is_query])
        _, found = Index(codes[~is_query], model=self.model_).search_vectors(X[is_query])
        return float((expected[:, :, None] == found[:, None]).any(2).mean())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = []
        method = self._find_method()
        tags.target_tags.required = method is not None and method.labels == "needed"
        return tags

    def _find_method(self) -> Method | None:
        """Returns None if `method` is invalid, which scikit-learn allows until `fit`."""
        if isinstance(self.method, str) and self.method in METHODS:
            return METHODS[self.method]()
        return self.method if isinstance(self.method, Method) else None

    def _get_method(self) -> Method:
        if (method := self._find_method()) is None:
            raise InputError(
                f"method is {self.method!r}; pass a method, such as jhash.ITQ(bits=64), or one of "
                f"{', '.join(METHODS)}"
            )
        return method

    def _validate_rows(self, X: Any, reset: bool = False, **options: Any) -> Any:
        return validate_data(self, X, reset=reset, accept_sparse="csr", allow_nd=True, **options)

    def _convert_labels(self, X: Any, y: Any) -> np.ndarray | None:
        """Returns class ids or a multi-hot matrix, or None for no `y` or a regression target."""
        if y is None:
            return None
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        check_consistent_length(X, y)
        if (target_type := type_of_target(y)) not in _LABEL_TYPES:
            if self._get_method().labels == "needed":
                raise InputError(f"Unknown label type: y is {target_type}; pass class labels")
            return None
        if target_type == "multilabel-indicator":
            return y > 0
        # In scikit-learn, -1 is a class like any other.
        return y.ravel() if self.class_vectors is not None else np.unique_inverse(y.ravel())[1]
