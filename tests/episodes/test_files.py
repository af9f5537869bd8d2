"""From a disk's written files to a folder and a row, with the host's answers called directly."""

import asyncio
import dataclasses
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
from base64 import b64encode
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout import Episode
from rollout.episodes import files as limits
from rollout.episodes.file_download import fetch_files
from rollout.episodes.files import EpisodeFiles, FetchedFiles, without_secrets_in_files
from rollout.episodes.scoring import Scoring
from rollout.options import ScoreOptions
from rollout_envs.adapters.adapter import Adapter
from rollout_host.disks import archive as host
from rollout_host.replies import dump
from rollout_transports.dialects import Dialect
from tests.support.processes import ROOT, wait_until

ODD = os.fsdecode(b"caf\xe9.txt")


def disk_of(folder, gone=()):
    def written():
        found = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
        return found | dict.fromkeys(gone)

    return SimpleNamespace(written=written, is_unwritten=lambda: False)


def fetch(disk, limit=limits.MOST_BYTES, max_reply_bytes=2**27, between=lambda: None):
    async def request(kind, body):
        raw = dump(host.answer(disk, json.loads(body)))
        assert len(raw) <= max_reply_bytes
        between()
        return Dialect().parse(kind, raw)

    lease = SimpleNamespace(slot=SimpleNamespace(link=SimpleNamespace(error=None, request=request)))
    return asyncio.run(fetch_files(lease, limit, max_reply_bytes))


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def archive(*entries):
    return FetchedFiles(b"".join(json.dumps(each).encode() + b"\n" for each in entries))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "outside").write_text("not the episode's")
    (folder := tmp_path / "env").mkdir()
    (folder / "deep/empty").mkdir(parents=True)
    (folder / "answer.txt").write_text("naïve\r\n42")
    (folder / "deep/data.bin").write_bytes(os.urandom(200_000))
    (folder / ODD).write_bytes(b"\xe9")
    (folder / "run.sh").touch(0o755)
    return folder


@pytest.mark.parametrize("max_reply_bytes", [1000, 2**27])
def test_the_folder_is_exact_when_fetched_stored_or_pickled(folder, max_reply_bytes):
    wrote = contents(folder) | {"alias": "naïve\r\n42".encode()}
    os.mkfifo(folder / "pipe")
    (folder / "alias").symlink_to("deep/../answer.txt")
    (folder / "out").symlink_to(folder.parent / "outside")
    (folder / "up").symlink_to("..")
    fetched = fetch(disk_of(folder, ["old.txt"]), max_reply_bytes=max_reply_bytes)
    stored = json.loads(json.dumps(fetched.stored()))
    for each in fetched, EpisodeFiles(stored), pickle.loads(pickle.dumps(fetched)):
        assert contents(each.folder()) == wrote
        assert set(os.listdir(each.folder())) == {"alias", "answer.txt", "deep", ODD, "run.sh"}
        assert (each.folder() / "deep/empty").is_dir()
        assert os.access(each.folder() / "run.sh", os.X_OK)
    kinds = {each["name"]: each["kind"] for each in stored["entries"]}
    assert [kinds[name] for name in ("pipe", "out", "old.txt")] == ["special", "link", "deleted"]


def test_what_a_scorer_changes_is_not_stored(folder):
    fetched = fetch(disk_of(folder))
    (fetched.folder() / "answer.txt").write_text("edited")
    again = EpisodeFiles(fetched.stored())
    assert contents(again.folder()) == contents(folder)


@pytest.mark.parametrize("change", ["removed", "fifo", "link", "shortened"])
def test_a_file_that_changes_under_the_fetch_makes_the_files_unknown(folder, change):
    last, changed = folder / "deep/data.bin", []
    (folder / "first").write_bytes(bytes(5000))

    def between():
        if not changed:
            changed.append(last.unlink())
            if change == "fifo":
                os.mkfifo(last)
            elif change == "link":
                last.symlink_to(folder.parent / "outside")
            elif change == "shortened":
                last.write_text("less")

    fetched = fetch(disk_of(folder), max_reply_bytes=1000, between=between)
    assert fetched.folder() is None
    assert "deep/data.bin" in fetched.problem
    assert "not the episode's" not in json.dumps(fetched.stored())


def test_past_a_limit_the_small_files_are_stored_and_the_rest_are_named(folder):
    (folder / "big").write_bytes(bytes(limits.STORED_BYTES + 1))
    whole, over = fetch(disk_of(folder)), fetch(disk_of(folder), limit=limits.STORED_BYTES)
    assert contents(whole.folder()) == contents(folder)
    assert over.folder() is None
    assert over.size < 300_000
    for stored in whole.stored(), over.stored():
        entries = {each["name"]: each for each in stored["entries"]}
        assert entries["answer.txt"]["text"] == "naïve\r\n42"
        assert [name for name, each in entries.items() if "left_out" in each] == ["big"]
        assert f"{limits.STORED_BYTES:,} bytes" in stored["incomplete"]
        assert EpisodeFiles(stored).folder() is None


def test_a_row_holds_a_bounded_number_of_entries():
    names = range(limits.STORED_ENTRIES + 1)
    stored = archive(*({"name": str(each), "kind": "folder"} for each in names)).stored()
    assert len(stored["entries"]) == limits.STORED_ENTRIES
    assert EpisodeFiles(stored).folder() is None


def test_bad_names_from_a_host_make_nothing_outside_the_folder(tmp_path):
    link = {"name": "a", "kind": "link", "target": str(tmp_path)}
    for entries in [
        [{"name": f"{tmp_path}/x", "kind": "file"}],
        [{"name": f"{'../' * 20}{tmp_path}/x", "kind": "file"}],
        [link, {"name": "a/x", "kind": "file"}],
        [link, {"name": "a/x", "kind": "link", "target": "y"}],
        [{"name": "a\0", "kind": "file"}],
        [{"name": "cut", "kind": "file", "size": 5}],
        [{"name": 3}],
    ]:
        assert archive(*entries).folder() is None
    assert list(tmp_path.iterdir()) == []


def test_digests_follow_content_and_kind_but_not_times(folder):
    before = host.digests(disk_of(folder))
    os.utime(folder / "answer.txt", (0, 0))
    assert host.digests(disk_of(folder)) == before
    (folder / "answer.txt").write_text("naïve\r\n43")
    (folder / "run.sh").unlink()
    os.mkfifo(folder / "run.sh")
    after = host.digests(disk_of(folder, ["old"]))
    assert {name for name in after if after[name] != before.get(name)} == {
        "answer.txt",
        "run.sh",
        "old",
    }


def test_digests_agree_for_two_git_repositories_that_were_made_alike(tmp_path):
    def made(name, text):
        (folder := tmp_path / name).mkdir()
        script = f"git init -q; echo {text} > a; git add a"
        subprocess.run(script, shell=True, cwd=folder, check=True)
        return host.digests(disk_of(folder))

    assert made("one", "same") == made("two", "same") != made("three", "else")


def test_a_bad_request_gets_an_error_frame(folder):
    for data in [{}, {"limit": "1"}, {"limit": 1, "page_bytes": 0}]:
        assert host.answer(disk_of(folder), data)["data"]["code"] == "VALIDATION_ERROR"


def test_secrets_are_taken_out_of_names_text_and_binary_files():
    key = "sk-0123456789abcdef"
    entries = [
        {"name": key, "kind": "file", "text": f"key={key}"},
        {"name": "b", "kind": "file", "base64": b64encode(b"\xff\0" + key.encode()).decode()},
    ]
    assert without_secrets_in_files({"entries": entries}, {"sk-other"}) == {"entries": entries}
    cleaned = without_secrets_in_files({"entries": entries}, {key})
    assert cleaned["entries"] == [
        {"name": "***", "kind": "file", "text": "key=***"},
        {"name": "b", "kind": "file", "base64": b64encode(b"\xff\0***").decode()},
    ]
    assert EpisodeFiles(cleaned).folder() is None


@pytest.mark.parametrize(
    "name",
    [".env", ".env.local", "a.env", ".netrc", ".git/config", "a.PEM", "id_rsa", "hf/token"],
)
def test_a_file_named_like_a_secret_is_scored_live_and_never_stored(folder, name):
    (path := folder / "work" / name).parent.mkdir(parents=True)
    path.write_text("url = https://me:made-up-key@example.test")
    fetched = fetch(disk_of(folder))
    assert contents(fetched.folder()) == contents(folder)
    stored = fetched.stored()
    assert "made-up-key" not in json.dumps(stored)
    assert [each["name"] for each in stored["entries"] if "left_out" in each] == [f"work/{name}"]
    assert name in stored["incomplete"] and EpisodeFiles(stored).folder() is None


def test_similar_names_and_empty_files_are_stored(folder):
    (folder / ".git").mkdir()
    for name in "token.py", "tokenizer.json", "env.py", ".git/config", "monkey", "keys.py":
        (folder / name).write_text("text")
    (folder / ".env").touch()
    assert contents(EpisodeFiles(fetch(disk_of(folder)).stored()).folder()) == contents(folder)


def test_two_files_of_one_name_are_both_stored_and_not_scored(folder):
    def fetched(*paths):
        return fetch(
            SimpleNamespace(
                written=lambda: host.with_unique_names(("a", it) for it in paths),
                is_unwritten=lambda: False,
            )
        )

    assert (fetched(folder, folder / "deep").folder() / "a").is_dir()
    both = fetched(folder / "answer.txt", folder / "run.sh")
    assert both.folder() is None and "both named 'a'" in both.problem
    assert {each["text"] for each in both.stored()["entries"]} == {"naïve\r\n42", ""}


def test_each_scorer_has_the_files_to_itself(folder):
    def takes(episode):
        (episode.files / "answer.txt").unlink()
        return len(contents(episode.files))

    async def takes_too(episode):
        return takes(episode)

    async def scored():
        metrics = {"one": takes_too, "two": takes}
        async with Scoring(Adapter(), ScoreOptions(score=takes, metrics=metrics)).opened(
            Adapter()
        ) as scoring:
            await scoring.apply(episode)

    episode = Episode({}, outcome="done")
    episode.written = fetch(disk_of(folder))
    asyncio.run(scored())
    assert (episode.reward, episode.metrics) == (3, {"one": 3, "two": 3})
    assert contents(episode.files) == contents(folder)


def guarded(episode):
    return float(bool(episode.files and (episode.files / "answer.txt").exists()))


async def unguarded(episode):
    return len((episode.files / "answer.txt").read_text())


def in_a_fork(episode):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return guarded(episode)


@pytest.mark.parametrize(("score", "whole"), [(guarded, 1), (unguarded, 8), (in_a_fork, 1)])
def test_only_a_score_that_asks_for_unknown_files_is_unknown(folder, score, whole):
    async def scored(written):
        episode = Episode({}, outcome="done")
        episode.written = written
        async with Scoring(
            Adapter(), ScoreOptions(score=score, metrics={"other": lambda _: 7})
        ).opened(Adapter()) as scoring:
            await scoring.apply(episode)
        return episode

    assert asyncio.run(scored(fetch(disk_of(folder)))).reward == whole
    episode = asyncio.run(scored(fetch(disk_of(folder), limit=100)))
    assert (episode.reward, episode.metrics) == (None, {"other": 7})
    assert "the limit is 100 bytes" in episode.score_errors["reward"]
    episode = asyncio.run(scored(None))
    assert (episode.reward, episode.metrics) == (None, {"other": 7})
    assert "rollout's host" in episode.score_errors["reward"]


def test_the_folder_lasts_as_long_as_its_episode(folder):
    episode = Episode({})
    episode.written = fetch(disk_of(folder))
    path = episode.files
    gc.collect()
    assert contents(path) == contents(folder)
    assert json.loads(json.dumps(dataclasses.asdict(episode)))["task"] == {}
    del episode
    wait_until(lambda: not path.exists())


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_is_left_when_the_client_ends(tmp_path, killed):
    program = (
        "from rollout.episodes.files import FetchedFiles\n"
        "print((kept := FetchedFiles()).folder(), flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], env=env, cwd=ROOT, **pipes) as client:
        assert Path(client.stdout.readline().strip()).is_dir()
        assert list(tmp_path.iterdir())
        if killed:
            client.kill()
            wait_until(lambda: not list(tmp_path.iterdir()))
        else:
            client.communicate("\n")
            assert not list(tmp_path.iterdir())
