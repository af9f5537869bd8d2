"""The envs, scores, token caps and tuning of the `trees` benchmark.

These were fixed before any method was run. A change here makes it another benchmark.
"""

from dataclasses import dataclass

import pyspiel
from pydantic import BaseModel

from rollout_envs.builtin import BuiltinEnv, Doors
from rollout_transports.messages import StepResult


class CatchAction(BaseModel):
    move: int


class Catch(BuiltinEnv):
    """OpenSpiel's `catch` with its default settings. The seed chooses the ball's column."""

    action_model = CatchAction
    game = pyspiel.load_game("catch")

    def reset(self, arguments):
        self.state = self.game.new_initial_state()
        self.state.apply_action(arguments["seed"] % 5)
        return StepResult(self.observe())

    async def step(self, action):
        self.state.apply_action(action.move)
        return StepResult(self.observe(), self.state.rewards()[0], self.state.is_terminal())

    def observe(self):
        board = str(self.state).replace("\n", "")
        paddle = board.index("x")
        row, column = divmod(board.index("o") if "o" in board else paddle, 5)
        return {"row": row, "column": column, "paddle": paddle % 5}


@dataclass(frozen=True)
class Case:
    """An env whose episodes take `steps` to win, and the share of held-out tasks to win."""

    env: type[BuiltinEnv]
    steps: int
    target: float
    token_cap: int


CASES = {"doors": Case(Doors, 10, 0.8, 500_000), "catch": Case(Catch, 9, 0.9, 200_000)}
METHODS = ("grpo", "tree", "states")
REPORTED_SEEDS = range(5)

HELD_OUT = range(10**9, 10**9 + 200)
"""The seeds of the tasks that give the score, in one plain, sampled episode each."""
SCORE_EVERY = 1.03
"""The score is measured after an update, if the tokens have grown by this factor since the last."""

# Each method tries TRIES settings on TUNING_SEEDS: half at random, and then half that are each one
# or two moves from the best so far. The FINALISTS go on to FINAL_SEEDS. The fewest tokens over all
# those seeds win, where a run that misses the score counts as its cap.
TRIES, FINALISTS = 48, 4
TUNING_SEEDS, FINAL_SEEDS = range(100, 104), range(104, 116)
KNOBS = {
    "rate": (0.003, 0.006, 0.012, 0.025, 0.05, 0.1, 0.2),
    "group_size": (2, 4, 8, 16, 32, 64, 128, 256),
    "groups": (1, 2, 4, 8, 16),  # for each update
    "scale": (False, True),  # whether advantages are divided by the group's standard deviation
}
TREE_KNOBS = {"first": (1, 2, 3, 4, 5, 6, 7, 8), "every": (1, 2, 3), "width": (2, 3, 4)}
"""A tree is `Tree(range(first, steps, every), width)`."""
