"""The page at `/`, in Chromium."""

import base64
import io
import itertools
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.blobs import draw_scene, encode_image, replace_card_fields
from tests.support.server import run_server

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

BOXES = {"red": (32, 48, 128, 96), "green": (150, 100, 250, 180)}
FILE = encode_image(draw_scene(**BOXES))
KEY = "s3cret-käy"
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(blobs_model, tmp_path_factory):
    markup_path = tmp_path_factory.mktemp("marked") / "<b>it's.onnx"
    markup_path.write_bytes(replace_card_fields(blobs_model, labels=[MARKUP, "a&b=c", "blue"]))
    # Two boxes saturate its queries, so the candidate limit is reached before all rows pass.
    queries_path = markup_path.with_name("queries.onnx")
    cap = {"kind": "queries", "count": 2}
    queries_path.write_bytes(replace_card_fields(blobs_model, cap=cap, min_score=0.5))
    options = ("--default-model", "blobs", "--api-key", KEY, "--no-rewrite")
    with run_server(blobs_model, markup_path, queries_path, *options) as server:
        yield server


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Chromium with a fake camera, in which the red box moves back and forth."""
    video_path = tmp_path_factory.mktemp("camera") / "scene.mjpeg"
    offsets = [*range(8), *range(8, 0, -1)]
    scenes = [draw_scene(**BOXES | {"red": (32 + x, 48, 128 + x, 96)}) for x in offsets]
    video_path.write_bytes(b"".join(encode_image(scene, "JPEG", quality=95) for scene in scenes))
    arguments = [
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-video-capture={video_path}",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)


@contextmanager
def open_page(browser, url, width=360):
    """Yield a page, and assert that it had no errors and made no cross-origin request."""
    page, errors = browser.new_page(viewport={"width": width, "height": 800}), []
    origin = "/".join(url.split("/")[:3])

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    page.route(lambda address: not address.removeprefix("blob:").startswith(origin), block_request)
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    page.on("filechooser", lambda _: None)  # Chromium must know before the key is pressed
    page.goto(url)
    yield page
    page.close()
    assert errors == []


def enter_api_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(browser, server):
    """Open a phone-sized page, and enter the API key."""
    with open_page(browser, server.url) as page:
        enter_api_key(page)
        expect(page.get_by_role("button", name="Choose an image")).to_be_focused()
        yield page


def assert_red_box_is_aligned(page):
    """Check the box against the page layout and the pixels of the displayed image."""
    image, red = page.locator("#image").bounding_box(), page.locator(".box").last.bounding_box()
    scale = image["width"] / 256
    drawn = [red["x"] - image["x"], red["y"] - image["y"], red["width"], red["height"]]
    assert drawn == pytest.approx([n * scale for n in (32, 48, 96, 48)], abs=3 * scale)
    page.evaluate("document.getElementById('image').decode()")
    screenshot = Image.open(io.BytesIO(page.locator("#preview").screenshot())).convert("RGB")
    for point, color in (((100, 85), (255, 0, 0)), ((220, 160), (0, 255, 0))):
        assert screenshot.getpixel([round(n * scale) for n in point]) == pytest.approx(
            color, abs=30
        )


def select_file(page, name="photo.png", file=FILE):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": file})


def assert_curl_command_returns_displayed_json(page, directory):
    command, env = page.inner_text("#curl"), os.environ | {"PEAKBOX_API_KEY": KEY}
    response = subprocess.check_output(command, shell=True, cwd=directory, env=env)
    assert json.loads(response) == json.loads(page.inner_text("#json"))


def test_keyboard_navigation_and_box_alignment_on_mobile_viewport(page):
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": FILE})
    expect(page.locator("#labels .label")).to_have_text(["red 0.90", "green 0.80"])
    expect(page.locator("dt")).to_have_text(["queue", "decode", "infer", "nms", "total"])
    assert_red_box_is_aligned(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    # Past the sample, the webcam, the model and the slider, to the first class.
    for key in (*["Tab"] * 5, "Space"):
        page.keyboard.press(key)
    expect(page.locator("#labels .label")).to_have_text(["green 0.80"])
    for key in ("Space", "Shift+Tab", "End", *["ArrowLeft"] * 15):
        page.keyboard.press(key)
    expect(page.locator("#labels .label")).to_have_text(["red 0.90"])


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_image_can_be_dropped_or_pasted(page, event):
    page.evaluate(
        """([event, text]) => {
            const data = new DataTransfer();
            const bytes = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
            data.items.add(new File([bytes], "a.png"));
            const Kind = event === "drop" ? DragEvent : ClipboardEvent;
            document.body.dispatchEvent(
                new Kind(event, { dataTransfer: data, clipboardData: data, bubbles: true }));
        }""",
        [event, base64.b64encode(FILE).decode()],
    )
    expect(page.locator("#status")).to_have_text("2 objects in 256\u00d7192 pixels.")


def test_names_are_escaped_and_curl_command_reproduces_displayed_json(page, tmp_path):
    name = f"it's $(touch made) {MARKUP}.png"
    (tmp_path / name).write_bytes(FILE)
    page.get_by_label("Model").select_option("<b>it's")
    select_file(page, name)
    expect(page.locator("#labels .label").first).to_have_text(f"{MARKUP} 0.90")
    expect(page.locator("#file-name")).to_have_text(name)
    assert page.locator("img, b").count() == 1

    for _ in range(2):  # with one class left, then with none
        page.locator("#classes input:checked").first.click()
        assert_curl_command_returns_displayed_json(page, tmp_path)
    assert not (tmp_path / "made").exists()


def test_errors_and_notes_are_shown(page):
    select_file(page, file=b"text")
    expect(page.locator("#status")).to_contain_text("The data is not an image")
    select_file(page, file=encode_image(draw_scene(**BOXES, blue=(0, 0, 9, 9))))
    expect(page.get_by_label("Notes")).to_contain_text("boxes may be missing")
    select_file(page)
    expect(page.locator("#status")).to_contain_text("2 objects")
    expect(page.get_by_label("Notes")).to_be_hidden()


def test_candidate_limit_note_matches_curl_command(page, tmp_path):
    file = encode_image(draw_scene(**BOXES, blue=(0, 0, 30, 30)))
    (tmp_path / "photo.png").write_bytes(file)
    page.get_by_label("Model").select_option("queries")
    select_file(page, file=file)
    expect(page.locator("#status")).to_contain_text("3 objects")
    for threshold, note_count in (("0.85", 0), ("0.75", 1)):
        page.get_by_label("Minimum score").fill(threshold)
        expect(page.locator("#notes li")).to_have_count(note_count)
        assert_curl_command_returns_displayed_json(page, tmp_path)


def test_slider_follows_model_default_until_user_moves_it(page):
    model, slider = page.get_by_label("Model"), page.get_by_label("Minimum score")
    model.select_option("queries")
    expect(slider).to_have_value("0.5")
    slider.fill("0.85")
    model.select_option("blobs")
    select_file(page)
    expect(page.locator("#labels .label")).to_have_text(["red 0.90"])
    expect(slider).to_have_value("0.85")


def start_webcam(page):
    page.context.grant_permissions(["camera"])
    page.get_by_role("button", name="Start webcam").click()


def expect_tracks(page, *prefixes):
    patterns = [re.compile(rf"^{prefix} 0\.\d\d$") for prefix in prefixes]
    expect(page.locator("#labels .label")).to_have_text(patterns)


def test_webcam_tracks_objects_and_keeps_api_key_out_of_url(page):
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket))
    page.evaluate(
        """() => {
            const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
            navigator.mediaDevices.getUserMedia = async (options) =>
                (window.camera = await open(options));
        }"""
    )
    start_webcam(page)
    expect_tracks(page, "#1 red", "#2 green")
    (socket,) = sockets
    assert socket.url.endswith("/v1/stream?model=blobs&min_score=0.3&track=true")
    results = [json.loads(socket.wait_for_event("framereceived")) for _ in range(10)]
    red_detections = [result["detections"][0] for result in results]
    assert {detection["track_id"] for detection in red_detections} == {1}
    assert len({detection["box"][0] for detection in red_detections}) > 1
    pixel = page.evaluate("[...frame.getContext('2d').getImageData(100, 85, 1, 1).data]")
    assert pixel == pytest.approx([255, 0, 0, 255], abs=40)

    page.locator("#classes input").first.click(delay=200)  # across several frames
    expect_tracks(page, "#2 green")
    page.locator("#classes input").first.click()
    page.get_by_label("Minimum score").fill("0.85")
    expect_tracks(page, "#1 red")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    with sockets[-1].expect_event("close"):
        select_file(page)
    expect(page.locator("#labels .label")).to_have_text(["red 0.90"])
    assert page.evaluate("camera.active") is False


def test_webcam_errors_name_cause(page):
    page.context.grant_permissions([])
    page.get_by_role("button", name="Start webcam").click()
    expect(page.locator("#status")).to_contain_text("Camera access is denied")

    model = {"name": "removed", "device": "cpu", "card": {"min_score": 0.3}}
    page.route("**/v1/models", lambda route: route.fulfill(json={"models": [model]}))
    start_webcam(page)
    expect(page.locator("#status")).to_contain_text("no model 'removed'")
    expect(page.get_by_role("button", name="Start webcam")).to_be_visible()


def test_every_format_is_displayed_oriented_with_aligned_boxes(page):
    pillow_heif.register_heif_opener()
    original, exif = draw_scene(**BOXES), Image.Exif()
    rotated = original.transpose(Image.Transpose.ROTATE_90)
    exif[0x0112] = 6
    files = {name: encode_image(original, name) for name in ("BMP", "GIF")}
    for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"):
        files[name] = encode_image(rotated, name, exif=exif.tobytes())
    for name, file in files.items():
        select_file(page, name, file)
        expect(page.get_by_alt_text(name)).to_be_visible()
        expect(page.locator("#status")).to_have_text("2 objects in 256\u00d7192 pixels.")
        assert_red_box_is_aligned(page)


def test_invalid_api_key_shows_error_and_valid_key_survives_reload(browser, server):
    with open_page(browser, server.url) as page:
        for invalid_key in (f"\u201c{KEY}\u201d", f"{KEY}\u200b", f"a\x00{KEY}"):
            enter_api_key(page, "wrong")
            expect(page.locator("#status")).to_have_text("That API key is wrong.")
            enter_api_key(page, invalid_key)
            expect(page.locator("#status")).to_contain_text("extra characters")
        enter_api_key(page, f" {KEY} ")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("blobs")
        expect(page.get_by_label("API key")).to_be_hidden()


def test_page_reports_unreachable_server_and_reconnects_with_new_models(
    browser, blobs_model, tmp_path
):
    renamed = tmp_path / "next.onnx"
    renamed.write_bytes(replace_card_fields(blobs_model, labels=["rose", "leaf", "sky"]))
    with (
        run_server(blobs_model, "--no-rewrite") as first,
        open_page(browser, first.url) as page,
        open_page(browser, first.url) as sample_page,
        open_page(browser, first.url) as webcam_page,
    ):
        expect(page.get_by_label("Model")).to_have_value("blobs")
        start_webcam(webcam_page)
        expect_tracks(webcam_page, "#1 red", "#2 green")
        first.process.terminate()
        first.process.wait(60)
        select_file(page)
        sample_page.get_by_role("button", name="Try a sample").click()
        for open_tab in (page, sample_page, webcam_page):
            expect(open_tab.locator("#status")).to_contain_text("The server is unreachable")
        with run_server(renamed, "--no-rewrite", "--port", first.http.base_url.port):
            expect(page.locator("#labels .label")).to_have_text(["rose 0.90", "leaf 0.80"])
            expect(page.get_by_label("Model")).to_have_value("next")
            expect(sample_page.get_by_alt_text("coffee.jpg")).to_be_visible()
            expect_tracks(webcam_page, "#1 rose", "#2 leaf")
            webcam_page.get_by_role("button", name="Stop webcam").click()
            expect(webcam_page.locator("#preview")).to_be_hidden()


@pytest.fixture(scope="module")
def cells_server():
    with run_server("cells-centernet", "--no-rewrite") as server:
        yield server


def test_sample_waits_for_model_list_and_its_curl_command_needs_no_file(
    browser, cells_server, tmp_path
):
    with open_page(browser, cells_server.url) as page:
        page.route("**/v1/models", lambda route: route.abort())
        page.reload()
        page.get_by_role("button", name="Try a sample").click()
        expect(page.locator("#status")).to_contain_text("Retrying")
        page.unroute("**/v1/models")
        expect(page.get_by_alt_text("smear.jpg")).to_be_visible()
        assert_curl_command_returns_displayed_json(page, tmp_path)


def get_bounding_rects(page, selector):
    script = """nodes => nodes.map((node) => {
        const { left, top, right, bottom } = node.getBoundingClientRect();
        return [left, top, right, bottom, node.scrollWidth <= node.clientWidth];
    })"""
    return page.locator(selector).evaluate_all(script)


@pytest.mark.parametrize("width", [360, 1280])
def test_sample_image_is_detected_and_dense_labels_do_not_overlap(browser, cells_server, width):
    with open_page(browser, cells_server.url, width) as page:
        expect(page.get_by_label("Model")).to_have_value("cells-centernet")
        page.get_by_role("button", name="Try a sample").click()
        expect(page.locator("#classes")).to_contain_text("WBC \u00d71")

        # No small model detects this many objects, so mock a response with boxes up to every edge.
        corners = itertools.product(range(0, 640, 40), range(0, 480, 60))
        boxes = [[x, y, x + 40, y + 60] for x, y in corners][::-1]
        boxes.append([50, 5, 58, 13])  # one that a label could hide
        detections = [
            {"label": "Platelets", "class_id": 2, "score": 0.9, "box": box} for box in boxes
        ]
        response = {
            "model": "cells-centernet",
            "width": 640,
            "height": 480,
            "detections": detections,
        }
        page.route("**/v1/detect?*", lambda route: route.fulfill(json=response))
        page.get_by_role("button", name="Try a sample").click()
        expect(page.locator("#status")).to_contain_text("129 objects")
        expect(page.locator("#boxes .box")).to_have_count(129)
        expect(page.locator("#hidden-labels-hint")).to_contain_text("Point at a box")

        ((left, top, right, bottom, _),) = get_bounding_rects(page, "#preview")
        labels = get_bounding_rects(page, "#labels .label")
        assert len(labels) > 10
        for x1, y1, x2, y2, is_unclipped in labels:
            assert is_unclipped
            assert min(x1 - left, y1 - top, right - x2, bottom - y2) > -0.1
        tiny = get_bounding_rects(page, "#boxes .box")[0]
        assert not any(a[0] < tiny[0] < a[2] and a[1] < tiny[1] and tiny[3] < a[3] for a in labels)
        for a, b in itertools.combinations(labels, 2):
            assert min(a[2] - b[0], b[2] - a[0], a[3] - b[1], b[3] - a[1]) < 0.1
        page.locator("#preview").click(position={"x": 3, "y": 3})
        expect(page.locator("#hovered .label")).to_have_text("Platelets 0.90")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [360, 1280])
def test_api_reference_works_offline_and_sends_image_with_api_key(browser, server, width):
    with open_page(browser, f"{server.url}/docs", width) as page:
        route = page.locator("details[open]")
        image = {"name": "a.png", "mimeType": "image/png", "buffer": FILE}
        route.locator("[type=file]").set_input_files(image)
        route.locator("[name=classes]").fill("green")
        route.locator("button").click()
        expect(route.locator("pre")).to_contain_text("This server needs its API key")

        page.get_by_label("API key").fill(KEY)
        route.locator("button").click()
        expect(route.locator("pre")).to_contain_text("Status 200")
        expect(route.locator("pre")).to_be_in_viewport(ratio=0.99)
        displayed = json.loads(route.locator("pre").inner_text().partition("\n\n")[2])
        assert [detection["box"] for detection in displayed["detections"]] == [list(BOXES["green"])]
        paths = server.http.get("/openapi.json").json()["paths"]
        expect(page.locator("#routes summary")).to_have_count(len(paths))
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_api_reference_ignores_late_response(browser, cells_server):
    with open_page(browser, f"{cells_server.url}/docs") as page:
        held_routes = []
        page.route("**/v1/detect?min_score=0.1", lambda route: held_routes.append(route))
        section = page.locator("details[open]")
        section.locator("[type=file]").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": FILE}
        )
        for min_score in ("0.1", "0.9"):
            section.locator("[name=min_score]").fill(min_score)
            section.locator("button").click()
        expect(section.locator("pre")).to_contain_text("min_score=0.9")
        held_routes[0].fulfill(json={})
        page.evaluate("fetch('healthz')")  # a round trip, in which the late response would arrive
        assert "min_score=0.9" in section.locator("pre").inner_text()


def test_api_reference_displays_image_response(browser, cells_server):
    with open_page(browser, f"{cells_server.url}/docs") as page:
        section = page.locator("details", has_text="POST /v1/render")
        section.locator("summary").click()
        section.locator("[type=file]").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": FILE}
        )
        section.locator("button").click()
        expect(section.locator("img")).to_have_js_property("naturalWidth", 256)
        expect(section.locator("img")).to_be_in_viewport()
