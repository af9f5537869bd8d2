"""Results by player and by seat: in a run, a report, training metrics and an export."""

import json

import pytest

import rollout
from rollout import EndEpisode, Local, Players, Pool, Tree, UsageError
from rollout.cli.report_tables import show_scores
from rollout.reports.export import Export
from tests.support.chat_server import chat_server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Bids:
    """Each seat bids twice. The higher total wins, and the first seat starts a point ahead."""

    def reset(self, seed=0):
        if seed == 99:
            raise RuntimeError("no table")
        self.totals, self.moves = [1, 0], 0
        return {"turn": 0, "hand": "hand of 0"}

    def step(self, action: dict):
        self.totals[self.moves % 2] += action["bid"]
        self.moves += 1
        done, turn = self.moves == 4, self.moves % 2
        lead = (self.totals[0] > self.totals[1]) - (self.totals[0] < self.totals[1])
        return {"turn": turn, "hand": f"hand of {turn}"}, lead * done, done


async def bold(episode):
    return {"bid": int(not episode.steps)}


async def meek(episode):
    return {"bid": 0}


def players(**policies):
    options = {"turn": "observation.turn", "seats": [0, 1], "paid_to": 0, "zero_sum": True}
    return Players(policies, **options)


def lines(scores):
    return {(it.player, it.seat): (it.mean, it.wins, it.draws, it.losses) for it in scores}


async def test_a_run_and_its_report_give_each_player_and_seat(tmp_path, capsys):
    game = players(bold=bold, **{"<i>[red]meek": meek})
    result = await rollout.run(Local(Bids), game, episodes=8, out=tmp_path)
    report = rollout.report(tmp_path)
    [cell] = report.cells
    assert cell.players == result.cells[0].players and cell.player == "bold"
    assert lines(cell.players) == {
        ("bold", None): (0.5, 4, 4, 0),
        ("bold", "0"): (1, 4, 0, 0),
        ("bold", "1"): (0, 0, 4, 0),
        ("<i>[red]meek", None): (-0.5, 0, 4, 4),
        ("<i>[red]meek", "0"): (0, 0, 4, 0),
        ("<i>[red]meek", "1"): (-1, 0, 0, 4),
    }
    assert (cell.players[0].interval, cell.players[0].win_rate) == (cell.interval, 0.5)
    assert cell.players[1].interval is None  # a binomial one would rule out a loss
    assert json.loads(json.dumps(report.to_dict()))["cells"][0]["players"][1]["seat"] == "0"
    report.write_html(tmp_path / "page.html")
    assert "<bdi>&lt;i&gt;[red]meek</bdi></td>" in (tmp_path / "page.html").read_text()
    show_scores(report)
    assert capsys.readouterr().out.count("<i>[red]meek ") >= 3


async def test_a_quitter_loses_and_an_unseated_game_is_unknown_for_all(tmp_path):
    async def quitter(episode):
        if episode.task["seed"] == 1:
            raise EndEpisode("I resign")
        return {"bid": 0}

    tasks = [{"seed": seed} for seed in (0, 1, 2, 99)]
    await rollout.run(Local(Bids), players(bold=bold, quitter=quitter), tasks=tasks, out=tmp_path)
    [cell] = rollout.report(tmp_path).cells
    ours, theirs = (each for each in cell.players if each.seat is None)
    assert (ours.wins, ours.unknown, ours.mean_range) == (3, 2, (0, 1))
    assert (theirs.losses, theirs.unknown, theirs.mean_range) == (3, 2, (-1, 0))
    assert (cell.mean, cell.mean_range) == (ours.mean, ours.mean_range)


async def test_training_logs_each_player_and_refuses_a_group_score():
    game = players(bold=bold, meek=meek)
    async with Pool(Local(Bids), size=2) as pool:
        async with rollout.collect(pool, game, episodes=2, group_size=2) as groups:
            assert len([group async for group in groups]) == 2
        with pytest.raises(UsageError, match="leave out group_score"):
            async with rollout.collect(pool, game, [{}], group_size=2, group_score=list):
                pass
    metrics = groups.metrics()
    names = ["bold/reward", "bold/win", "bold/seat_1/draw", "meek/loss", "meek/seat_1/reward"]
    assert [metrics[f"players/{name}"] for name in names] == [0.5, 0.5, 1, 0.5, -1]


async def test_the_results_of_a_tree_are_weighed(tmp_path):
    game = players(first=meek, second=meek)
    options = {"episodes": 1, "group_size": 2, "tree": Tree([1]), "out": tmp_path}
    async with Pool(Local(Bids), size=1) as pool, rollout.collect(pool, game, **options) as groups:
        assert len([group async for group in groups]) == 1
    rows = list(map(json.loads, (stored := tmp_path / "episodes.jsonl").read_text().splitlines()))
    rows[0] |= {"weight": 1.5, "reward": 0, "rewards": {"first": 0, "second": 0}}
    rows[1] |= {"weight": 0.5}
    stored.write_text("".join(json.dumps(each) + "\n" for each in rows))
    first = rollout.report(tmp_path).cells[0].players[0]
    assert (first.wins, first.draws, first.losses, first.win_rate) == (0.5, 1.5, 0, 0.25)


async def test_an_export_has_each_players_own_chat_and_each_turn_once(tmp_path):
    async with (
        chat_server(lambda _: f'Turn {len(server.bodies)}. {{"bid": 0}}') as server,
        Pool(Local(Bids), size=1) as pool,
    ):
        model = rollout.ModelPolicy("m", base_url=server.url, system="Bid.")
        options = {"episodes": 1, "group_size": 2, "tree": Tree([1]), "out": tmp_path}
        async with rollout.collect(pool, players(a=model, b=model), **options) as groups:
            assert len([group async for group in groups]) == 1

    def chats(min_score):
        Export([tmp_path], min_score).write_chats(path := tmp_path / "chats.jsonl")
        return [json.loads(line)["messages"] for line in path.read_text().splitlines()]

    hands = [{n for n in "01" if f"hand of {n}" in json.dumps(chat)} for chat in chats(None)]
    assert hands == [{"0"}, {"1"}] * 2
    said = [each for chat in chats(None) for each in chat if each["role"] == "assistant"]
    trained = [each["content"] for each in said if "weight" not in each]
    assert len(trained) == len(set(trained)) == len(server.bodies) == 7
    assert chats(1) == chats(None)[::2]
