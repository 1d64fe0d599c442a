"""Downloads pretrained weights from the Hugging Face Hub, with bounded timeouts and visible retries."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError

from ds3l_fast.core.logging import is_quiet, logger
from ds3l_fast.standalone.errors import InputError, summarize_error

RETRY_DELAYS_SECONDS = (1, 2)
# The upper bound for HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT. Above 24 days, poll() overflows.
MAX_TIMEOUT_SECONDS = 600
OFFLINE_HINT = (
    "To work offline, copy that file from another machine and pass it as --init FILE, or train from scratch with "
    "--model small. HF_ENDPOINT selects a mirror, and HTTPS_PROXY a proxy."
)


def download_weights(hub_id: str, configured_filename: str | None) -> str:
    """Return the local path of the weights in the repository `hub_id`. A cached file needs no request.

    The arguments are `hf_hub_id` and `hf_hub_filename` of a pretrained config in timm.

    Raises:
        InputError: The download failed. The message names the cause.
    """
    repository, _, revision_name = hub_id.partition("@")
    revision, filenames = revision_name or None, _list_filenames(configured_filename)
    for filename in filenames:
        if isinstance(path := hub.try_to_load_from_cache(repository, filename, revision=revision), str):
            return path
    logger.info(f"Downloading {repository} from {constants.ENDPOINT}. The weights are cached for later runs.")
    with _configure_hub_client():
        for filename in filenames:
            url = hub.hf_hub_url(repository, filename, revision=revision)
            try:
                _request_metadata(url)
                return hub.hf_hub_download(repository, filename, revision=revision)
            except Exception as error:  # the errors of the client and of its HTTP library have no common base class
                if filename == filenames[-1] or not isinstance(error, EntryNotFoundError):
                    raise InputError(f"Cannot download {url}: {_describe_error(error)}. {OFFLINE_HINT}") from error
    raise AssertionError("filenames is empty")


def _list_filenames(configured_name: str | None) -> list[str]:
    """Return the names to try: the safetensors form first, as in timm."""
    name = configured_name or "pytorch_model.bin"
    if not name.endswith(".bin"):
        return [name]
    return [name.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors", name]


def _request_metadata(url: str) -> None:
    """Raise if `url` is unreachable. `hf_hub_download` would retry for minutes, and then omit the cause."""
    for attempt, delay in enumerate((*RETRY_DELAYS_SECONDS, None), 1):
        try:
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            return
        except Exception as error:
            if delay is None or not _is_transient(error):
                raise
            attempt_count = len(RETRY_DELAYS_SECONDS) + 1
            logger.info(f"Attempt {attempt} of {attempt_count} failed: {_describe_error(error)}. Retry in {delay} s.")
            time.sleep(delay)


def _get_status_code(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_transient(error: Exception) -> bool:
    if status_code := _get_status_code(error):
        return status_code == HTTPStatus.TOO_MANY_REQUESTS or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
    return not constants.HF_HUB_OFFLINE


def _describe_error(error: Exception) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the file is not in the Hugging Face cache"
    if status_code := _get_status_code(error):
        login_hint = " (a gated model needs HF_TOKEN)" if status_code == HTTPStatus.UNAUTHORIZED else ""
        return f"the server returned HTTP {status_code}{login_hint}"
    return f"{type(error).__name__}, {summarize_error(error).rstrip('.')}"


@contextmanager
def _configure_hub_client() -> Iterator[None]:
    """Bound the client's timeouts, which take precedence over arguments, and show its retries of a broken transfer."""
    timeouts = constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT
    transfer_logger = logging.getLogger("huggingface_hub.file_download")
    log_level = transfer_logger.level
    constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = (
        min(timeout, MAX_TIMEOUT_SECONDS) for timeout in timeouts
    )
    transfer_logger.setLevel(logging.ERROR if is_quiet() else logging.WARNING)
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = timeouts
        transfer_logger.setLevel(log_level)
