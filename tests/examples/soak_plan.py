"""What each round of the soak does. It follows from the seed and the round's number alone."""

import itertools
import random
import signal
from dataclasses import dataclass, replace

STRATEGIES = ("full_shard", "shard_grad_op", "no_shard")
# The first two are the trainer's own --ranks. The last is a process a rank, as under torchrun.
LAUNCHES = ("processes", "threads", "variables")
DISTURBANCES = {"kill one": 3, "kill all": 3, "stop": 2, "pause": 2, "none": 1}
MOMENTS = {"start-up": 2, "step": 3, "save": 4, "ending": 1}
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
ROUNDS_TO_A_LONG_ONE = 50


@dataclass(frozen=True)
class Plan:
    ranks: int
    launch: str
    strategy: str
    view: str
    background: bool
    save_every: int
    keep_last: int
    disturbance: str
    moment: str
    # How many are taken before the moment, or in all if the job is to end by itself.
    steps: int
    # From 0 to 1: how long after the moment's start, and which process.
    delay: float
    victim: float
    to_all: bool
    stop_signal: signal.Signals
    pause_seconds: float
    # Whether its use of memory and descriptors is watched.
    is_long: bool = False

    @property
    def ends_by_itself(self) -> bool:
        return self.disturbance in ("pause", "none") or self.moment == "ending"


def draw(seed: int, number: int, long_steps: int) -> Plan:
    chance = random.Random(f"{seed} {number}")

    def weighted(weights: dict[str, int]) -> str:
        return chance.choices(list(weights), list(weights.values()))[0]

    disturbance = weighted(DISTURBANCES)
    plan = Plan(
        ranks=chance.randint(1, 8),
        launch=chance.choice(LAUNCHES),
        strategy=chance.choice(STRATEGIES),
        view=chance.choice(("sharded", "sharded", "full")),
        background=chance.random() < 0.5,
        save_every=chance.randint(1, 3),
        keep_last=chance.randint(1, 3),
        disturbance=disturbance,
        moment=weighted(MOMENTS),
        steps=chance.randint(1, 6),
        delay=chance.random(),
        victim=chance.random(),
        to_all=disturbance == "kill all" or (disturbance != "kill one" and chance.random() < 0.5),
        stop_signal=chance.choice(STOP_SIGNALS),
        pause_seconds=chance.uniform(0.01, 0.4),  # ranks look for dead peers every 0.1 s
    )
    turn, rest = divmod(number, ROUNDS_TO_A_LONG_ONE)
    if rest:
        return plan
    kinds = list(itertools.product((True, False), LAUNCHES))
    background, launch = kinds[turn % len(kinds)]
    return replace(
        plan,
        ranks=chance.randint(2, 4),
        launch=launch,
        background=background,
        save_every=5,
        disturbance="stop",
        moment="step",
        steps=long_steps,
        is_long=True,
    )
