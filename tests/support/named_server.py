"""One server of the named envs for the whole test run, whichever folder asks first."""

import atexit
import functools

from tests.support.processes import Server


@functools.cache
def named_url():
    server = Server("tests.support.named_envs:app").start()
    atexit.register(server.stop)
    return server.url
