import asyncio
import base64

import pytest

from rollout import ConnectFailed, Endpoint, RetryPolicy, UsageError
from rollout_transports.handshake import upgrade
from rollout_transports.proxy import proxy_for
from tests.support.processes import free_port
from tests.support.sites import NO_RETRY, play_once

FOREVER = RetryPolicy(attempts=10**6, deadline=10**6, first_contact=10**6)


async def test_a_private_authority_is_trusted_once_named(network, transport):
    site = await network.site(tls=True)
    with pytest.raises(ConnectFailed, match="ca_file"):  # at once, whatever the policy
        await play_once(site.url, transport=transport, retry=FOREVER)
    assert not site.seen
    result = await play_once(Endpoint(site.url, ca_file=network.ca_file), transport=transport)
    assert result.reward == 1


async def test_a_certificate_for_another_host_is_refused(network, trusted, transport):
    site = await network.site(tls=True, certified="other.test")
    with pytest.raises(ConnectFailed, match="mismatch"):
        await play_once(site.url, transport=transport, retry=FOREVER)
    assert not site.seen


@pytest.mark.parametrize("tls", [False, True])
async def test_the_wrong_scheme_is_a_typed_error(network, trusted, transport, tls):
    site = await network.site(tls=tls)
    url = f"{'http' if tls else 'https'}://127.0.0.1:{site.port}"
    with pytest.raises(ConnectFailed, match="http or https"):
        await play_once(url, transport=transport, retry=NO_RETRY)


@pytest.mark.parametrize("content", [None, "", "not a certificate"])
async def test_a_bad_ca_file_is_named(tmp_path, content):
    path = tmp_path / "mine.pem"
    if content is not None:
        path.write_text(content)
    with pytest.raises(UsageError, match=r"mine\.pem"):
        await play_once(Endpoint(f"https://127.0.0.1:{free_port()}", ca_file=path))


async def test_a_ca_file_saved_on_windows_works(network, tmp_path):
    site = await network.site(tls=True)
    pem = (tmp_path / "ca.pem").read_bytes()
    (tmp_path / "saved.pem").write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n") + b"\r\n")
    assert (await play_once(Endpoint(site.url, ca_file=tmp_path / "saved.pem"))).done


async def test_the_proxy_carries_tls_and_sees_no_header(network, trusted, transport):
    site = await network.site(tls=True, name="env.test")
    endpoint = Endpoint(site.url, token="token-for-env", headers={"Modal-Secret": "pair-for-env"})
    await play_once(endpoint, transport=transport)
    assert site.values("Authorization") == {"Bearer token-for-env"}
    assert {head.split(" HTTP")[0] for head in network.proxy.heads} == {"CONNECT env.test:443"}
    assert "for-env" not in "".join(network.proxy.heads)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_plain_traffic_takes_the_http_proxy(network, monkeypatch, transport, variable):
    site = await network.site(name="env.test")
    monkeypatch.delenv("HTTP_PROXY")
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(variable, network.proxy.url.removeprefix("http://"))
    assert (await play_once(site.url, transport=transport)).done


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_bypasses_the_proxy(network, transport, host):
    site = await network.site()
    await play_once(f"{host}:{site.port}", transport=transport)
    assert site.seen and not network.proxy.heads


async def test_no_proxy_is_honoured(network, monkeypatch, transport):
    site = await network.site()
    monkeypatch.setenv("NO_PROXY", "other.test,.inside.test")
    address = [(2, 1, 6, "", ("127.0.0.1", site.port))]
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: address)
    await play_once(f"env.inside.test:{site.port}", transport=transport)
    assert site.seen and not network.proxy.heads


async def test_the_proxys_password_goes_to_it_alone(network, trusted, monkeypatch, transport):
    site = await network.site(tls=True, name="env.test")
    monkeypatch.setenv("HTTPS_PROXY", network.proxy.url.replace("//", "//me:open%40sesame@"))
    await play_once(site.url, transport=transport)
    assert base64.b64encode(b"me:open@sesame").decode() in network.proxy.heads[0]
    assert site.values("Proxy-Authorization") == {None}

    network.proxy.refusal = 407
    with pytest.raises(ConnectFailed, match=r"407.*HTTPS_PROXY") as caught:
        await play_once(site.url, transport=transport, retry=NO_RETRY)
    assert "sesame" not in repr(caught.value)


@pytest.mark.parametrize("proxy", ["socks5://me:sesame@127.0.0.1:1", "http://me:sesame@:x"])
async def test_an_unusable_proxy_is_a_usage_error(monkeypatch, transport, proxy):
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    with pytest.raises(UsageError, match="NO_PROXY") as caught:
        await play_once("https://env.test", transport=transport)
    assert "sesame" not in repr(caught.value)


@pytest.mark.parametrize(
    ("host", "direct"),
    [("10.1.2.3", True), ("[fd00::1]", True), ("11.0.0.1", False), ("env.test", False)],
)
def test_no_proxy_takes_networks(monkeypatch, host, direct):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "other.test, 10.0.0.0/8,fd00::/8,300.0.0.0/8")
    assert (proxy_for(Endpoint(f"http://{host}:8000")) is None) == direct


@pytest.mark.parametrize("tls", [False, True])
async def test_a_proxy_may_itself_use_tls(network, trusted, monkeypatch, tls):
    site = await network.site(tls=tls, name="env.test")
    context = network.server_context("127.0.0.1")
    async with await asyncio.start_server(network.proxy.serve, "127.0.0.1", 0, ssl=context) as it:
        url = f"https://me@127.0.0.1:{it.sockets[0].getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY" if tls else "HTTP_PROXY", url)
        assert (await play_once(site.url, transport="ws")).done
    assert base64.b64encode(b"me:").decode() in network.proxy.heads[0]


@pytest.mark.parametrize("answer", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 200 OK\r\n", None])
async def test_a_proxy_that_opens_no_tunnel_is_a_typed_error(monkeypatch, answer):
    rest = asyncio.get_running_loop().create_future()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if answer is not None:
            writer.write(answer)
            writer.write_eof()
        rest.set_result(await reader.read())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        with pytest.raises(ConnectFailed, match="timed out" if answer is None else "hung up"):
            await upgrade(Endpoint("http://env.test"), None, 1 if answer is None else 30)
        assert await rest == b""
