"""The rows of the `llama` workload that time dispatch and combine."""

from runner import Figures, Runner
from table import Row, aim, digits, of_limit, ratio

LEAST_SHARE_OF_LIMIT = 0.7
LEAST_SPEED = 4


def dispatch_and_combine(runner: Runner) -> tuple[list[Row], Figures]:
    runs = runner.benchmark("experts")
    ours = {f"{name}_ms": runs[name]["median_ms"] for name in ("forward", "staged", "training")}
    bytes_per_ms = runs["streaming"]["bytes"] / runs["streaming"]["median_ms"]
    limit_ms = ours["limit_ms"] = runs["forward"]["bytes"] / bytes_per_ms
    peer = runner.pytorch("experts") if runner.has_peers else {}

    def row(title: str, key: str, peers_key: str) -> Row:
        against = (digits(peer[peers_key]), ratio(peer[peers_key], ours[key])) if peer else ("", "")
        return (title, digits(ours[key]), *against, "", "")

    ms = ours["forward_ms"]
    limit = f"the limit, at {bytes_per_ms / 1e6:.1f} GB/s a rank"
    share = f"{LEAST_SHARE_OF_LIMIT:.0%} of the limit"
    table: list[Row] = [
        ("", "ms", "PyTorch, ms", "speed / PyTorch's", "", ""),
        row("dispatch and combine", "forward_ms", "forward_ms"),
        row("  staged from ordinary memory", "staged_ms", "forward_ms"),
        row("  with their backward passes", "training_ms", "training_ms"),
        (limit, digits(limit_ms), "", "", "", ""),
        aim(share, of_limit(limit_ms, ms), limit_ms >= LEAST_SHARE_OF_LIMIT * ms),
    ]
    if not peer:
        return table, ours
    peer_ms = peer["forward_ms"]
    table.append(aim(f"{LEAST_SPEED}x PyTorch", ratio(peer_ms, ms), peer_ms >= LEAST_SPEED * ms))
    return table, ours | {"pytorch": peer}
