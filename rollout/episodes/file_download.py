"""Downloads an episode's files from rollout's host. A failure here never fails the episode."""

from base64 import b64decode
from itertools import count
from typing import Any

import anyio

from rollout_transports.errors import EpisodeLost, LinkLost, RolloutError
from rollout_transports.messages import encode

from ..pool.lease_queue import Lease
from .files import IN_MEMORY, MOST_BYTES, STORED_BYTES, FetchedFiles
from .rules import error_text

_MAX_RECONNECTS = 5
_REPLY_OVERHEAD = 500  # bytes


async def fetch_files(lease: Lease, limit: int, max_reply_bytes: int) -> FetchedFiles:
    """Download the files. If they are over `limit` bytes, get only what a row can store."""
    files = FetchedFiles()
    asked = {"limit": limit, "preview": STORED_BYTES}
    asked["page_bytes"] = max((max_reply_bytes - _REPLY_OVERHEAD) * 3 // 4, 64)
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
        return FetchedFiles(problem=f"they could not be fetched ({error_text(error)})")
    return files


async def _ask(lease: Lease, body: bytes) -> Any:
    """Request a page on the bare link: a session could replay, and so write other files."""
    for _ in range(_MAX_RECONNECTS):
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
