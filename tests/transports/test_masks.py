import os

from rollout_transports import websocket
from tests.support.sites import play_once


async def test_frame_masks_come_from_the_systems_entropy(network, monkeypatch):
    """RFC 6455 5.3."""
    used, masking = [], websocket.apply_mask
    monkeypatch.setattr(websocket, "_masks", [])
    monkeypatch.setattr(os, "urandom", lambda size: b"\x07" * size)
    monkeypatch.setattr(websocket, "apply_mask", lambda d, m: used.append(m) or masking(d, m))
    assert (await play_once((await network.site()).url)).reward == 1
    assert set(used) == {b"\x07" * 4}
