"""The `Method` interface, as a user's subclass meets it."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from synthetic_data import make_clusters, make_small_method

import jhash
from jhash.training.field_values import parse_field_value
from jhash.training.view_order import order_views

VIEWS, LABELS, _ = make_clusters()
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "names",
    [
        ("photo", "caption"),
        ("imageFeatures", "image_tags"),
        ("photo", "audio"),
        ("speech", "TEXT"),
        ("IMG", "depth", "audio", "Captions"),
    ],
)
def test_order_views_puts_images_first_and_texts_last(names):
    swapped = names[-1], *names[1:-1], names[0]
    assert order_views(names) == order_views(swapped) == list(names)


@pytest.mark.parametrize(
    "method",
    [
        jhash.RDMFH(bits=16, alpha=0.9, iterations=2),
        make_small_method(jhash.UCMHR, image_weight=0.9, epochs=1, gcn=False),
    ],
)
def test_view_weight_applies_to_image_for_any_view_names(method):
    image, text = VIEWS.values()
    expected = jhash.fit(method, KEY, VIEWS, LABELS)
    for views, image_view in [
        ({"photo": image, "caption": text}, "photo"),
        ({"caption": text, "photo": image}, "photo"),
        ({"z": image, "a": text}, "z"),
    ]:
        model = jhash.fit(method, KEY, views, LABELS)
        assert {type(view) for view in model.hashers} == {str}
        np.testing.assert_array_equal(model.objective, expected.objective)
        np.testing.assert_array_equal(
            jhash.encode(model, image, image_view), jhash.encode(expected, image, "image")
        )


class IdentityHashing(jhash.Method):
    """Its codes are the signs of the first features, and its state counts the steps."""

    bits: int = 8

    def init(self, key, data):
        return data, jnp.zeros(())

    def finish(self, problem, state):
        hashers = {
            view: jhash.Features(rows).hasher(jnp.eye(rows.shape[1], self.bits))
            for view, rows in problem.views.items()
        }
        sums = {f"{view}_sum": rows.sum() for view, rows in problem.views.items()}
        counts = {f"{view}_count": mask.sum() for view, mask in (problem.present or {}).items()}
        return jhash.Model(hashers, diagnostics={"step_count": state} | sums | counts)


class WithoutStepCount(IdentityHashing):
    def step(self, problem, state):
        return state + 1, state


class WithEpochs(WithoutStepCount):
    epochs: int = 5


class ThreeViews(IdentityHashing):
    views = 3


class PartialViews(IdentityHashing):
    views = 1
    max_views = 3
    accepts_missing_views = True


def test_field_named_epochs_sets_step_count():
    assert jhash.fit(WithEpochs(), KEY, VIEWS).diagnostics["step_count"] == 5


def test_fit_rejects_step_without_step_count():
    with pytest.raises(jhash.InputError, match="WithoutStepCount defines step but no step count"):
        jhash.fit(WithoutStepCount(), KEY, VIEWS)


def test_method_with_three_views_trains_and_rejects_two():
    views = dict.fromkeys(("image", "audio", "text"), VIEWS["image"])
    assert jhash.fit(ThreeViews(), KEY, views).hashers.keys() == views.keys()
    with pytest.raises(jhash.InputError, match="ThreeViews needs 3 views and got image, text"):
        jhash.fit(ThreeViews(), KEY, VIEWS)
    with pytest.raises(jhash.InputError, match="needs 1 to 3 views and got image, audio, text, x"):
        jhash.fit(PartialViews(), KEY, views | {"x": VIEWS["text"]})


def test_all_nan_row_is_missing_view_only_where_method_accepts_it():
    image, text = VIEWS["image"].copy(), VIEWS["image"].copy()
    image[:10], text[10:30] = np.nan, np.nan
    views = {"image": image, "text": text}
    diagnostics = jhash.fit(PartialViews(), KEY, views).diagnostics
    assert (diagnostics["image_count"], diagnostics["text_count"]) == (110, 100)
    assert diagnostics["text_sum"] == pytest.approx(np.nansum(text), rel=1e-4)
    with pytest.raises(jhash.InputError, match="row 0 of the image features holds NaN"):
        jhash.fit(IdentityHashing(), KEY, views)
    text[3] = np.nan
    with pytest.raises(jhash.InputError, match="row 3 is NaN in every view"):
        jhash.fit(PartialViews(), KEY, views)
    text[50, 1] = np.nan
    with pytest.raises(jhash.InputError, match="row 50 of the text features holds NaN"):
        jhash.fit(PartialViews(), KEY, views)


@pytest.mark.parametrize(
    ("text", "hint", "expected"),
    [
        ("-1e-3", float, -0.001),
        (" Yes", bool, True),
        ("None", float | None, None),
        ("3", int | None, 3),
        ("auto", int | Literal["auto"], "auto"),
        ("2", Literal[1, 2], 2),
        ("(256, 128)", tuple[int, ...], (256, 128)),
        ("1e+2+-3", tuple[float, ...], (100.0, -3.0)),
        ("8", tuple[int, ...] | None, (8,)),
        ("[]", tuple[int, ...], ()),
        ("('relu', 2)", tuple[str, int], ("relu", 2)),
    ],
)
def test_parse_field_value_converts_text_to_annotated_type(text, hint, expected):
    assert repr(parse_field_value("field", text, hint)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "hint", "message"),
    [
        ("1.5", int | None, "field is '1.5'; give a whole number"),
        ("1,x", tuple[int, ...], "field is 'x'; give a whole number"),
        ("1", tuple[int, int], "give 2 values"),
        ("1", list[int], "set it in Python"),
    ],
)
def test_parse_field_value_rejects_invalid_text(text, hint, message):
    with pytest.raises(jhash.InputError, match=message):
        parse_field_value("field", text, hint)


class WithSignedFields(IdentityHashing):
    power: float = 0.5
    axis: int = -1
    widths: tuple[int, ...] = (4,)
    limit: int | None = None


def test_user_method_accepts_negative_tuple_and_optional_settings():
    method = WithSignedFields.from_text(
        {"power": "-2", "axis": "-2", "widths": "8,4", "limit": "3"}
    )
    assert method == WithSignedFields(power=-2.0, axis=-2, widths=(8, 4), limit=3)
    with pytest.raises(jhash.InputError, match="limit is 0"):
        WithSignedFields.from_text({"limit": "0"})
