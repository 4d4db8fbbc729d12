"""Rendering of boxes and labels."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from peakbox import Detection
from peakbox.errors import BadParameter
from peakbox.imaging import fonts
from peakbox.imaging.drawing import draw_boxes, draw_on_copy


def save_font(path, character, top):
    """Save a font with one glyph: a block of height `top`, in 1/1000 em."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, top), (1000, top), (1000, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "block"])
    font.setupCharacterMap({ord(character): "block"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "block": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "block": (1000, 0)})
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.save(path)


@pytest.fixture
def two_fonts(tmp_path, monkeypatch):
    save_font(tmp_path / "han.ttf", "猫", 1000)
    save_font(tmp_path / "thai.TTF", "ก", 500)
    (tmp_path / "a.ttf").write_text("not a font")
    monkeypatch.setattr(fonts, "_FONT_DIRECTORIES", [str(tmp_path), str(tmp_path / "absent")])
    caches = (fonts._list_installed_fonts, fonts._find_font)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_font_fallback_is_per_character(two_fonts):
    column_sums = (np.asarray(fonts.render_text("猫ก猫", 40)) > 127).sum(0)
    assert column_sums[[15, 45, 75]].tolist() == [30, 15, 30]


def test_missing_glyph_does_not_hide_other_characters(two_fonts):
    assert (np.asarray(fonts.render_text("猫Ж", 40)) > 127).sum(0)[15] == 30


def test_box_outline_is_drawn_inside_edges_on_copy():
    pixels = np.zeros((100, 200, 3), np.uint8)
    detection = Detection(label="a\nb", class_id=0, score=0.5, box=(20, 40, 180, 90))

    drawn = np.asarray(draw_on_copy(pixels, (200, 100), [detection])).any(2)

    assert np.flatnonzero(drawn[60]).tolist() == [20, 21, 178, 179]
    assert np.flatnonzero(drawn[:, 150]).tolist() == [40, 41, 88, 89]
    assert drawn[24, 20:50].all()
    assert not pixels.any()


def test_oversized_label_is_clipped_and_size_mismatch_is_rejected():
    pixels = np.zeros((5, 5, 3), np.uint8)
    detection = Detection(label="long" * 999, class_id=0, score=1, box=(4, 4, 5, 5), track_id=7)
    assert np.asarray(draw_on_copy(pixels, (5, 5), [detection]))[0].all()
    with pytest.raises(BadParameter, match="for an image of 6x5"):
        draw_on_copy(pixels, (6, 5), [])


def test_in_place_drawing_equals_drawing_on_copy():
    pixels = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    rectangles = [(-5, -5, 200, 200), (80, 50, 81, 51), (95, 70, 99, 99), (10, 30, 10, 40)]
    boxes = [
        Detection(label="label" * 2**index, class_id=index, score=0.5, box=rectangle)
        for index, rectangle in enumerate(rectangles)
    ]
    expected = draw_on_copy(pixels, (90, 60), boxes)
    draw_boxes(pixels, boxes)
    np.testing.assert_array_equal(pixels, expected)
