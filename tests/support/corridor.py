"""An env for vector envs: some moves are illegal, and an episode may run out of time."""


class Corridor:
    def reset(self, seed, length=3, limit=6):
        self.at, self.steps, self.length, self.limit = 0, 0, length, limit
        return self.observe(), {"seed": seed, "length": length}

    def step(self, move: int):
        if move not in self.observe()["legal"]:
            raise ValueError("illegal")
        self.at, self.steps = self.at + (move == 1), self.steps + 1
        won = self.at == self.length
        late = not won and self.steps == self.limit
        info = {"late": late, "note": move or "stayed"}
        return self.observe(), float(won), won or late, info

    def observe(self):
        return {"at": self.at, "legal": [0, 1, 2 + self.at % 2]}
