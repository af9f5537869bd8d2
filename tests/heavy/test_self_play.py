import pytest

from benchmarks.self_play import against_random, hosted, share, train

RANDOM_WINS = {"0": 0.585, "1": 0.288}
"""How often random play wins tic-tac-toe against itself, in each seat."""


@pytest.mark.filterwarnings("ignore:identical_tasks")
@pytest.mark.timeout(600)
async def test_self_play_learns_to_beat_a_random_opponent_from_both_seats():
    async with hosted() as pool:
        scores = await against_random(pool, await train(pool, seed=0, updates=50), games=300)
    for seat, by_chance in RANDOM_WINS.items():
        assert scores[seat].total() == 300
        assert share(scores[seat], 1) >= by_chance + 0.15
