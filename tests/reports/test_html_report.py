"""report.html."""

import html
import re
import shutil

import pytest

from ds3l_fast import Run
from ds3l_fast.reports.html_report import HtmlReport


@pytest.fixture(scope="module")
def page(photo_run, tmp_path_factory):
    """The report, rendered from a copy of the run directory."""
    return HtmlReport(Run(shutil.copytree(photo_run[1].path, tmp_path_factory.mktemp("report") / "run"))).render()


def test_results_come_before_training_details(page, photo_run):
    markers = [
        "Expected accuracy",
        "Open-set accuracy",
        "ds3l suggest RUN",
        f"{photo_run[1].result['groups'][0]['images']} like these",
        "Near the rejection threshold",
        "Loss curves",
    ]
    assert sorted(markers, key=page.index) == markers


def test_class_names_are_escaped(page):
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_thumbnails_are_embedded(page, photo_run):
    image_id = photo_run[1].result["groups"][0]["typical"][0]
    assert f'title="{image_id.replace("<i>", "&lt;i&gt;")}" src="data:image/jpeg' in page


def test_rejected_images_have_no_class_caption(page):
    section = page[page.index("Narrowly rejected") : page.index("<h2>Training")]
    assert "<img" in section and "red" not in re.sub("<[^>]*>", "", section)


def test_caption_has_filename_and_confidence(page, photo_run):
    image_id = photo_run[1].result["groups"][0]["typical"][0]
    (confidence,) = (row["confidence"] for row in photo_run[1].scores() if row["id"] == image_id)
    filename = html.escape(image_id.rpartition("/")[2])
    assert f'<figcaption>{filename}<br><strong title="Confidence">{confidence:.0%}</strong>' in page
