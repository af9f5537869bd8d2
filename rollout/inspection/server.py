"""Checks of the server itself: its tools, its capacity, and whether sessions can reattach."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio

from rollout_envs.adapters.recognition import has_stock_action, takes_tool_calls
from rollout_transports.connector import Connector
from rollout_transports.errors import ProtocolError, RolloutError, ServerFull
from rollout_transports.link import Link

from ..agents import tool_finder
from .findings import CheckReport
from .probe import Probe

_SLOT_RELEASE_SECONDS = 0.2  # for the server to notice the sessions that were just closed


async def find_tools(probe: Probe, report: CheckReport) -> None:
    """List the tools without calling any. Only a server with openenv's frames is asked."""

    @asynccontextmanager
    async def dial() -> AsyncIterator[tuple[Connector, Link]]:
        async with probe.session() as session:
            yield probe.connector, session.link

    expected = bool(takes_tool_calls(probe.env.adapter, report.schema))
    if expected or has_stock_action(report.schema):
        with suppress(RolloutError):
            listed = await tool_finder.find_tools(
                dial, probe.env.adapter, probe.task, expected=expected
            )
            report.tools = [each.name for each in listed or ()]
    elif report.schema:
        report.tools = []


async def find_capacity(probe: Probe, bound: int, report: CheckReport) -> None:
    """Open sessions one by one, up to `bound` or the first refusal."""
    await anyio.sleep(_SLOT_RELEASE_SECONDS)
    async with AsyncExitStack() as sessions:
        try:
            while report.sessions_opened < bound:
                await sessions.enter_async_context(
                    probe.session(wait_for_slot=not report.sessions_opened)
                )
                report.sessions_opened += 1
            report.notes["capacity"] = "the probe stopped at its bound"
        except ServerFull as full:
            # The server's figure counts other clients' sessions, but only one of its workers.
            report.capacity = max(full.capacity or 0, report.sessions_opened)
            if report.sessions_opened < report.capacity:
                report.notes["capacity"] = f"only {report.sessions_opened} were free"
        except RolloutError as error:
            report.notes["capacity"] = f"session {report.sessions_opened + 1}: {error.message}"


async def find_attach(probe: Probe, report: CheckReport) -> None:
    """Drop a socket on purpose, and try to attach to the same session again."""
    try:
        async with (
            probe.with_settings(options=probe.env.options.replace(resume="attach")) as attaching,
            attaching.session() as session,
        ):
            await session.play(0)
            session.link.abort()
            report.attach = await attaching.connector.reattach(session.link) is not None
        report.notes["attach"] = (
            "a session outlived its socket"
            if report.attach
            else "a session could not be had again; attach needs sticky routing"
        )
    except ProtocolError:
        report.attach = False
        report.notes["attach"] = "the server does not honour session ids"
    except RolloutError as error:
        report.notes["attach"] = error.message
