import numpy as np
import pytest
from synthetic_results import make_result

from jhash.errors import InputError
from jhash.report import plots
from jhash.report.panels import PANEL_BUILDERS

CURVES = {
    "pr_curve": {
        "precision": [0.01, 0.45, 0.8, 0.1],
        "recall": [0.001, 0.1, 0.4, 1],
        "empty": [0.99, 0.5, 0, 0],
    },
    "precision_at_k": {"k": [1, 10], "precision": [0.9, 0.5]},
}


def build_panels(kind, results):
    return list(PANEL_BUILDERS[kind](results, ["map"]))


def test_bits_panel_has_mean_and_deviation_for_each_code_length():
    runs = [(128, 0, 0.5), (128, 1, 0.7), (16, 0, 0.2), (16, 1, 0.2)]
    results = [make_result(value, bits=bits, seed=seed) for bits, seed, value in runs]
    (panel,) = build_panels("bits", results)
    assert panel.ticks == ["16", "128"]
    np.testing.assert_allclose(panel.lines["itq"], [[0, 1], [0.2, 0.6], [0, 0.02**0.5]])


def test_sensitivity_has_one_panel_per_setting_and_constant_lines_for_other_methods():
    runs = [("alpha", "10", 0.3), ("alpha", "2", 0.4), ("beta", "1", 0.5)]
    results = [make_result(value, varied=((name, text),)) for name, text, value in runs]
    alpha, beta = build_panels("sensitivity", [*results, make_result(0.1, "lsh")])
    assert (alpha.x_label, alpha.ticks, beta.x_label) == ("alpha", ["2", "10"], "beta")
    lines = {name: list(line.y) for name, line in alpha.lines.items()}
    assert lines == {"itq": [0.4, 0.3], "lsh": [0.1, 0.1]}


def test_pr_curve_starts_at_recall_zero_and_averages_non_empty_balls():
    results = [make_result(0.5, seed=seed, score=CURVES) for seed in range(2)]
    (pr,), (at_k,) = build_panels("pr", results), build_panels("precision", results)
    np.testing.assert_allclose(pr.lines["itq"][:2], [[0, 0.1, 0.4, 1], [0.9, 0.9, 0.8, 0.1]])
    np.testing.assert_allclose(at_k.lines["itq"][:2], [[1, 10], [0.9, 0.5]])


def test_convergence_panels_label_axes_and_average_curves_of_different_lengths():
    results = [
        make_result(0.5, seed=0, curves={"objective": [4, 1], "validation_map": [0.2, 0.4]}),
        make_result(0.5, seed=1, curves={"objective": [6, 1, 0], "validation_map": [0.4, 0.6, 1]}),
    ]
    objective, validation = build_panels("convergence", results)
    assert objective[1:3] == ("iteration", "objective") and validation.y_label == "validation mAP"
    np.testing.assert_allclose(objective.lines["16 bits"][:2], [[1, 2], [5, 1]])
    np.testing.assert_allclose(validation.lines["16 bits"].y, [0.3, 0.5])


def test_plots_are_saved_with_one_pdf_per_panel_and_replace_only_own_files(tmp_path):
    pytest.importorskip("matplotlib")
    name = r"_$\nonsense{$"
    results = [make_result(0.5, name, bits, score=CURVES) for bits in (16, 32)]
    pdf, png, directory = plots.write_plots(["pr"], results, ["map"], "a caption", tmp_path)
    assert pdf.read_bytes().startswith(b"%PDF") and png.read_bytes().startswith(b"\x89PNG")
    files = sorted(directory.iterdir())
    assert [path.name for path in files] == [
        f"pr-image-to-image-encoded-database-{bits}-bits.pdf" for bits in (16, 32)
    ]
    figure = plots.draw_figure(build_panels("pr", results)[:1], [name])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [name]
    assert figure.axes[0].get_xlim() == (0, 1)

    files[1].write_text("a user's file")
    with pytest.raises(InputError, match=r"32-bits\.pdf exists"):
        plots.write_plots(["pr"], results, ["map"], "a caption", tmp_path)
    assert files[1].read_text() == "a user's file"
