"""Workloads that time a training step, or a part of one."""

import json
import tempfile

from runner import Figures, Runner, mpirun, output_of
from table import Row, aim, digits, of_limit, ratio

from workloads.experts import dispatch_and_combine

# What one of two ranks must read plus write. docs/performance.md derives these.
GPT2_PARAMETERS = 124_439_808
STEP_BYTES = 23 * GPT2_PARAMETERS
OPTIMIZER_BYTES = 17 * GPT2_PARAMETERS
LION_BYTES = 13 * GPT2_PARAMETERS

TOKENS_IN_A_STEP = 2 * 256
TOKENS_IN_A_PIPELINES_STEP = 4 * 256
PARTS = ("products", "other_maths", "shardlib_and_waits")
# The aims: an axis, its peer and the least multiple of the peer's speed; and shares of the step.
LLAMA_SPEEDS = (("data", "FSDP2", 3), ("tensor", "DTensor", 2), ("pipeline", "pipelining", 1.5))
LLAMA_LIBRARY_SHARE = 0.1
COST_OF_GRAINS = 0.1
LLAMA_MESHES = {
    "data": "2 data ranks",
    "tensor": "2 tensor ranks",
    "sequence": "with sequence parallelism",
    "pipeline": "2 stages",
    "mixtral": "a Mixtral on 2 expert ranks",
}


def step_figures(run: Figures) -> Figures:
    return {"step_ms": run["median_ms"], "pss_mib": run["pss_mib"]}


def step_table(rows: dict[str, Figures], peer_name: str = "FSDP2") -> list[Row]:
    peer = rows.get(peer_name)
    table: list[Row] = [("", "ms a step", "MiB a rank", f"speed / {peer_name}'s")]
    for name, row in rows.items():
        memory = (
            f"{row['pss_mib']:,.0f} PSS" if "pss_mib" in row else f"{row['peak_mib']:,.0f} peak"
        )
        speed = ratio(peer["step_ms"], row["step_ms"]) if peer else ""
        table.append((name, digits(row["step_ms"]), memory, speed))
    return table


def step(runner: Runner) -> tuple[list[Row], Figures]:
    runs = runner.benchmark("step")
    runs |= runner.benchmark("step", ["env", "BENCH_HYBRID=1"])
    runs |= runner.benchmark("step", ["env", "BENCH_THREADS=1"])
    runs |= runner.benchmark("step", mpirun("tcp"))
    titles = {
        "copying_gather": "copying gather",
        "shard_grad_op": "shard_grad_op, copying gather",
        "no_shard": "no_shard",
        "hybrid_shard": "hybrid_shard, 2 x 2 ranks",
        "mpi": "MPI over loopback TCP",
        "eight_bytes": "8 bytes a parameter",
        "int8_gathers": "int8 gathers",
        "fp8_and_int4": "fp8 gathers, int4 gradients",
        "one_thread": "one rank",
        "two_threads": "one rank of two threads",
    }
    others = {name: step_figures(runs[name]) for name in titles}
    rows = {"shardlib": step_figures(runs["default"])}
    rows |= {f"  {titles[name]}": row for name, row in others.items()}
    fixed_ms = runs["tiny_loop"]["median_ms"] / 1000
    added_ms = runs["tiny_trainer"]["median_ms"] / 1000 - fixed_ms
    figures = {**rows["shardlib"], **others, "trainer_adds_ms": added_ms, "fixed_ms": fixed_ms}
    if runner.has_peers:
        figures["fsdp2"] = rows["FSDP2"] = runner.pytorch("step", "fsdp2")
        figures["ddp"] = rows["DDP"] = runner.pytorch("step", "ddp")
    share = f"{100 * added_ms / figures['step_ms']:.3f}% of a step"
    bytes_per_ms = runs["streaming"]["bytes"] / runs["streaming"]["median_ms"]
    limit_ms = figures["limit_ms"] = STEP_BYTES / bytes_per_ms
    reached = of_limit(limit_ms, figures["step_ms"])
    return [
        *step_table(rows),
        (f"the limit, at {bytes_per_ms / 1e6:.1f} GB/s a rank", digits(limit_ms), reached, ""),
        ("what the trainer adds", f"{added_ms:.4f}", share, ""),
        ("a step at width 1, with all its untraced spans", f"{fixed_ms:.4f}", "", ""),
    ], figures


def scale(runner: Runner) -> tuple[list[Row], Figures]:
    runs = runner.benchmark("step", ["env", "BENCH_GROWTH=1"])
    few_ms, many_ms = runs["split"]["few_ms"], runs["split"]["median_ms"]
    figures = {"split_time": many_ms / few_ms}
    split = (digits(few_ms), digits(many_ms), ratio(many_ms, few_ms), "")
    table: list[Row] = [
        ("", "ms", "then, ms", "time", "memory"),
        ("a step, on 100 tensors and then 10,000", *split),
    ]
    for title, name in [
        ("set-up and 3 steps, with 10x the parameters", "parameters"),
        ("  with 10x the units", "units"),
        ("  with 10x the tensors", "tensors"),
    ]:
        few, many = runs[f"{name}/few"], runs[f"{name}/many"]
        figures[f"{name}_time"] = many["median_ms"] / few["median_ms"]
        figures[f"{name}_memory"] = many["mib"] / few["mib"]
        ratios = (f"{figures[f'{name}_{kind}']:.2f}x" for kind in ("time", "memory"))
        table.append((title, digits(few["median_ms"]), digits(many["median_ms"]), *ratios))
    with tempfile.TemporaryDirectory(dir=runner.programs) as folder:
        figures |= json.loads(output_of([runner.programs / "llama_405b_bench", folder]))
    memory = f"{figures['set_up_mib']:.0f} MiB"
    return [
        *table,
        ("a rank's set-up for Llama 405B on 16,384", digits(figures["set_up_ms"]), "", "", memory),
        ("  its manifest", "", "", "", f"{figures['manifest_mib']:.1f} MiB"),
    ], figures


def optimizer(runner: Runner) -> tuple[list[Row], Figures]:
    times = runner.benchmark("optimizer")
    ours, lion_ms = times["default"]["median_ms"], times["lion"]["median_ms"]
    lion_share = (LION_BYTES / lion_ms) / (OPTIMIZER_BYTES / ours)
    lion = ("a user's Lion", digits(lion_ms), f"{lion_share:.0%} of AdamW's bytes a second")
    limit_ms = runner.limit_ms(OPTIMIZER_BYTES)
    limit = ("the limit", digits(limit_ms), of_limit(limit_ms, ours))
    figures = {"optimizer_ms": ours, "lion_ms": lion_ms}
    if not runner.has_peers:
        return [("", "ms", ""), ("shardlib", digits(ours), ""), limit, lion], figures
    peer = figures["pytorch"] = runner.pytorch("optimizer")
    return [
        ("", "ms", "speed / PyTorch's"),
        ("shardlib", digits(ours), ratio(peer["optimizer_ms"], ours)),
        limit,
        lion,
        ("PyTorch", digits(peer["optimizer_ms"]), ""),
        *((f"  {part}", digits(peer[f"{part}_ms"]), "") for part in ("clip", "adamw", "cast")),
    ], figures


def token_rates(table: list[Row], rows: dict[str, Figures], tokens: int) -> list[Row]:
    """Adds two columns to a table that has a heading, and then a line for each of `rows`."""
    for row in rows.values():
        row["tokens_per_s"] = tokens / row["step_ms"] * 1e3
    rates = ["tokens a second", *(digits(row["tokens_per_s"]) for row in rows.values())]
    dtypes = ["dtype", *("bf16" if row["bits"] == 16 else "fp32" for row in rows.values())]
    return [(*line, *more) for line, *more in zip(table, rates, dtypes, strict=True)]


def token_table(
    runner: Runner,
    script: str,
    ours: dict[str, Figures],
    *names: str,
    tokens: int = TOKENS_IN_A_STEP,
) -> tuple[list[Row], Figures]:
    """Returns the peers' figures too. Speeds are measured against the first peer's."""
    peers = {name: runner.pytorch(script, name.lower()) for name in names if runner.has_peers}
    table = token_rates(step_table(ours | peers, names[0]), ours | peers, tokens)
    return table, {name.lower(): peer for name, peer in peers.items()}


def trainer_figures(run: Figures) -> Figures:
    shares = (run["products_share"], run["other_maths_share"])
    parts = zip(PARTS, (*shares, 1 - sum(shares)), strict=True)
    times = {f"{name}_ms": share * run["median_ms"] for name, share in parts}
    return step_figures(run) | times | {"bits": 16}


def part_rows(ours: Figures) -> list[Row]:
    return [
        (f"  {name.replace('_', ' ')}", digits(ours[f"{name}_ms"]), "", "", "", "")
        for name in PARTS
    ]


def gpt(runner: Runner) -> tuple[list[Row], Figures]:
    ours = trainer_figures(runner.benchmark("gpt")["default"])
    table, peers = token_table(runner, "gpt", {"shardlib": ours}, "FSDP2")
    table[2:2] = part_rows(ours)
    return table, ours | peers


def cost_of_grains(runs: dict[str, Figures]) -> tuple[list[Row], Figures]:
    table: list[Row] = [("", "ms a step", "with 4 grains", "their cost", "", "")]
    costs = {}
    for name, title in LLAMA_MESHES.items():
        plain_ms, cut_ms = runs[name]["median_ms"], runs[f"{name}/grains"]["median_ms"]
        costs[name] = cut_ms / plain_ms - 1
        table.append((title, digits(plain_ms), digits(cut_ms), f"{costs[name]:+.1%}", "", ""))
    most = max(costs.values())
    verdict = aim(
        f"grains cost {COST_OF_GRAINS:.0%} at most", f"{most:+.1%}", most <= COST_OF_GRAINS
    )
    return [*table, verdict], costs


def llama(runner: Runner) -> tuple[list[Row], Figures]:
    runs = runner.benchmark("llama")
    figures = {name: trainer_figures(runs[name]) for name in LLAMA_MESHES}
    table, aims = [], []
    for axis, peer, least in LLAMA_SPEEDS:
        ours = {f"shardlib, {LLAMA_MESHES[axis]}": figures[axis]}
        if axis == "tensor":
            ours[LLAMA_MESHES["sequence"]] = figures["sequence"]
        tokens = TOKENS_IN_A_PIPELINES_STEP if axis == "pipeline" else TOKENS_IN_A_STEP
        rows, peers = token_table(runner, "llama", ours, peer, tokens=tokens)
        table += [*rows[:2], *part_rows(figures[axis]), *rows[2:]]
        figures[axis] |= peers
        for other in peers.values():
            speed = other["step_ms"] / figures[axis]["step_ms"]
            aims.append(aim(f"{least}x {peer}", f"{speed:.2f}x", speed >= least))
    tensor = figures["tensor"]
    share = tensor["library_share"] = tensor["shardlib_and_waits_ms"] / tensor["step_ms"]
    title = f"shardlib under {LLAMA_LIBRARY_SHARE:.0%} of the tensor step"
    aims.append(aim(title, f"{share:.1%}", share < LLAMA_LIBRARY_SHARE))
    grains, figures["cost_of_grains"] = cost_of_grains(runs)
    experts, figures["experts"] = dispatch_and_combine(runner)
    return [*table, *aims, *grains, *experts], figures


def torch(runner: Runner) -> tuple[list[Row], Figures]:
    ours = runner.pytorch("gpt", "shardlib")
    table, peers = token_table(runner, "gpt", {"shardlib": ours}, "FSDP2", "DDP")
    return table, ours | peers
