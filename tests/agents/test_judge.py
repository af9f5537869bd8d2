import pytest
from aiohttp import web

from rollout import Episode, Judge
from rollout.episodes.score_calls import NoScore
from tests.support.chat_server import chat_server
from tests.support.model_play import QUICK, in_turn


async def verdict_on(episode, *replies):
    async with chat_server(in_turn(*replies)) as server:
        return await Judge("m", base_url=server.url, rubric="Good?", retry=QUICK)(episode)


@pytest.mark.parametrize(
    "reply",
    [
        '{"reason": "it sent {guess} and a lone }", "score": 0.5}',
        r'{"score": 0.5, "reason": "it is \sqrt{2}, not \\frac{1}{2} or \"{\""}',
        '```json\n{"parts": {"style": {"score": 1}}, "score": 0.5}\n```',
        'It wrote {"score": 1} and { itself. {"score": 0.5}.',
    ],
)
async def test_a_reason_may_hold_braces(reply):
    assert await verdict_on(Episode({}), reply) == 0.5


@pytest.mark.parametrize("reply", ['{"parts": {"score": 1}}', '{"score": 1} or rather {x}'])
async def test_a_score_that_does_not_close_the_reply_is_not_taken(reply):
    with pytest.raises(NoScore):
        await verdict_on(Episode({}), reply)


async def test_a_key_in_the_task_is_not_sent_to_the_judge():
    async with chat_server(in_turn('{"score": 1}')) as server:
        judge = Judge("m", base_url=server.url, rubric="Good?")
        await judge(Episode({"api_key": "key-0123456789", "question": "Why?"}))
    assert "Why?" in str(server.bodies) and "key-0123" not in str(server.bodies)


async def test_a_judges_second_try_is_not_the_episodes():
    episode = Episode({})
    assert await verdict_on(episode, web.Response(status=504), '{"score": 1}') == 1
    assert not episode.redrawn and not episode.usage
