"""Imports the env: once in the master, or with `import_each` again in each process."""

import os
from collections.abc import Iterator

from rollout_transports import hosting
from rollout_transports.errors import UsageError, how_to_set

from . import secret_variables
from .disks.base import Disk
from .env_factory import EnvFactory
from .fork_obstacles import ForkObstacles
from .loading import load, registered_env
from .seeding import Generators, Known
from .settings import HostSettings
from .status import SharedStatus
from .threads import replace_anyio_threads
from .trials import run_in_fork

# Sessions already run in parallel, and a pool of OpenMP threads would hang in a fork.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class ImportedEnv:
    """The imported env, with the disk, status and random generators that its processes inherit.

    The constructor raises `UsageError` if the import fails, or leaves what forks cannot share.
    """

    def __init__(self, settings: HostSettings, disk: Disk, status: SharedStatus) -> None:
        self.settings, self.disk, self.status = settings, disk, status
        self.salt = os.urandom(8)
        """Random bytes that make the seeds that this host chooses differ from another host's."""
        self.generators = Generators()
        self.common_generators: Known = {}
        """The generators that the import made, which all the envs of one process would share."""
        self._factory: EnvFactory | None = None
        os.environ.update(_ONE_THREAD | os.environ)
        replace_anyio_threads()
        secret_variables.watch(os.environ.pop(hosting.WITHHELD, "").split())
        if settings.import_each:
            disk.mark_imported()
            problem = run_in_fork(self._try_import, disk.release)
            if problem != "":
                raise UsageError(problem or f"importing {settings.spec} crashes")
        else:
            obstacles = ForkObstacles()
            self._factory = self.factory()
            disk.mark_imported()
            if held := obstacles.after_import() or disk.fork_obstacle():
                raise UsageError(
                    f"importing {settings.spec} leaves {held}, which each session needs its own "
                    f"of; import it in each, with {how_to_set('import_each', 'import_each=True')}"
                )

    @property
    def needs_env_for_metadata(self) -> bool:
        """Whether a request such as `/schema` needs an env to be built, as there is no app."""
        return self._factory is not None and not self._factory.is_app

    def factory(self) -> EnvFactory:
        """Return the env's factory. With `import_each`, this first imports the env here."""
        if self._factory is not None:
            return self._factory
        with self.generators.tracking():
            loaded = load(self.disk.locate(self.settings.spec))
            if registration := self.settings.registration:
                loaded = registered_env(loaded, registration)
        self.common_generators = self.generators.known()
        if secret_variables.refusals:
            raise secret_variables.refusals[0]
        return EnvFactory(loaded, self.settings, self.generators.reseed)

    def _try_import(self) -> Iterator[str]:
        """Import the env in a trial, and yield the error's message or an empty string."""
        try:
            self.disk.add_layer(is_trial=True)
            self.factory()
            yield ""
        except UsageError as error:
            yield error.message
