"""Policies and scorers that the command can import."""


async def pay_as_asked(episode):
    """Plays the task's `pays`, one to a step."""
    pays = episode.task["pays"]
    return {"pay": pays[len(episode.steps)], "done": len(episode.steps) + 1 == len(pays)}


async def answer(episode):
    return {"guess": 1, "done": True}


def is_right(episode):
    return episode.steps[-1].action["guess"] == episode.meta["answer"]


async def wait_for_step(episode):
    return {"pay": 1, "done": True, "sleep": 0.5, "touch": episode.task["touch"]}
