"""The download of pretrained weights, against a mock hub on the loopback interface."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants, file_download

from ds3l_fast import InputError
from ds3l_fast.models import weights_download
from ds3l_fast.models.timm_backbone import TimmBackbone


class MockHubHandler(BaseHTTPRequestHandler):
    """Responds to HEAD with each of `server.error_statuses`, and then with `server.content`."""

    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        is_error = self.command == "HEAD" and self.server.error_statuses
        self.send_response(self.server.error_statuses.pop(0) if is_error else 200)
        for header in {"ETag": '"1"', "X-Repo-Commit": 40 * "a", "Content-Length": len(self.server.content)}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def set_hub_port(tmp_path, monkeypatch):
    def set_port(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        for module in constants, file_download:  # older clients import the template by name
            template = endpoint + "/{repo_id}/{revision}/{filename}"
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url("a/b", "c").startswith(endpoint), "requests would bypass the mock"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(weights_download, "RETRY_DELAYS_SECONDS", (0, 0))
    return set_port


@pytest.fixture
def hub(set_hub_port):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.tensors, server.error_statuses = timm.create_model("test_resnet").state_dict(), []
        server.content = safetensors.torch.save(server.tensors)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_port(server.server_port)
        yield server
        server.shutdown()


def load_backbone():
    return TimmBackbone("test_resnet", "pretrained", 32).timm


def test_download_is_announced_retried_and_cached(hub, capsys):
    hub.error_statuses = [503]
    assert torch.equal(load_backbone().conv1[0].weight, hub.tensors["conv1.0.weight"])
    messages = capsys.readouterr().err
    assert "Downloading timm/test_resnet" in messages and "Attempt 1 of 3 failed" in messages and "503" in messages
    hub.error_statuses = [500]
    load_backbone()
    assert hub.error_statuses == [500] and not capsys.readouterr().err


def test_huge_timeouts_from_environment_do_not_overflow(hub, monkeypatch):
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        monkeypatch.setattr(constants, name, 10**12)
    assert torch.equal(load_backbone().conv1[0].weight, hub.tensors["conv1.0.weight"])
    assert constants.HF_HUB_ETAG_TIMEOUT == 10**12


def test_client_error_is_not_retried(hub):
    hub.error_statuses = [403]
    with pytest.raises(InputError, match="HTTP 403"):
        load_backbone()


@pytest.mark.parametrize(("is_listening", "cause"), [(False, "refused"), (True, "timed out")])
def test_unreachable_hub_error_names_cause(is_listening, cause, set_hub_port, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        set_hub_port(server.getsockname()[1])
        with pytest.raises(InputError, match=f"model.safetensors: .*{cause}.*--init FILE"):
            load_backbone()


def test_offline_mode_is_named(hub, monkeypatch):
    hub.error_statuses = [403]  # for a client that has cached an online session
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        load_backbone()
