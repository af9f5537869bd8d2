import asyncio
import gc

from rollout.episodes.stepwise import StepwiseEpisode


def test_an_error_that_comes_as_the_caller_is_cancelled_is_not_logged_as_unretrieved(caplog):
    async def main():
        async def play():
            caller.cancel()
            raise RuntimeError("too many failures")

        episode = StepwiseEpisode()
        caller = asyncio.create_task(episode.start(play()))
        await asyncio.wait([caller])
        await episode.aclose()
        assert caller.cancelled()

    asyncio.run(main())
    gc.collect()
    assert "too many failures" not in caplog.text
