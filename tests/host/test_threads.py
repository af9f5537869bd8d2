"""An app's sync handlers, which run on threads."""

from rollout import Pool, Wire

THREADED = "local:tests.support.hosted_apps:threaded"


async def test_sync_handlers_keep_their_thread_and_do_not_prevent_a_fork():
    async with Pool(THREADED, size=3, wire=Wire(action="bare")) as pool, pool.session() as env:
        await env.reset()
        steps = [await env.step({"query": True}) for _ in range(20)]
        assert len({each.observation["thread"] for each in steps}) == 1
        assert await env.state() == {"ended": [True]}
        async with env.fork(2) as forks:
            for _ in range(3):
                steps = await pool.gather_steps([env, *forks], [{}] * 3)
                assert len({each.observation["draw"] for each in steps}) == 1
