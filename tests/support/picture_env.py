"""An env that shows a square in another shade of red on each turn."""

import base64
import io

from PIL import Image
from pydantic import BaseModel

from rollout import Adapter


class Look(BaseModel):
    word: str


class PictureAdapter(Adapter):
    action_model = Look


class Pictures:
    size = (16, 16)

    def reset(self, seed=0):
        self.red = 100 * seed
        return self._observe()

    def step(self, action):
        self.red += 10
        return self._observe(), float(action["word"] == "red"), self.red % 100 == 20

    def _observe(self):
        Image.new("RGB", self.size, (self.red, 0, 0)).save(file := io.BytesIO(), "PNG")
        return {"picture": base64.b64encode(file.getvalue()).decode()}


class Widening(Pictures):
    """To a Qwen vision model, its pictures are 4, 6 and 8 tokens."""

    @property
    def size(self):
        return 56 + 28 * (self.red % 100 // 10), 56


class Corrupt(Pictures):
    """Its picture is cut short at the reset for seed 0, and after as many steps as a later seed."""

    def _observe(self):
        picture = super()._observe()["picture"]
        return {"picture": picture[:60] if self.red % 110 == 0 else picture}
