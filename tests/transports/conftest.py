import logging
import os
import socket

import pytest
import structlog

from tests.support.sites import Network


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """These tests use real hosts' names, so no name may be resolved: only our proxy knows them."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("HF_", "MODAL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    resolve, strays = socket.getaddrinfo, []

    def guarded(host, *args, **options):
        if host not in ("127.0.0.1", "localhost"):
            strays.append(host)
            raise socket.gaierror("tests stay on loopback")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strays


@pytest.fixture
async def network(tmp_path, monkeypatch):
    async with Network(tmp_path) as network:
        monkeypatch.setenv("HTTP_PROXY", network.proxy.url)
        monkeypatch.setenv("HTTPS_PROXY", network.proxy.url)
        yield network


@pytest.fixture
def trusted(network, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", network.ca_file)


@pytest.fixture
def logs(caplog):
    """Every logger's records at every level, ours among them."""
    structlog.reset_defaults()
    caplog.set_level(logging.DEBUG)
    return caplog


@pytest.fixture(params=["ws", "http"])
def transport(request):
    return request.param
