import random

from tests.support.fuzz_frames import fuzz_once


async def test_damaged_frames_give_a_reply_or_a_typed_error():
    draw = random.Random(0)
    seen = {fuzz_once(draw).__name__ for _ in range(5000)}
    assert seen == {"StepResult", "dict", "EnvError", "ServerFull", "ProtocolError", "LinkLost"}
