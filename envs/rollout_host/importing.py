"""When the env is imported: once for all the workers, or in each."""

import os
import sys

from rollout_transports import hosting
from rollout_transports.errors import UsageError, how_to_set

from . import fork_obstacles as sharing
from . import orphans, withheld
from .disks.base import Disk
from .loading import load
from .seeding import Generators
from .settings import HostSettings
from .source import Source
from .threads import replace_anyio_threads

# Sessions are the parallelism, and a pool of OpenMP threads hangs in a fork.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Imported:
    """Raises `UsageError` if the import fails, or leaves what forks cannot share."""

    def __init__(self, settings: HostSettings, disk: Disk) -> None:
        self.settings, self.disk = settings, disk
        self.salt = os.urandom(8)
        """What makes the seeds that this host chooses unlike another's."""
        self.generators = Generators()
        self._source: Source | None = None
        os.environ.update(_ONE_THREAD | os.environ)
        replace_anyio_threads()
        withheld.watch(os.environ.pop(hosting.WITHHELD, "").split())
        if settings.import_each:
            disk.locate(settings.spec)  # which makes the copy that each process starts from
            self._try_in_a_fork()
        else:
            holdings = sharing.Holdings.now()
            self._source = self.source()
            if held := holdings.blocks_sessions() or disk.obstacle():
                raise UsageError(
                    f"importing {settings.spec} leaves {held}, which each session needs its own "
                    f"of; import it in each, with {how_to_set('import_each', 'import_each=True')}"
                )

    @property
    def builds_to_answer(self) -> bool:
        """Whether a request such as for the schema needs an env, since there is no app yet."""
        return self._source is not None and not self._source.is_app

    def source(self) -> Source:
        if self._source is not None:
            return self._source
        with self.generators.noting_new_ones():
            loaded = load(self.disk.locate(self.settings.spec))
        if withheld.refusals:
            raise withheld.refusals[0]
        return Source(loaded, self.settings, self.generators.scatter)

    def _try_in_a_fork(self) -> None:
        reading, writing = os.pipe()
        sys.stdout.flush()
        if not (trial := os.fork()):
            try:
                os.setpgid(0, 0)
                orphans.adopt()
                self.disk.add_layer(shares=False)
                self.source()
                os.write(writing, b"\n")
            except UsageError as error:
                os.write(writing, error.message.encode(errors="replace")[:4000])
            finally:
                os._exit(0)
        os.close(writing)
        try:
            said = os.read(reading, 4000)
        finally:
            os.close(reading)
            orphans.kill_tree(trial)  # with whatever the import has started
            os.waitpid(trial, 0)
            self.disk.release(trial)
        if said != b"\n":
            why = said.decode(errors="replace")
            raise UsageError(why or f"importing {self.settings.spec} crashes")
