"""Ways to spoil a value and its bytes."""

import json

_DEEP = "deeply nested"
ODD = [None, True, -1, 7, 10**400, 1e308, float("nan"), "", "error", "..", "a\r\nb", "\ud800"]
ODD += ["\U0001f600", "x" * 300, [], [[]], [{}], {}, {"": {}}, _DEEP]


def reshaped(value, draw, rate=0.08, others=()):
    if draw.random() < rate:
        return draw.choice([*ODD, *others])
    if isinstance(value, dict):
        kept = (key for key in value if draw.random() > rate / 2)
        return {key: reshaped(value[key], draw, rate, others) for key in kept}
    return [reshaped(e, draw, rate, others) for e in value] if isinstance(value, list) else value


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([0, 0, 0, 1, 3])):
        at = draw.randrange(draw.choice([4, len(data) + 1]))
        data[at : at + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
    return bytes(data)


def spoilt_json(value, draw, rate=0.08, others=()):
    depth = draw.choice([150, 190, 5000])
    text = json.dumps(reshaped(value, draw, rate, others))
    return damaged(text.replace(f'"{_DEEP}"', "[" * depth + "]" * depth).encode(), draw)
