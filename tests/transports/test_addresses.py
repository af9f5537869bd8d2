import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout import Endpoint, Pool, UsageError
from tests.support.sites import play_once


@pytest.mark.parametrize(
    ("typed", "normal"),
    [
        ("http://env.test:8000", "http://env.test:8000"),
        ("env.test:8000", "http://env.test:8000"),
        (" HTTP://Env.Test:8000/ \r\n", "http://env.test:8000"),
        ("ws://env.test:8000/ws", "http://env.test:8000"),
        ("wss://env.test/team/echo/ws/", "https://env.test/team/echo"),
        ("https://env.test:443/#top", "https://env.test"),
        ("env.test:443", "https://env.test"),
        ("env.test/news", "http://env.test/news"),
        ("env.test:81/a?next=http://b", "http://env.test:81/a"),
        ("localhost/echo", "http://localhost/echo"),
        ("[::1]:8000", "http://[::1]:8000"),
        ("bücher.test/a b", "http://xn--bcher-kva.test/a%20b"),
        ("my_env:8000", "http://my_env:8000"),
        ("docker:8000", "http://docker:8000"),
        ("https://me:pw@env.test/a?key=1", "https://env.test/a"),
        ("acme-echo.hf.space", "https://acme-echo.hf.space"),
        ("acme--env.modal.run", "https://acme--env.modal.run"),
        ("acme--env.us-east.modal.direct", "https://acme--env.us-east.modal.direct"),
        ("acme/echo_env", "acme/echo_env"),
        ("https://huggingface.co/spaces/acme/echo-v1.2", "acme/echo-v1.2"),
        ("hf.co/spaces/acme/echo/tree/main?logs=build", "acme/echo"),
        ("builtin:guess", "builtin:guess"),
        ("docker:registry.test:5000/acme/echo:1", "docker:registry.test:5000/acme/echo:1"),
    ],
)
def test_each_form_has_one_normal_form(typed, normal):
    assert Endpoint(typed).url == normal
    assert pickle.loads(pickle.dumps(Endpoint(normal))).url == normal


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("", "not an address"),
        ("8000", "write 127.0.0.1:8000"),
        (":8000", "write 127.0.0.1:8000"),
        ("ftp://env.test", "not an address"),
        ("http:/env.test", "not an address"),
        ("http//env.test", "not an address"),
        ("./envs/echo", "host"),
        ("env test", "not an address"),
        ("env.test:0", "not an address"),
        ("env.test:99999", "bad host or port"),
        ("http://[::1", "bad host or port"),
        (8000, "string or an Endpoint"),
        ([], "no endpoint"),
        ("docker:", "image's name"),
        ("docker:--privileged", "image's name"),
    ],
)
def test_a_bad_address_says_what_is_wrong(typed, said):
    with pytest.raises(UsageError, match=said):
        Pool(typed, size=1)


@given(st.lists(st.sampled_from(["http://", "ws", *"a1.:/@?#[]% é\n\0\ud800"])).map("".join))
def test_any_text_is_an_endpoint_or_a_usage_error(text):
    try:
        url = Endpoint(text).url
    except UsageError:
        return
    assert url.isascii() and url.isprintable()


@pytest.mark.parametrize(
    "form", ["127.0.0.1:{}/a/b", "http://localhost:{}/a/b/", "ws://127.0.0.1:{}/a/b/ws"]
)
async def test_the_prefix_and_query_reach_the_server(network, transport, form):
    site = await network.site()
    await play_once(form.format(site.port) + "?v=2", transport=transport)
    assert site.seen[-1].path == ("/a/b/ws?v=2" if transport == "ws" else "/a/b/step?v=2")
