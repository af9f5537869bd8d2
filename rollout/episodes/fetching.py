"""Gets an episode's files from rollout's host. Nothing that goes wrong here costs the episode."""

from base64 import b64decode
from itertools import count
from typing import Any

import anyio

from rollout_transports.errors import EpisodeLost, LinkLost, RolloutError
from rollout_transports.messages import encode

from ..pool.lease import Lease
from .files import IN_MEMORY, MOST_BYTES, STORED_BYTES, Fetched
from .rules import error_text

_MOST_DROPS = 5
_FRAME = 500  # the bytes of a reply around its page


async def fetch_files(lease: Lease, limit: int, max_reply_bytes: int) -> Fetched:
    """If the files are over `limit` bytes, get only as many as a row can store."""
    files = Fetched()
    asked = {"limit": limit, "preview": STORED_BYTES}
    asked["page_bytes"] = max((max_reply_bytes - _FRAME) * 3 // 4, 64)
    try:
        for number in count():
            reply = await _ask(lease, encode({"page": number, **asked}))
            page = b64decode(reply["base64"])
            if files.size + len(page) > 2 * MOST_BYTES or (reply["more"] and not page):
                raise ValueError("the host's pages do not end")
            if files.size + len(page) <= IN_MEMORY:
                files.add(page)
            else:
                await anyio.to_thread.run_sync(files.add, page)
            if not reply["more"]:
                files.problem = reply["incomplete"] and str(reply["incomplete"])
                break
    except (RolloutError, OSError, ValueError, LookupError, TypeError) as error:
        return Fetched(problem=f"they could not be fetched ({error_text(error)})")
    return files


async def _ask(lease: Lease, body: bytes) -> Any:
    """Not through the session, whose recovery could replay the episode and so write other files."""
    for _ in range(_MOST_DROPS):
        link = lease.slot.link if lease.slot else None
        if link and link.error:
            link = await lease.reattach()
        if link is None:
            break
        try:
            return await link.request("files", body)
        except LinkLost:
            continue
    raise EpisodeLost("the episode's process has ended, or cannot be reached")
