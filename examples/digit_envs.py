"""Two envs for grpo_async.py. Each shows three digits in turn, and pays for each right answer."""

import random


class AddOne:
    """Answer each digit with the next one, from 0 to 3 and round again."""

    sign = "+"

    def reset(self):
        self.digits, self.turn = random.choices(range(4), k=4), 0  # the host seeds `random`
        return self.observe()

    def step(self, action):
        right = action["digit"] == self.answer()
        self.turn += 1
        return self.observe(), right / 3, self.turn == 3

    def observe(self):
        return {"text": f"{self.sign}{self.digits[self.turn]}"}

    def answer(self):
        return (self.digits[self.turn] + 1) % 4


class Repeat(AddOne):
    """Answer each digit with itself."""

    sign = "="

    def answer(self):
        return self.digits[self.turn]
