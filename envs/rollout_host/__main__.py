"""The host that a pool starts for a `Local` target: `python -m rollout_host SETTINGS`."""

import json
import os
import sys

from rollout_envs.listening import listen
from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import as_wire

from .master import serve
from .secret_variables import take
from .settings import PROOF_VARIABLE, REGISTRATION_VARIABLE, TOKEN_VARIABLE, HostSettings


def main() -> None:
    given = json.loads(sys.argv.pop())
    sys.path[:] = given.pop("path")
    given |= {"wire": as_wire(given["wire"]), "shared": tuple(given["shared"]), "private": True}
    given |= {"proof": take(PROOF_VARIABLE), "registration": take(REGISTRATION_VARIABLE) or None}
    try:
        listener = listen("127.0.0.1", int(os.environ.pop("PORT")), token=take(TOKEN_VARIABLE))
        serve(HostSettings(**given), listener)
    except UsageError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
