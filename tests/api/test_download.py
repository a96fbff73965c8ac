"""`download`, against a loopback server that injects faults. Every call uses it as the mirror."""

import hashlib
import http.server
import resource
import shutil
import subprocess
import threading
import time
import zipfile
from pathlib import Path

import py7zr
import pytest
from conftest import BASE_ENVIRONMENT, build_command, make_house_frame
from processes import find_free_port

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core import yaml_io
from nilmbench.data import archives as archives_module
from nilmbench.data import http_download

SIGN_IN_PAGE = b"<!DOCTYPE html><title>Sign in</title>"


class FaultInjectingHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.content`. Each request consumes the next of `server.faults`, if there is one."""

    def do_GET(self):
        content = self.server.content
        fault = self.server.faults.pop(0) if self.server.faults else None
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path, offset))
        if isinstance(fault, tuple):
            return self.send_empty_response(*fault)
        if isinstance(fault, int) or offset >= len(content):
            return self.send_error(fault or 416)
        if fault in ("page", "no ranges"):
            content, offset = SIGN_IN_PAGE if fault == "page" else content, 0
        self.send_response(206 if offset else 200)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - offset))
        self.end_headers()
        self.wfile.write(content[offset : offset + len(content) // 4] if fault == "truncate" else content[offset:])
        return None

    def send_empty_response(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """Simulated houses, packed as the publishers pack theirs."""
    directory = tmp_path_factory.mktemp("published")
    for house in (1, 2, 5):
        nilmbench.simulate(directory / "ukdale", "ukdale", 0.3, house=house, channels=6)
        nilmbench.simulate(directory / "refit", "refit", 0.2, house=house)
    with py7zr.SevenZipFile(directory / "refit.7z", "w") as archive:
        for file in (directory / "refit").iterdir():
            archive.write(file, file.name)
    zip_path = Path(shutil.make_archive(directory / "ukdale", "zip", directory / "ukdale"))
    return {"ukdale": zip_path, "refit": directory / "refit.7z"}


@pytest.fixture
def start_server(archives, empty_workspace, monkeypatch):
    """Start serving a dataset, whose size and checksum become the known ones. Returns the server."""
    monkeypatch.setattr(http_download, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(http_download, "BLOCK_BYTES", 1000)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler)
    server.url, server.requests = f"http://127.0.0.1:{server.server_port}/", []
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def serve_dataset(name, *faults):
        server.content, server.faults = archives[name].read_bytes(), list(faults)
        server.checksum = hashlib.sha256(server.content).hexdigest()
        dataset_config = yaml_io.load_builtin_config("downloads")[name]
        for key, value in (("size", len(server.content)), ("checksum", f"sha256:{server.checksum}")):
            monkeypatch.setitem(dataset_config, key, value)
        return server

    yield serve_dataset
    server.shutdown()
    server.server_close()


def download_from_mirror(server, name="ukdale", **options):
    return nilmbench.download(name, mirror=server.url, progress=False, **options)


def list_workspace_files(empty_workspace):
    return sorted(path.name for path in empty_workspace.rglob("*") if path.is_file() and path.suffix != ".lock")


@pytest.mark.parametrize("name", ["ukdale", "refit"])
def test_truncated_download_resumes(start_server, name):
    server = start_server(name, "truncate", "truncate", 503, "truncate")
    result = download_from_mirror(server, name)
    offsets = [offset for _, offset in server.requests]
    assert len(offsets) == 5
    assert 0 == offsets[0] < offsets[1] < offsets[2] == offsets[3] < offsets[4]
    assert server.requests[0][0] == "/" + result.archive.name
    assert result.archive.read_bytes() == server.content


@pytest.mark.parametrize("name", ["ukdale", "refit"])
def test_download_matches_convert(start_server, archives, tmp_path, name):
    result = download_from_mirror(start_server(name), name)
    expected = nilmbench.convert(archives[name], workspace=tmp_path / "other")
    assert [(house.number, house.hash) for house in result.houses] == [
        (house.number, house.hash) for house in expected.houses
    ]
    assert result.name == f"{name}-simulated"
    assert result.licence == "CC BY 4.0"
    assert "doi:" in result.citation


@pytest.mark.parametrize("name", ["ukdale", "refit"])
def test_houses_are_added_from_the_retained_archive(start_server, name):
    server = start_server(name)
    assert [house.number for house in download_from_mirror(server, name, house=2).houses] == [2]
    result = download_from_mirror(server, name, house=[2, 5])
    assert [house.number for house in result.houses] == [2, 5]
    assert result.unchanged == [2]
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", ["ukdale", "refit"])
@pytest.mark.parametrize(("house", "message"), [(3, "holds no house 3"), (14, r"Unknown house of .* '14'")])
def test_absent_house_is_rejected(start_server, name, house, message):
    with pytest.raises(NilmbenchError, match=message):
        download_from_mirror(start_server(name), name, house=house)


@pytest.mark.parametrize("last_fault", [None, "no ranges"])
def test_repeated_call_resumes_failed_download(start_server, last_fault):
    server = start_server("ukdale", "truncate", 503, 503, "page", last_fault)
    with pytest.raises(NilmbenchError, match=r"503.*resumes from"):
        download_from_mirror(server)
    with pytest.raises(NilmbenchError, match="a web page"):
        download_from_mirror(server)
    assert download_from_mirror(server).archive.read_bytes() == server.content
    assert server.requests[-1][1] > 0


@pytest.mark.parametrize(
    ("fault", "transform", "message"),
    [
        ("page", lambda content: content, "a web page"),
        (404, lambda content: content, "404 Not Found.*--mirror"),
        (None, lambda content: content[:-1] + b"?", "checksum sha256:.* was expected"),
        (None, lambda content: content + b"?", r"has [\d,]+ bytes, and ukdale.zip has"),
        (None, lambda content: bytes(len(content)), "something other than a .zip"),
    ],
)
def test_invalid_response_stores_nothing(start_server, empty_workspace, fault, transform, message):
    server = start_server("ukdale", fault)
    server.content = transform(server.content)
    with pytest.raises(NilmbenchError, match=message):
        download_from_mirror(server)
    assert list_workspace_files(empty_workspace) == []


def test_connection_error_omits_credentials(start_server):
    with pytest.raises(NilmbenchError, match=r"http://127.0.0.1:\d+/a.zip: .*refused") as raised:
        nilmbench.download("ukdale", mirror=f"http://me:secret@127.0.0.1:{find_free_port()}/a.zip?token=secret")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("free_fraction", "step"), [(0.5, "Downloading"), (1.5, "Unpacking")])
def test_insufficient_disk_space_is_rejected(start_server, empty_workspace, monkeypatch, free_fraction, step):
    server, usage = start_server("ukdale"), shutil.disk_usage(empty_workspace.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free_fraction * len(server.content)))
    with pytest.raises(NilmbenchError, match=f"{step} ukdale.zip needs .* free"):
        download_from_mirror(server)
    assert not (empty_workspace / "store").exists()


def test_command_resumes_after_full_disk(start_server, empty_workspace):
    server = start_server("ukdale")
    arguments = build_command(
        "download", "UK-DALE", "--house", 1, "--mirror", server.url, "--checksum", server.checksum
    )
    run_options = {"capture_output": True, "text": True, "env": BASE_ENVIRONMENT | {"no_proxy": "127.0.0.1"}}
    arguments += ["--workspace", str(empty_workspace)]
    failed_process = subprocess.run(
        arguments, **run_options, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    )
    assert failed_process.returncode == 1
    assert "Free some space" in failed_process.stderr
    assert not (empty_workspace / "store").exists()
    result = subprocess.run(arguments, **run_options, check=True)
    assert server.requests[-1][1] == 20_000
    assert "Downloading ukdale.zip" in result.stderr
    assert "CC BY 4.0" in result.stdout
    assert "Knottenbelt" in result.stdout
    assert "Stored ukdale-simulated" in result.stdout


@pytest.fixture
def archive_path(empty_workspace):
    (empty_workspace / "downloads").mkdir(parents=True)
    return empty_workspace / "downloads" / "ukdale.zip"


def test_user_file_is_not_overwritten(start_server, archive_path):
    server = start_server("ukdale")
    archive_path.write_text("user content")
    with pytest.raises(NilmbenchError, match="--replace"):
        download_from_mirror(server)
    assert archive_path.read_text() == "user content"
    assert not server.requests


def test_existing_archive_is_reused(start_server, archive_path):
    server = start_server("ukdale")
    archive_path.write_bytes(server.content)
    assert download_from_mirror(server, house=1).houses
    assert not server.requests


def test_redd_is_rejected_with_cause(start_server):
    with pytest.raises(NilmbenchError, match="site is down"):
        download_from_mirror(start_server("ukdale"), "redd")


def test_missing_data_names_the_command(start_server):
    with pytest.raises(NilmbenchError, match="`nilmbench download refit`"):
        nilmbench.load("refit")
    nilmbench.download("ukdale", mirror=start_server("ukdale").url, house=1, name="ukdale")
    with pytest.raises(NilmbenchError, match="`nilmbench download ukdale --house 2`"):
        nilmbench.load("ukdale", 2)


@pytest.mark.parametrize("has_known_size", [True, False])
def test_short_sign_in_page_keeps_partial_download(start_server, has_known_size):
    server = start_server(
        "ukdale", "truncate", "truncate", "truncate", (416, {"Content-Range": f"bytes */{len(SIGN_IN_PAGE)}"})
    )
    options = {} if has_known_size else {"checksum": server.checksum}
    with pytest.raises(NilmbenchError, match="sign-in page"):
        download_from_mirror(server, **options)
    resume_offset = server.requests[-1][1]
    assert download_from_mirror(server, **options).archive.read_bytes() == server.content
    assert server.requests[-1][1] == resume_offset > len(server.content) // 2


def test_retry_after_is_honoured(start_server):
    server = start_server("ukdale", (429, {"Retry-After": "1"}), 404)
    start = time.monotonic()
    with pytest.raises(NilmbenchError, match="404"):
        download_from_mirror(server)
    assert time.monotonic() - start >= 1


def test_long_retry_after_stops_download(start_server):
    server = start_server("ukdale", (503, {"Retry-After": "3600"}))
    with pytest.raises(NilmbenchError, match="Retry-After 3600 s"):
        download_from_mirror(server)
    assert len(server.requests) == 1


def test_forbidden_status_suggests_browser(start_server):
    with pytest.raises(NilmbenchError, match=r"403 .* any program but a browser.*`nilmbench convert ukdale.zip`"):
        download_from_mirror(start_server("ukdale", 403))


@pytest.mark.parametrize("location", ["http://[127.0.0.1/a.zip", "http://127.0.0.1:port/a.zip", "/\xff.zip"])
def test_malformed_redirect_raises_nilmbench_error(start_server, location):
    with pytest.raises(NilmbenchError, match="a redirect from it is not usable"):
        download_from_mirror(start_server("ukdale", (302, {"Location": location})))


def test_download_applies_expansion_limit(start_server, empty_workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(archives_module, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "padded.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("house_1/channel_1.dat", bytes(1 << 22))
    server = start_server("ukdale")
    server.content = (tmp_path / "padded.zip").read_bytes()
    with pytest.raises(NilmbenchError, match=r"ukdale.zip expands past the limit"):
        download_from_mirror(server, checksum=hashlib.sha256(server.content).hexdigest())


@pytest.mark.parametrize(("house", "expected_numbers"), [(None, [1, 6]), (6, [6])])
def test_plegma_is_converted_with_its_layout(start_server, tmp_path, house, expected_numbers):
    with py7zr.SevenZipFile(tmp_path / "plegma.7z", "w") as archive:
        for number in (1, 6):
            frame = make_house_frame(0.2, "10s", seed=number).tz_localize(None).rename(columns={"mains": "P_agg"})
            content = frame.assign(issues=0).rename_axis("timestamp").to_csv()
            archive.writestr(content, f"Clean_Dataset/House_{number:02}/Electric_data/2024-03.csv")
    server = start_server("refit")
    server.content = (tmp_path / "plegma.7z").read_bytes()
    result = download_from_mirror(server, "plegma", house=house, checksum=hashlib.sha256(server.content).hexdigest())
    assert (result.name, [stored.number for stored in result.houses]) == ("plegma", expected_numbers)
    assert nilmbench.load("plegma", 6)["P_agg"].sum() == frame["P_agg"].sum()
