"""`peakbox eval --report`, in Chromium."""

import base64
import io
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from peakbox.evaluation.report import gallery
from peakbox.system import tuning
from tests.support.blobs import draw_scene, replace_card_fields
from tests.support.jobs import run_cli_in_process

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

MARKUP = "\"'><img src=x onerror=alert(1)>{{7*7}}"
FIRST_BOX, SECOND_BOX = (20, 30, 100, 90), (150, 100, 240, 180)
# For each image, the colored boxes that the model detects, and the annotations.
IMAGES = {
    "right": ({"red": FIRST_BOX, "green": SECOND_BOX}, [("red", FIRST_BOX), ("green", SECOND_BOX)]),
    "confused": ({"green": FIRST_BOX}, [("red", FIRST_BOX)]),
    "loose": ({"red": FIRST_BOX}, [("red", (60, 30, 140, 90))]),
    "unlabeled": ({"red": SECOND_BOX}, []),
    MARKUP: ({}, [("red", FIRST_BOX), (MARKUP, SECOND_BOX)]),
}


@pytest.fixture(scope="module")
def dataset_directory(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    for name, (drawn, labels) in IMAGES.items():
        # Stored rotated, so that the boxes fit only if EXIF orientation is applied.
        exif = Image.Exif()
        exif[0x0112] = 6
        draw_scene(**drawn).rotate(90, expand=True).save(directory / f"{name}.png", exif=exif)
        shapes = [{"label": label, "points": [box[:2], box[2:]]} for label, box in labels]
        (directory / f"{name}.json").write_text(json.dumps({"shapes": shapes, "imagePath": ""}))
    for _ in range(2):  # the first report must not disturb the second
        result = run_cli_in_process(
            directory, "eval", "--annotations", ".", "--url", server.url, "--report", "out"
        )
        assert "report to out/index.html" in result.stderr
    return directory


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def open_report(browser, directory):
    """Open the report at mobile width. It must make no request and raise no error."""
    page, events = browser.new_page(viewport={"width": 380, "height": 700}), []
    url = directory.as_uri()
    page.on("pageerror", events.append)
    page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))
    page.on("request", lambda item: item.url.startswith((url, "data:")) or events.append(item))
    page.goto(f"{url}/index.html")
    yield page
    page.close()
    assert events == []


@pytest.fixture
def page(browser, dataset_directory):
    with open_report(browser, dataset_directory / "out") as page:
        yield page


def get_table_rows(page, section):
    rows = page.locator(f"#{section} tbody tr").all()
    return [[cell.strip() for cell in row.locator("th, td").all_text_contents()] for row in rows]


def get_visible_files(page):
    return page.locator("#gallery figure:visible .file").all_text_contents()


@needs_chromium
def test_tables_count_each_error(page):
    kinds = {name: count for name, count, *_ in get_table_rows(page, "losses")}
    assert kinds == {
        "Classification": "1",
        "Localization": "1",
        "Duplicate": "0",
        "Background": "1",
        "Miss": "2",
    }
    assert sum(int(row[3].rstrip("%")) for row in get_table_rows(page, "losses")) in (99, 100, 101)
    boxes = [(row[0], row[2]) for row in get_table_rows(page, "classes")]
    assert boxes == [("red", "4"), (MARKUP, "1"), ("green", "1")]
    assert get_table_rows(page, "confusion") == [
        ["red", "1", "", "1", "2"],
        [MARKUP, "", "", "", "1"],
        ["green", "", "", "1", ""],
        ["background", "2", "", "", ""],
    ]
    expect(page.locator("#confusion p")).to_contain_text("background column if no detection")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@needs_chromium
def test_gallery_filters_by_class_and_error_type(page):
    assert get_visible_files(page) == [
        f"{MARKUP}.png",
        "confused.png",
        "loose.png",
        "unlabeled.png",
    ]
    page.locator("#losses tr", has_text="Localization").get_by_role("button").click()
    assert get_visible_files(page) == ["loose.png"]
    expect(page.locator("#gallery .error:visible path")).to_have_count(2)

    page.locator("#type").select_option(label="Miss")
    page.locator("#class").select_option(label=MARKUP)
    assert get_visible_files(page) == [f"{MARKUP}.png"]
    assert page.locator("#gallery .error:visible text").all_text_contents() == [MARKUP]
    expect(page.locator("img")).to_have_count(0)


@needs_chromium
def test_unlabeled_object_is_listed_with_aligned_box(page):
    (figure,) = page.locator("#suspects figure").all()
    expected_words = ["red", "0.90", "unlabeled.png", "150,", "100,", "240,", "180"]
    assert figure.locator("figcaption").text_content().split() == expected_words

    image, box = figure.locator("image"), figure.locator("path")
    data = base64.b64decode(image.get_attribute("href").partition(",")[2])
    pixels = np.asarray(Image.open(io.BytesIO(data)), int)
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 1] > 128)
    outer, inner = (
        item.evaluate("one => one.getBoundingClientRect().toJSON()") for item in (image, box)
    )
    scale = pixels.shape[1] / outer["width"]
    drawn = [inner["left"], inner["top"], inner["right"], inner["bottom"]]
    drawn = (np.array(drawn) - [outer["left"], outer["top"]] * 2) * scale
    np.testing.assert_allclose(drawn, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=2.5)


@needs_chromium
def test_filters_and_gallery_agree_after_back(page):
    page.locator("#type").select_option(label="Localization")
    page.goto(page.url + "?other-document")
    page.go_back()
    page.evaluate("new Promise(requestAnimationFrame)")
    expected_count = {"": 4, "1": 1}[page.locator("#type").input_value()]
    assert len(get_visible_files(page)) == expected_count


@needs_chromium
def test_classes_sort_by_column_and_names_stay_visible(page):
    def sort_by(name):
        page.locator("#classes").get_by_role("button", name=name).first.click()
        return [row[0] for row in get_table_rows(page, "classes")]

    assert sort_by("AP") == [MARKUP, "red", "green"]
    assert sort_by("AP") == ["green", "red", MARKUP]
    assert sort_by("Class") == [MARKUP, "green", "red"]

    container = page.locator("#classes .scroll")
    assert container.evaluate("node => (node.scrollLeft = 1e4, node.scrollLeft)") > 200
    name = container.locator("tbody th").last
    assert name.bounding_box()["x"] == pytest.approx(container.bounding_box()["x"], abs=1)


@needs_chromium
def test_gallery_states_whether_it_is_a_selection(
    page, browser, dataset_directory, server, monkeypatch, tmp_path
):
    expect(page.locator("#selection")).to_have_text(
        "Images with errors: 4. This page has all of them."
    )
    monkeypatch.setattr(gallery, "MAX_IMAGES", 2)
    run_cli_in_process(
        dataset_directory, "eval", "--annotations", ".", "--url", server.url, "--report", tmp_path
    )
    with open_report(browser, tmp_path) as limited:
        expect(limited.locator("#selection")).to_contain_text("4. This is a selection of 2")


@needs_chromium
def test_comparison_report_shows_disagreements_and_links_to_each_model(
    browser, dataset_directory, blobs_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(tuning, "tune_process", lambda: None)  # it would outlast the test
    other = tmp_path / f"{MARKUP}.onnx"
    other.write_bytes(replace_card_fields(blobs_model, labels=["red", "lime", "blue"]))
    models = ("--model", blobs_model, "--model", other)
    result = run_cli_in_process(
        dataset_directory, "eval", "--annotations", ".", *models, "--report", tmp_path / "out"
    )
    assert "fewer than 30 images" in result.stderr
    with open_report(browser, tmp_path / "out") as page:
        expect(page.locator(".difference")).to_contain_text(f"{MARKUP} minus blobs: -16.67 AP")
        assert get_table_rows(page, "classes")[2] == ["green", "1", "50.0", "0.0", "-50.0"]
        expect(page.locator("#disagreements h3")).to_have_text(["confused.png", "right.png"])
        expect(page.locator("#disagreements figcaption")).to_have_text(
            [
                "blobs: found 0 of 1, false positives: 1",
                f"{MARKUP}: found 0 of 1, false positives: 0",
                "blobs: found 2 of 2, false positives: 0",
                f"{MARKUP}: found 1 of 2, false positives: 0",
            ]
        )
        expect(page.locator("img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.get_by_role("link", name=MARKUP).click()
        expect(page.locator("h1")).to_have_text(f"{MARKUP} on .")


def test_foreign_index_html_is_not_overwritten(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    result = run_cli_in_process(tmp_path, "eval", "--annotations", ".", "--report", ".")
    assert "not a Peakbox report" in result.stderr
    assert (result.returncode, (tmp_path / "index.html").read_text()) == (1, "mine")
