"""Sockets pass between processes, also in the way that macOS needs."""

import os
import select
import socket
import threading

import psutil
import pytest

from rollout_host import control


@pytest.fixture
def channel():
    masters, workers = control.new_channel()
    with masters, workers:
        yield masters, workers


@pytest.fixture
def as_on_macos(monkeypatch):
    monkeypatch.setattr(control, "ACKNOWLEDGE", True)


@pytest.mark.parametrize("acknowledge", [False, True])
def test_four_descriptors_arrive_in_order(channel, monkeypatch, acknowledge):
    monkeypatch.setattr(control, "ACKNOWLEDGE", acknowledge)
    pairs = [socket.socketpair() for _ in range(4)]
    assert control.send(channel[0], [sent.fileno() for sent, _ in pairs], slot=3)
    message = control.receive(channel[1])
    control.close_acknowledged()
    assert message["slot"] == 3
    for n, ((sent, peer), got) in enumerate(zip(pairs, message["descriptors"], strict=True)):
        with sent, peer, control.as_socket(got) as arrived:
            arrived.send(bytes([n]))
            assert peer.recv(1) == bytes([n])


@pytest.mark.parametrize("receiver", ["reads", "dies"])
def test_the_master_keeps_a_copy_until_it_has_arrived(channel, as_on_macos, receiver):
    masters, workers = channel
    held = psutil.Process().num_fds
    with socket.socket() as sent:
        before = held()
        assert control.send(masters, [sent.fileno()])
        control.close_acknowledged()
        assert held() == before + 2
        if not (child := os.fork()):
            os._exit(psutil.Process().num_fds() - before)
        assert os.waitpid(child, 0)[1] == 0  # a fork has none of the copies
        os.close(
            control.receive(workers)["descriptors"][0] if receiver == "reads" else workers.detach()
        )
        control.close_acknowledged()
        assert held() == before - (receiver == "dies")


def test_a_worker_waits_until_it_has_arrived(channel, as_on_macos):
    masters, workers = channel
    with socket.socket() as sent:
        sender = threading.Thread(target=control.send, args=(workers, [sent.fileno()]))
        sender.start()
        select.select([masters], [], [], 10)
        sender.join(0.05)
        assert sender.is_alive()
        os.close(control.receive(masters)["descriptors"][0])
        sender.join(10)
        assert not sender.is_alive()
