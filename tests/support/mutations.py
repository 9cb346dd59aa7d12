"""Random changes to bytes, text and nested values, for the fuzzer. Each takes a `random.Random`."""

import math

INTEGERS = [0, 1, -1, 2, 3, 7, 31, 64, 255, 1024, 4097, 2**20, 2**31 - 1, 2**32 - 1, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1.0000001, 1e-38, 1e-29, 1e29, 3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "a", "0", "-1", "1e999", "\0", "\ud800", "é😀", "{", "{}", "[]", "null", "{{", "a.b", "9" * 5000]
SCALARS = [None, True, False, 2**64, 10**400, 1e308, 5e-324, *INTEGERS, *FLOATS, *TEXTS]


def spliced(rng, content, pieces):
    """Return bytes or text with a short stretch cut, replaced by one of the pieces, or repeated many times."""
    start = rng.randint(0, len(content))
    stop = start + rng.choice([0, 1, 2, 4, 8, 30])
    piece = rng.choice(pieces)
    return rng.choice(
        [
            content[:start],
            content[:start] + content[stop:],
            content[:start] + piece + content[stop:],
            content[:start] + piece + content[start:],
            content[:start] + piece + content[start + len(piece) :],
            content[:start]
            + rng.choice([piece, content[start:stop]]) * rng.choice([2, 9, 2000, 50_000])
            + content[start:],
        ]
    )


def damaged(rng, content):
    """Return the bytes with a few changes, most of which keep their length."""
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        number = rng.choice([*INTEGERS, rng.randrange(256)])
        piece = number.to_bytes(8, "little", signed=True)[: rng.choice([1, 1, 4, 8])]
        overwritten = content[:at] + piece + content[at + len(piece) :]
        content = overwritten if rng.random() < 0.8 else spliced(rng, content, [piece])
    return content


def changed(rng, value, others=(), leaf=None):
    """Return dicts and lists with one part dropped, added or replaced, by one of `others` or by an awkward value.

    `leaf` changes a part of any other type than JSON's.
    """
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
        draw = rng.random()
        if draw < 0.1:
            del value[key]
        elif draw < 0.15 and isinstance(value, dict):
            value[rng.choice([*TEXTS, *INTEGERS, spliced(rng, str(key), TEXTS[:-1])])] = value[key]
        elif draw < 0.15:
            value += [value[key]] * rng.choice([1, 300])
        else:
            value[key] = changed(rng, value[key], others, leaf)
        return value
    if rng.random() < 0.6:
        match value:
            case bool():
                return not value
            case int():
                return rng.choice([*INTEGERS, value - 1, value + 1, 2 * value, 10**400])
            case float():
                return rng.choice([*FLOATS, 1e308, 5e-324])
            case str():
                return spliced(rng, value, TEXTS[:-1])
            case _ if leaf and not isinstance(value, dict | list | None):
                return leaf(rng, value)
    new = rng.choice(rng.choice([SCALARS, others or SCALARS]))
    return rng.choice([new, new, new, [new], [value], {"a": new}, [], {}])


def parts_of(value):
    """Yield a value and all that is nested in it."""
    yield value
    for inner in value.values() if isinstance(value, dict) else value[:3] if isinstance(value, list) else ():
        yield from parts_of(inner)
