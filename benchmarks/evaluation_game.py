"""The game that every tool plays in `evaluation`. It imports nothing, so any venv can play it."""

TURNS = 5
RULES = 'Each turn shows a code. Reply with one JSON object, such as {"move": 3}.'
SCENE = (
    "You stand before a locked door with ten levers, numbered from zero to nine. Each lever opens "
    "it a little or a lot, and changes the next code. Choose the one that you will pull."
)


class Game:
    """Five turns, whose observations and rewards depend on the seed and on every move."""

    def reset(self, seed: int = 0):
        self.code, self.turn = seed * 7919 % 9973, 0
        return self.observation()

    def step(self, action: dict):
        self.code, self.turn = (self.code * 31 + action["move"]) % 9973, self.turn + 1
        return self.observation(), self.code % 8 / 8, self.turn == TURNS

    def observation(self):
        return {"text": f"Turn {self.turn}. {SCENE} Code {self.code:04}."}
