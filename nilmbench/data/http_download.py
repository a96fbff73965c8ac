"""Resumable, checksummed HTTP download of a public dataset's archive. No other module downloads readings."""

import hashlib
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3

from nilmbench.core.errors import NilmbenchError
from nilmbench.data.archives import check_free_space
from nilmbench.data.public_datasets import PublicDataset
from nilmbench.version import __version__

BLOCK_BYTES = 1 << 16  # the most that a dropped connection loses
READ_TIMEOUT_SECONDS = 30
RETRY_DELAYS_SECONDS = (0.0, 1.0, 4.0, 15.0)  # before consecutive attempts that made no progress
MAX_RETRY_AFTER_SECONDS = 300
FILE_SIGNATURES = {".zip": b"PK", ".7z": b"7z\xbc\xaf\x27\x1c"}
RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)

DownloadProgress = Callable[[int, int | None], None]  # downloaded bytes, total bytes


class _RetryableError(Exception):
    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


_RETRYABLE_ERRORS = (
    _RetryableError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)


def has_checksum(path: Path, expected_checksum: str) -> bool:
    """Return whether the file `path` has `expected_checksum`, given as ALGORITHM:HEX."""
    return _compute_checksum(path, expected_checksum) == expected_checksum


def download_file(source: PublicDataset, partial_path: Path, report_progress: DownloadProgress) -> None:
    """Append the missing bytes of `source` to `partial_path`, and verify its checksum.

    Raises:
        NilmbenchError: The download failed. `partial_path` is kept for resuming, unless it is complete and has the
            wrong checksum.
    """
    with requests.Session() as session:
        try:
            _download_with_retries(session, source, partial_path, report_progress)
        except (requests.RequestException, ValueError) as error:  # ValueError: a malformed redirect
            raise NilmbenchError(
                f"Cannot download {_redact_url(source.url)}: the address or a redirect from it is not usable "
                f"({_redact_url(str(error))}). {_format_manual_hint(source)}"
            ) from None
        except OSError as error:
            raise NilmbenchError(
                f"Cannot write in {partial_path.parent}: {error.strerror}. Nothing was stored. Free some space, and "
                "the same command resumes."
            ) from None
    actual_checksum = _compute_checksum(partial_path, source.checksum)
    if actual_checksum != source.checksum:
        partial_path.unlink()
        raise NilmbenchError(
            f"{_redact_url(source.url)} gave a file with the checksum {actual_checksum}, where {source.checksum} was "
            "expected. It was deleted, and nothing was stored. Try again, or give another address with --mirror."
        )


def _download_with_retries(
    session: requests.Session, source: PublicDataset, partial_path: Path, report_progress: DownloadProgress
) -> None:
    delays = iter(RETRY_DELAYS_SECONDS)
    while source.size is None or _get_size(partial_path) < source.size:
        size_before = _get_size(partial_path)
        try:
            _download_remainder(session, source, partial_path, report_progress)
            return
        except _RETRYABLE_ERRORS as error:
            if _get_size(partial_path) > size_before:
                delays = iter(RETRY_DELAYS_SECONDS)
            delay = next(delays, None)
            retry_after = error.retry_after_seconds if isinstance(error, _RetryableError) else 0.0
            if delay is None or retry_after > MAX_RETRY_AFTER_SECONDS:
                raise NilmbenchError(
                    f"Cannot download {_redact_url(source.url)}: {_format_root_cause(error)}. The same command "
                    f"resumes from the {_get_size(partial_path):,} downloaded bytes. --mirror takes another address."
                ) from None
            time.sleep(max(delay, retry_after))


def _download_remainder(
    session: requests.Session, source: PublicDataset, partial_path: Path, report_progress: DownloadProgress
) -> None:
    stored_bytes = _get_size(partial_path)
    # Under a content encoding, offsets in the response would not be offsets in the file.
    headers = {"Accept-Encoding": "identity", "User-Agent": f"nilmbench/{__version__}"}
    if stored_bytes:
        headers["Range"] = f"bytes={stored_bytes}-"
    with session.get(source.url, headers=headers, stream=True, timeout=READ_TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and stored_bytes:
            _check_already_complete(source, partial_path)
            return
        offset, total_bytes = _parse_content_range(response, source, stored_bytes)
        blocks = response.iter_content(BLOCK_BYTES)
        block = next(blocks, b"")
        if offset == 0:
            _check_signature(block, response, source)
        _check_total_size(total_bytes, source, partial_path)
        total_bytes = total_bytes or source.size
        check_free_space(partial_path.parent, (total_bytes or 0) - stored_bytes, f"Downloading {source.file}")
        with partial_path.open("ab") as file:
            while block and (not total_bytes or offset < total_bytes):
                # A server without range support repeats the stored bytes. Skipping them never shortens the file.
                file.write(block[max(stored_bytes - offset, 0) :])
                offset += len(block)
                report_progress(offset, total_bytes)
                block = next(blocks, b"")
    if offset < (total_bytes or stored_bytes):
        raise _RetryableError("the connection was closed early")


def _check_already_complete(source: PublicDataset, partial_path: Path) -> None:
    """HTTP 416 means that the download is complete, or that the address now serves something shorter."""
    if source.size is not None or not has_checksum(partial_path, source.checksum):
        raise _build_shorter_resource_error(source, partial_path)


def _check_total_size(total_bytes: int | None, source: PublicDataset, partial_path: Path) -> None:
    if total_bytes and source.size and total_bytes != source.size:
        raise NilmbenchError(
            f"{_redact_url(source.url)} has {total_bytes:,} bytes, and {source.file} has {source.size:,}. Nothing was "
            "stored. For a file that you know to be right, give its --checksum."
        )
    if total_bytes and total_bytes < _get_size(partial_path):
        raise _build_shorter_resource_error(source, partial_path)


def _build_shorter_resource_error(source: PublicDataset, partial_path: Path) -> NilmbenchError:
    return NilmbenchError(
        f"{_redact_url(source.url)} has nothing after the {_get_size(partial_path):,} bytes downloaded so far, so it "
        f"does not serve {source.file} now: it may be a sign-in page. The same command resumes from {partial_path}; "
        f"delete that file to start again. {_format_manual_hint(source)}"
    )


def _parse_content_range(
    response: requests.Response, source: PublicDataset, stored_bytes: int
) -> tuple[int, int | None]:
    """Return the file offset at which `response` starts, and the file's size if the response states it."""
    status = f"the server answered {response.status_code} {response.reason}"
    if response.status_code in RETRYABLE_STATUS_CODES:
        retry_after = _parse_retry_after(response)
        raise _RetryableError(f"{status}, with Retry-After {retry_after:.0f} s" if retry_after else status, retry_after)
    if response.status_code == HTTPStatus.OK:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() and "Content-Encoding" not in response.headers else None
    content_range = re.fullmatch(rf"bytes {stored_bytes}-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if response.status_code == HTTPStatus.PARTIAL_CONTENT and content_range:
        return stored_bytes, None if content_range[1] == "*" else int(content_range[1])
    if response.status_code == HTTPStatus.FORBIDDEN:
        status += ", as some publishers do to any program but a browser"
    raise NilmbenchError(f"Cannot download {_redact_url(source.url)}: {status}. {_format_manual_hint(source)}")


def _parse_retry_after(response: requests.Response) -> float:
    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0.0


def _check_signature(first_block: bytes, response: requests.Response, source: PublicDataset) -> None:
    if not first_block:
        raise _RetryableError("the server sent an empty response")
    suffix = Path(source.file).suffix
    signature = FILE_SIGNATURES[suffix]
    if signature.startswith(first_block[: len(signature)]):
        return
    is_html = "html" in response.headers.get("Content-Type", "") or first_block.lstrip().startswith(b"<")
    content = "a web page, perhaps a sign-in page," if is_html else f"something other than a {suffix} file"
    raise NilmbenchError(
        f"{_redact_url(source.url)} gave {content} instead of {source.file}. {_format_manual_hint(source)}"
    )


def _format_manual_hint(source: PublicDataset) -> str:
    layout_option = f" --layout {source.layout}" if source.layout else ""
    return (
        "Nothing was stored. Give another address with --mirror, or fetch the file in a browser and run "
        f"`nilmbench convert {source.file}{layout_option}`."
    )


def _format_root_cause(error: BaseException) -> str:
    """The requests library wraps the socket's error in three others."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return _redact_url(str(error))


def _redact_url(text: str) -> str:
    """Remove the credentials and query string of any URL in `text`."""
    return re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", text)


def _compute_checksum(path: Path, expected_checksum: str) -> str:
    algorithm = expected_checksum.partition(":")[0]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{digest.hexdigest()}"


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
