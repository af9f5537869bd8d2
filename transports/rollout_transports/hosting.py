"""What our client and our host add to the standard protocol. docs/hosting.md describes it."""

# Headers of the handshake.
HOST = "rollout-host"
"""From the host: the most sessions that it holds."""
KEEP = "rollout-keep"
"""From the client, to have the session outlive its socket. The host answers for how long."""
SESSION = "rollout-session"
"""From the host, a kept session's name. From the client, the session that it wants back."""
REPLIES = "rollout-replies"
"""With that, how many replies it has had, so that the host knows a resent request."""
STEP_TIMEOUT = "rollout-step-timeout"
"""From the client, when to kill a step. From the gateway, when it ends one by itself."""
REUSE = "rollout-reuse"
"""From the client, to have one process play all of the session's episodes. The host confirms it."""
DISK = "rollout-disk"
"""From the host, how it keeps an episode's files private: `overlay` or `copies`."""
DISK_CAVEATS: dict[str | None, str] = {
    "copies": "there are no overlay mounts here, so each episode gets a copy of the env's folder "
    "and a TMPDIR, and fixed paths such as /tmp/NAME are shared"
}
GONE = 410

WITHHELD = "ROLLOUT_WITHHELD"
"""A variable of a launched server, with the names of the secret ones that it was not given."""

# Keys of a reset, beside `type` and `data`.
DEAL = "deal"
"""How many resets come before this one, for an env that counts them."""
SERIES = "series"
"""A name for the resets that are counted together, such as those of one run."""
ANEW = "anew"
"""Whether the session's earlier resets were another caller's, and so set nothing up for this."""
ENTROPY = "entropy"
"""The random bytes that another process was given, for a replay of its episode."""

# Keys of a reply, beside `type` and `data`.
CAUTIONS = "cautions"
"""First in the frame, so that a client finds it without parsing the frame again."""
WIRE = "wire"
"""Likewise: the shape that the host has learned of an env written by hand."""
READ = "read"
"""The host has found the reward and done, so the observation is not to be searched for them."""

# Codes of error frames.
CRASHED = "CRASHED"
EPISODE_LOST = "EPISODE_LOST"
STEP_KILLED = "STEP_KILLED"
BAD_REPLY = "BAD_REPLY"
WRONG_WIRE = "WRONG_WIRE"
UNAUTHORIZED = "UNAUTHORIZED"
DISK_FULL = "DISK_FULL"
FORK_FULL = "FORK_FULL"
