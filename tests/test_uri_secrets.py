"""Credentials in a URI show nowhere. Each URI here fails before any connection, or names this test's own server."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from rl_preproc import RLPreprocError, generate_features

ROLES = ["checkpoint", "input", "output"]


@pytest.fixture
def failure(case, tmp_path, caplog, monkeypatch):
    """All that a job tells when the URI in one role fails it."""
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"obs": [[0.0] * 4]}), "in.parquet")

    def run(role, uri):
        arguments = {"checkpoint": case("ppo").path, "input": "in.parquet", "output": "out", role: uri}
        with pytest.raises((RLPreprocError, OSError)) as caught:
            generate_features(**arguments)
        errors = [caught.value]
        for error in errors:
            errors += filter(None, {error.__cause__, error.__context__})
        return caplog.text + "".join(f"{error} {error!r}" for error in errors)

    return run


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    "uri",
    [
        "s3a://HUSH1:HUSH2@bucket/x",
        "s3a://HUSH1:HUSH2@HUSH3?HUSH4@bucket/x",
        "nothing://bucket/x?sig=HUSH1&user=a@HUSH2",
        "nothing://bucket/x?HUSH",
        "s3://HUSH1:HUSH2/HUSH3@bucket/x",
        "s3a://HUSH1:12/HUSH2@bucket/x",
        "s3://bucket/x?region=us-east-1&allow_bucket_creation=HUSH%2B1",
        "file://HUSH1:HUSH2@host/x",
        Path("s3://HUSH1:HUSH2@bucket/x"),
    ],
)
def test_a_uri_that_cannot_be_opened_shows_no_secret(failure, role, uri):
    assert "HUSH" not in failure(role, uri)


@pytest.fixture
def refusing_server():
    class Refusing(BaseHTTPRequestHandler):
        def refuse(self):
            self.send_response(403)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_PUT = refuse

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    "uri",
    [
        "s3://HUSH1:HUSH2@bucket/x?endpoint_override={}&scheme=http&region=us-east-1",
        pytest.param(
            "abfs://account@{}/container/x?enable_tls=false&sv=1&sig=HUSH",
            marks=pytest.mark.skipif(not hasattr(pyarrow.fs, "AzureFileSystem"), reason="pyarrow has no Azure"),
        ),
        "fsspec+http://HUSH1:HUSH2@{}/x.parquet?sig=HUSH3",
    ],
)
def test_a_store_that_refuses_shows_no_secret(failure, refusing_server, role, uri):
    assert "HUSH" not in failure(role, uri.format(refusing_server))
