"""The headers, frames and error codes that rollout's host adds to OpenEnv's protocol.

All frames are JSON text, except those of a pack, which `packs` describes. A client that sends
none of these headers gets the standard protocol.

The host answers three more kinds of frame:

- `{"type":"fork"}`, with the name of a new clone of the session. If there can be none, or with
  `"data":{"by":"replay"}`, the answer has the reason, the episode's entropy, and digests of its
  seeds and of each file that it wrote.
- `{"type":"files"}`, with the files that the episode wrote, a page at a time.
- `{"type":"get","data":{"path":PATH}}`, with the response of the session's own app to a GET.

A reply has `"truncated": true` beside `done` if the env cut the episode short.
"""

# Headers of the handshake.
HOST = "rollout-host"
"""Sent by the host to identify itself. The value is the most sessions that it holds."""
KEEP = "rollout-keep"
"""Sent by the client to have the session outlive its socket. The host answers with the seconds."""
SESSION = "rollout-session"
"""A kept session's random name. The client sends it to reconnect, or with `DELETE /ws` to end."""
REPLIES = "rollout-replies"
"""How many replies a reconnecting client has had. If it lacks one, it must resend that request."""
STEP_TIMEOUT = "rollout-step-timeout"
"""The seconds after which the host is to kill a step. A gateway sends its own to the client."""
REUSE = "rollout-reuse"
"""Sent by the client to have one process play all the session's episodes. The host confirms it."""
PACK = "rollout-pack"
"""Sent by the pool that started the host, to have one socket and process serve many sessions.

The value is `JSON` or `ARRAYS`, for the form of their messages. The host answers with its proof.
"""
JSON, ARRAYS = "json", "arrays"
DISK = "rollout-disk"
"""Sent by the host to say how it keeps an episode's files private: `overlay` or `copies`."""
DISK_CAVEATS: dict[str | None, str] = {
    "copies": "there are no overlay mounts here, so each episode gets a copy of the env's folder "
    "and a TMPDIR, and fixed paths such as /tmp/NAME are shared"
}
GONE = 410
"""The status that answers a reconnect to a session that has ended."""

WITHHELD = "ROLLOUT_WITHHELD"
"""The environment variable that tells a launched server which secret variables it was not given."""

# Keys of a reset's frame, beside `type` and `data`.
DEAL = "deal"
"""How many resets come before this one, for an env that picks its problem by counting them."""
SERIES = "series"
"""A name for the resets that are counted together, such as those of one run."""
ANEW = "anew"
"""Whether the session's earlier resets were another caller's, and must not affect this one."""
ENTROPY = "entropy"
"""The random bytes that an episode's process was given, sent again to replay that episode."""

# Keys of a reply's frame, beside `type` and `data`.
CAUTIONS = "cautions"
"""Warnings about the episode, by kind of doubt. It comes first, so a client finds it cheaply."""
WIRE = "wire"
"""The `Wire` settings that the host has learned of a non-standard env. It too comes first."""
READ = "read"
"""Present if the host has found the reward and done, so the client must not search for them."""

BLAMED = "blamed"
"""A key in the error that ends a pack: the number of the session whose code was running, or 0."""

# Codes of error frames.
CRASHED = "CRASHED"  # the request ended the env's process
EPISODE_LOST = "EPISODE_LOST"  # the episode cannot go on
STEP_KILLED = "STEP_KILLED"  # the step ran past its timeout
BAD_REPLY = "BAD_REPLY"  # the env's reply cannot be read or sent
WRONG_WIRE = "WRONG_WIRE"  # the env's message format is unclear or wrongly stated
UNAUTHORIZED = "UNAUTHORIZED"  # the env's own app refused the client's credentials
DISK_FULL = "DISK_FULL"  # the episode wrote more than it may
FORK_FULL = "FORK_FULL"  # there is no room for a clone now
