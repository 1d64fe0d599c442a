"""Settings and an HTTP client for tests of the review app."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit

from ds3l_fast.review_app.snapshot import View

NEW_CLASS = "<img src=x> yellow"
TIMEOUT_SECONDS = 30


class HttpResponse(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage


def send_request(base_url, path="", body=None, **headers):
    """GET `path`, or POST `body` to it as JSON. A path without a leading slash is relative to `base_url`."""
    url = urlsplit(base_url)
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=TIMEOUT_SECONDS)
    path = path if path.startswith("/") else url.path + path
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        result = HttpResponse(response.status, response.read(), response.headers)
    connection.close()
    return result


def remove_label_files(table):
    """Remove `table` and the files that accompany it."""
    for file in table.parent.glob(f"{table.stem}.*"):
        file.unlink()


def get_tiles(session, kind, name=""):
    return session.get_page(session.open_list(View(kind, name))["id"], 0)["tiles"]


def find_rows(session, class_name):
    return [tile["row"] for tile in get_tiles(session, "class", class_name)]
