"""The meshes that train_llama is tested on, each as its flags.

The tests take a sample of them. With the variable EVERY_MESH set, they take all.
"""

import itertools
import os
from collections.abc import Sequence
from typing import Any

SEQUENCE = "--sequence-parallel"
SCHEDULES = ("1f1b", "gpipe", "interleaved")
TAKES_ALL = "EVERY_MESH" in os.environ
MOST_RANKS = 24 if TAKES_ALL else 16

Flags = tuple[Any, ...]


def mesh(data: int, tensor: int, *more: object, pipeline: int = 1, expert: int = 1) -> Flags:
    axes = {"--tensor": tensor, "--pipeline": pipeline, "--expert": expert}
    degrees = (word for axis in axes.items() if axis[1] > 1 for word in axis)
    return ("--ranks", pipeline * data * expert * tensor, *degrees, *more)


def ranks_of(flags: Flags) -> int:
    return flags[1]


def scheduled(name: str) -> Flags:
    return ("--pipeline-schedule", name)


def covering(choices: list[Flags]) -> list[Flags]:
    """A few of them, among which each two values meet that meet in any."""
    pairs = {choice: set(itertools.combinations(enumerate(choice), 2)) for choice in choices}
    unmet, sample = set().union(*pairs.values()), []
    while unmet:
        sample.append(max(choices, key=lambda choice: len(pairs[choice] & unmet)))
        unmet -= pairs[sample[-1]]
    return sample


def meshes(
    *,
    data: Sequence[int] = (1, 2, 3),
    tensor: Sequence[int] = (1, 2, 4),
    pipeline: Sequence[int] = (1, 2, 3),
    expert: Sequence[int] = (1,),
    layers: int = 5,
    most: int = MOST_RANKS,
) -> list[Flags]:
    """The combinations of those degrees, with and without sequence parallelism, by any schedule."""
    found = {}
    for choice in itertools.product(data, tensor, (False, True), pipeline, SCHEDULES, expert):
        d, t, splits_tokens, p, schedule, e = choice
        is_redundant = (t == 1 and splits_tokens) or (p == 1 and schedule != SCHEDULES[0])
        stages = 2 * p if schedule == "interleaved" else p
        if not is_redundant and stages <= layers and d * t * p * e <= most:
            more = (SEQUENCE,) * splits_tokens + scheduled(schedule) * (p > 1)
            found[choice] = mesh(d, t, *more, pipeline=p, expert=e)
    return [found[choice] for choice in (found if TAKES_ALL else covering(list(found)))]
