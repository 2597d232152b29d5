import re
import shutil
from itertools import product
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
import torch
from helpers import make_blobs, make_reviews, run_command, train_small, train_text
from report_helpers import read_card_titles, read_figure_texts, render_texts_only, save_noisy_data
from sklearn.metrics import confusion_matrix

import fwdfwd
from fwdfwd import figures
from fwdfwd.core.outputs import has_signature
from fwdfwd.reports.style import FIGURE_SIGNATURE, render_figure
from fwdfwd.runs.records import Summary
from fwdfwd.sweeps.results import MARKER_FILE, Cell, Outcome, Sweep

UNSAFE_NAMES = ["<script>document.title='hacked'</script>", r"$\frac$ & 猫"]
COMMON_CARDS = {"Losses", "Confusion matrix", "Weights", "Weight ranges", "First layer"}
GOODNESS_CARDS = {"Error by layer", "Goodness", "Positive and negative samples"}


@pytest.fixture(autouse=True)
def _skip_drawing(request, monkeypatch):
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr("fwdfwd.reports.page.render_figure", render_texts_only)


@pytest.fixture
def drawing():
    """Makes a test's reports draw their figures."""


def train_on_unsafe_text():
    texts, labels = make_reviews(200)
    names = np.array(UNSAFE_NAMES)[(np.array(labels) == "pos") ^ (np.arange(200) % 7 == 0) * 1]
    data = [f'<img src=x onerror="alert(1)"> {"w" * 200} {text}' for text in texts], names
    return train_text(data, out="<b>run"), data


@pytest.mark.parametrize(
    ("shape", "classes", "recipe", "extra_cards"),
    [
        ((6, 6), 3, "paper", {*GOODNESS_CARDS, "Receptive fields"}),
        ((3, 12, 12), 40, "fast", {*GOODNESS_CARDS, "Receptive fields"}),
        ((5, 6, 3), 2, "backprop", {"Receptive fields"}),
        ((1,), 2, "pairwise", {*GOODNESS_CARDS, "Column importance"}),
        ((7, 9, 3), 3, "conv", {*GOODNESS_CARDS, "Receptive fields"}),
        ((6, 6), 3, "unsupervised", {"Goodness", "Receptive fields"}),
        ((5,), 3, "recurrent", {*GOODNESS_CARDS, "Column importance"}),
    ],
)
@pytest.mark.usefixtures("short_readout")
def test_cards_depend_on_the_method_and_the_data(shape, classes, recipe, extra_cards):
    run = train_small(save_noisy_data(shape, classes), recipe=recipe)
    assert run_command("report", run.path).stdout.strip() == str(run.path / "report.html")
    expected = COMMON_CARDS | extra_cards | {"Worst mistakes"}
    expected |= {"Learning curve"} if run.settings.validation else set()
    if run.settings.validation and run.summary.inference == "goodness":
        expected.add("Learning curve by layer")
    assert read_card_titles(run.path / "report.html") - {"Dead units"} == expected


def test_names_and_texts_are_escaped_and_no_resource_is_external(drawing):
    run, data = train_on_unsafe_text()
    page = fwdfwd.report(run, data=data, include_contents=True).read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "&lt;img src=x" in page
    assert not re.search(r"<script|<b>|<img src=x", page)
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}
    assert UNSAFE_NAMES[1] in read_figure_texts(run.path / "report.html")


def test_the_confusion_matrix_and_the_worst_mistakes_match_the_predictions():
    run = train_small(save_noisy_data(), epochs=20)
    test = run.get_test_rows("d.npz")
    counts = np.zeros((3, 3), int)
    for text in figures.confusion(run).axes[0].texts:
        counts[text.get_position()[::-1]] = int(text.get_text())
    assert counts.tolist() == confusion_matrix(test.y, run.predict(test.x)).tolist()
    true_probabilities = run.predict_proba(test.x)[np.arange(len(test)), test.y]
    mistakes = figures.Inspection(run).find_mistakes(3)
    assert [mistake.row_index for mistake in mistakes] == true_probabilities.argsort()[:3].tolist()


def test_the_threshold_is_drawn_at_its_final_scheduled_value():
    overrides = {"threshold": [0.2, 0.4], "threshold_schedule": {"to": 2}, "epochs": 20}
    run = train_small(save_noisy_data(), method="two-pass", **overrides)
    assert [axes.lines[0].get_xdata()[0] for axes in figures.goodness(run).axes] == [0.4, 0.8]
    means = figures.Inspection(run).probe.positive_scores.mean(1).tolist()
    assert means == pytest.approx(
        [layer.positive_goodness for layer in run.summary.layers], rel=1e-4
    )


@pytest.mark.parametrize("method", ["every-layer", "two-pass", "backprop"])
def test_dead_units_are_counted(method):
    run = train_small(save_noisy_data(), method=method)
    with torch.no_grad():
        run.model.network.layers[0].bias[..., :8] = -1e3
        run.model.network.layers[0].bias[..., 8:] = 10
    assert figures.dead_units(run).axes[0].patches[0].get_height() == 25


@pytest.mark.parametrize(("label", "columns"), [("overlay", [0, 1, 2]), ("append", [16, 17, 18])])
def test_the_label_inputs_are_marked(label, columns):
    run = train_small(recipe="paper", label=label)
    x, sizes = figures.first_layer(run).axes[1].lines[1].get_data()
    assert x.tolist() == columns
    assert np.allclose(
        sizes, run.model.network.layers[0].weight[columns].detach().square().mean(1).sqrt()
    )


def test_figures_restore_rcparams_and_display_in_a_notebook():
    before = dict(mpl.rcParams.items())
    figure = figures.learning_curves(train_small().path)
    assert "validation error (%)" in figure._repr_svg_()
    assert dict(mpl.rcParams.items()) == before


def test_changed_data_omits_the_test_figures_with_a_note():
    run = train_small(save_noisy_data())
    np.savez("d.npz", **dict(zip("xy", make_blobs(seed=5), strict=True)))
    assert "has changed" in fwdfwd.report(run).read_text("utf-8")
    assert "Confusion matrix" not in read_card_titles(run.path / "report.html")
    assert "Weights" in read_card_titles(run.path / "report.html")
    assert run_command("report", run.path, "--data", "absent").exit_code == 2


def test_runs_are_compared_and_figures_are_saved():
    for seed in 0, 1:
        train_small(out=f"runs/{seed}", seed=seed, method="backprop")
    assert "<th>seed</th>" in fwdfwd.report("runs/0", "runs/1", figures="png").read_text("utf-8")
    assert Path("report-figures/1-comparison-learning-curves.png").read_bytes().startswith(b"<png")
    assert read_card_titles(fwdfwd.report("runs")) == read_card_titles("report.html")


@pytest.mark.parametrize("plot", [figures.samples, figures.mistakes, figures.receptive_fields])
def test_image_figures_render_as_png_with_a_signature(plot):
    image = render_figure(plot(train_small(save_noisy_data(classes=2), recipe="paper")), "png")
    assert image[1:4] == b"PNG"
    Path("figure.png").write_bytes(image)
    assert has_signature(Path("figure.png"), FIGURE_SIGNATURE.encode())


@pytest.mark.parametrize(
    ("values", "series_count", "y_label"),
    [
        ([1, 2, 4, 8, 16], 2, "validation error (%)"),
        (list("abcde"), 2, "first"),
        (list("abcde"), 4, "first"),
        (list(range(25)), 1, "best cells"),
    ],
    ids=["lines", "dots", "heat map", "best cells"],
)
def test_the_plot_by_setting_depends_on_the_grid(values, series_count, y_label):
    cells = [
        Cell(
            grid="",
            values={"first": value, "second": second},
            runs=[Outcome(summary=Summary.model_construct(validation_error=error))],
        )
        for error, (value, second) in enumerate(product(values, range(series_count)), 1)
    ]
    axes = figures.by_setting(cells).axes[0]
    assert axes.get_ylabel() == y_label
    if series_count == 4:
        assert axes.images[0].get_array().flatten().tolist() == list(range(1, 21))
    else:
        assert len(axes.containers) == series_count


def test_only_a_report_is_overwritten():
    Path("existing.html").write_text("existing")
    run = train_small(method="backprop")
    assert "is not a report" in run_command("report", run.path, "--out", "existing.html").stderr
    assert Path("existing.html").read_text() == "existing"
    assert run_command("report", run.path, "--out", "existing.html", "--overwrite").exit_code == 0
    assert "Weights" in read_card_titles("existing.html")
    assert "is not a run" in run_command("report", "absent").stderr
    assert not Path("absent").exists()


def test_a_figure_replaces_only_a_figure_from_a_report():
    run = train_small(method="backprop")
    for _ in range(2):
        fwdfwd.report(run, figures="png")
    path = run.path / "report-figures" / "losses.png"
    path.write_text("edited")
    with pytest.raises(fwdfwd.RunError, match=r"losses\.png.*--overwrite"):
        fwdfwd.report(run, figures="png")
    assert path.read_text() == "edited"


def test_table_contents_ids_and_directories_are_omitted_by_default(tmp_path):
    x, y = make_blobs(200, (1,), 2)
    y[::7] = 1 - y[::7]
    rows = [f"SECRET{n:04},{x[n, 0]:.2f},hidden{n % 3},{y[n]}" for n in range(200)]
    path = tmp_path / "data.csv"
    path.write_text("\n".join(["customer_id,value,plan,label", *rows]))
    run = train_small(path, target="label", method="backprop")
    page = fwdfwd.report(run).read_text("utf-8")
    assert re.search(r'<td data-name="Row">\d+</td>', page)
    assert not re.search(r"SECRET|hidden\d", page)
    assert run_command("report", run.path, "--include-contents").exit_code == 0
    assert re.search(r"(?s)SECRET.*hidden\d", (run.path / "report.html").read_text("utf-8"))
    path.unlink()
    assert tmp_path.name not in fwdfwd.report(run).read_text("utf-8")


def test_a_sweep_report_has_file_names_without_directories():
    error = "Cannot write /home/user name/sweep/metrics.json: No space left, in run 1/2"
    cells = [
        Cell(grid="", values={"recipe": f"/home/user/{name}.toml"}, runs=[Outcome(error=error)])
        for name in "ab"
    ]
    Path("sweep").mkdir()
    Path("sweep", MARKER_FILE).touch()
    Sweep(cells=cells, notes=[r"C:\Users\user\data.csv is small"], path=Path("sweep")).save()
    page = fwdfwd.report("sweep").read_text("utf-8")
    assert "Cannot write metrics.json: No space left, in run 1/2" in page
    assert ">data.csv is small" in page
    assert ">b.toml<" in page
    assert "/home" not in page


def test_the_page_fits_a_browser_at_desktop_and_phone_widths(drawing):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    run, data = train_on_unsafe_text()
    vary = {"learning_rate": [0.01, 1e9], "widths": [[8], [8, 8]]}
    sweep = fwdfwd.sweep(
        save_noisy_data(), vary, recipe="paper", settings={"epochs": 2}, seeds=2, jobs=1
    )
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        messages = []
        page.on("console", lambda message: messages.append(message.text))
        page.on("dialog", lambda dialog: messages.append(dialog.dismiss()))
        for path in fwdfwd.report(run, data=data, include_contents=True), fwdfwd.report(sweep):
            page.goto(path.absolute().as_uri())
            for width in 1280, 360:
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                sizes = page.evaluate("[...document.images].map(i => i.naturalWidth && i.width)")
                assert len(sizes) > 5
                assert min(sizes) > 300
            assert page.title().endswith("fwdfwd")
    assert not messages
