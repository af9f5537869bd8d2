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
GONE = 410

WITHHELD = "ROLLOUT_WITHHELD"
"""A variable of a launched server, with the names of the secret ones that it was not given."""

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
FORK_FULL = "FORK_FULL"
FORK_REFUSED = "FORK_REFUSED"
