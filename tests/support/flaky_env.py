"""A real OpenEnv server whose env cannot be built for the first two sessions."""

from tests.support.history_env import HistoryEnv, env_app


class FlakyEnv(HistoryEnv):
    serving, failures = False, 0

    def __init__(self):
        if FlakyEnv.serving and FlakyEnv.failures < 2:
            FlakyEnv.failures += 1
            raise RuntimeError("out of memory")
        super().__init__()


def app():
    served = env_app(FlakyEnv, 8)
    served.get("/failures")(lambda: FlakyEnv.failures)
    FlakyEnv.serving = True
    return served
