"""The HTTP routes and their access control, on a server that the tests start on the loopback interface."""

import io
from urllib.parse import urlsplit

from PIL import Image

from ds3l_fast.review_app.auth import SECURITY_HEADERS
from tests.support.review import send_request

LABEL_REQUEST = {"labels": {"20": "red"}}
STATIC_MEDIA_TYPES = {
    "": "text/html",
    "main.js": "text/javascript",
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
}


def test_static_files_have_their_media_types(url):
    for path, media_type in STATIC_MEDIA_TYPES.items():
        response = send_request(url, path)
        assert (response.status, response.headers.get_content_type()) == (200, media_type), path


def test_every_response_has_security_headers(url):
    assert "default-src 'none'" in SECURITY_HEADERS["Content-Security-Policy"]
    for path, body in ("", None), ("main.js", None), ("missing.js", None), ("/", None), ("api/undo", {"unused": 0}):
        headers = send_request(url, path, body).headers
        assert {name: headers[name] for name in SECURITY_HEADERS} == SECURITY_HEADERS, path


def test_request_without_token_is_forbidden(url, table):
    for path in "/", "/main.js", "/wrong/", "/wrong/main.js", "/wrong/thumbnails/small/0":
        assert send_request(url, path).status == 403, path
    assert send_request(url, "/wrong/api/label", LABEL_REQUEST).status == 403
    assert not table.exists()


def test_foreign_host_or_origin_header_is_forbidden(url, table):
    origins = "http://photos.example", "http://127.0.0.1:1", "null"
    for headers in {"Host": "photos.example"}, *({"Origin": origin} for origin in origins):
        assert send_request(url, "main.js", **headers).status == 403, headers
        assert send_request(url, "api/label", LABEL_REQUEST, **headers).status == 403, headers
    assert not table.exists()


def test_same_origin_request_writes_label(url, table):
    assert send_request(url, "api/label", LABEL_REQUEST, Origin=f"http://{urlsplit(url).netloc}").status == 200
    assert table.exists()


def test_malformed_label_request_is_rejected(url, table):
    for body in {"labels": {"102": "red"}}, {"labels": {"-1": "red"}}, {"labels": {"1": 1}}, {"labels": []}, [1]:
        assert send_request(url, "api/label", body).status == 400, body
    assert not table.exists()


def test_path_outside_static_directory_is_not_found(url):
    for path in "../routes.py", "..%2Froutes.py", "%2e%2e/routes.py":
        assert send_request(url, path).status == 404, path


def test_unknown_thumbnail_is_not_found(url):
    for path in "thumbnails/small/102", "thumbnails/small/-1", "thumbnails/huge/0":
        assert send_request(url, path).status == 404, path


def test_small_image_is_served_at_its_own_size(url):
    assert Image.open(io.BytesIO(send_request(url, "thumbnails/small/101").body)).size == (40, 30)
