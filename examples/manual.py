"""Text for the examples: Python's own help topics, which come with every Python."""

import random
import re
from pydoc_data.topics import topics

TOPICS = sorted(set(topics.values()), key=lambda text: (len(text), text))


def words():
    return re.findall(r"\w+|[^\w\s]", " ".join(TOPICS).lower())


def sentences(count):
    """Of the `count` longest topics, shuffled, each with the number of its topic."""
    found = {
        " ".join(each.split()): at for at, text in enumerate(TOPICS[-count:]) for each in re.split(r"[.:]\s", text)
    }
    rows = [(text, at) for text, at in found.items() if len(text.split()) > 5]
    random.Random(0).shuffle(rows)
    return rows
