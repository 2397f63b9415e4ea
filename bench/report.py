"""Runs workloads beside their peers, and prints a table and a line of JSON for each."""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chart
from runner import Figures, Runner, mpirun, output_of

Row = Sequence[str]

ROOT = Path(__file__).resolve().parents[1]
SIZES = {4 << 10: "4KiB", 1 << 20: "1MiB", 64 << 20: "64MiB"}
OPERATIONS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
# What one of two ranks must read plus write. docs/performance.md derives these.
GPT2_PARAMETERS = 124_439_808
STEP_BYTES = 23 * GPT2_PARAMETERS
OPTIMIZER_BYTES = 17 * GPT2_PARAMETERS
LION_BYTES = 13 * GPT2_PARAMETERS
LOOKUP_BYTES = 4096 * 20 * 4 * 64 * 4
BYTES_PER_BYTE = {"all_gather": 2, "reduce_scatter": 1.5, "all_reduce": 2, "all_to_all": 2}


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(peer: float, ours: float) -> str:
    return f"{peer / ours:.2f}x"


def of_limit(limit_ms: float, ms: float) -> str:
    return f"{100 * limit_ms / ms:.0f}% reached"


def step_figures(run: Figures) -> Figures:
    return {"step_ms": run["median_ms"], "pss_mib": run["pss_mib"]}


def step_table(rows: dict[str, Figures]) -> list[Row]:
    peer = rows.get("FSDP2")
    table: list[Row] = [("", "ms a step", "MiB a rank", "speed / FSDP2's")]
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


def token_table(runner: Runner, ours: Figures, *names: str) -> tuple[list[Row], Figures]:
    peers = {name: runner.pytorch("gpt", name.lower()) for name in names if runner.has_peers}
    rows = {"shardlib": ours} | peers
    for row in rows.values():
        row["tokens_per_s"] = 2 * 256 / row["step_ms"] * 1e3
    rates = ["tokens a second", *(digits(row["tokens_per_s"]) for row in rows.values())]
    dtypes = ["dtype", *("bf16" if row["bits"] == 16 else "fp32" for row in rows.values())]
    table: list[Row] = [
        (*r, *more) for r, *more in zip(step_table(rows), rates, dtypes, strict=True)
    ]
    return table, ours | {name.lower(): peer for name, peer in peers.items()}


def gpt(runner: Runner) -> tuple[list[Row], Figures]:
    run = runner.benchmark("gpt")["default"]
    shares = {"products": run["products_share"], "other_maths": run["other_maths_share"]}
    shares["shardlib_and_waits"] = 1 - sum(shares.values())
    parts = {f"{name}_ms": share * run["median_ms"] for name, share in shares.items()}
    ours = step_figures(run) | parts | {"bits": 16}
    table, figures = token_table(runner, ours, "FSDP2")
    table[2:2] = [
        (f"  {name.replace('_', ' ')}", digits(parts[f"{name}_ms"]), "", "", "", "")
        for name in shares
    ]
    return table, figures


def torch(runner: Runner) -> tuple[list[Row], Figures]:
    return token_table(runner, runner.pytorch("gpt", "shardlib"), "FSDP2", "DDP")


def build(_runner: Runner) -> tuple[list[Row], Figures]:
    def seconds(source: Path, *flags: str) -> float:
        command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", f"-I{ROOT}/include", *flags]
        began = time.perf_counter()
        output_of([*command, "-c", source, "-o/dev/null"])
        return time.perf_counter() - began

    rows: list[Row] = [("seconds at -O2", "header-only", "compiled mode")]
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        umbrella = Path(folder, "umbrella.cpp")
        umbrella.write_text("#include <shardlib/shardlib.hpp>\n")
        for source in ROOT / "examples" / "minimal.cpp", umbrella:
            plain, compiled = (
                statistics.median(seconds(source, *flags) for _ in range(3))
                for flags in ([], ["-DSHARDLIB_COMPILED"])
            )
            rows.append((source.stem, digits(plain), digits(compiled)))
            figures |= {f"{source.stem}_s": plain, f"{source.stem}_compiled_s": compiled}
    library = seconds(ROOT / "include/shardlib/implementation/all.cpp", "-DSHARDLIB_COMPILED")
    rows.append(("implementation, once", "", digits(library)))
    return rows, figures | {"implementation_s": library}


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


def collectives(runner: Runner) -> tuple[list[Row], Figures]:
    program = runner.programs / "collectives_bench"
    times = runner.sweep("default", program) | runner.sweep("adopted", program, "--adopted")
    libraries = ["default", "adopted"]
    if runner.has_peers:
        times |= runner.sweep("open_mpi", *mpirun("vader"), runner.programs / "mpi_bench")
        times |= {f"gloo/{case}": ms for case, ms in runner.pytorch("collectives").items()}
        libraries += ["open_mpi", "gloo"]

    titles = ["shardlib", "adopted memory", "Open MPI", "gloo"][: len(libraries)]
    table: list[Row] = [("microseconds", *titles, *(f"speed / {peer}'s" for peer in titles[2:]))]
    figures: dict[str, Figures] = {library: {} for library in libraries}
    for size, label in SIZES.items():
        for operation in OPERATIONS:
            row = [times[f"{library}/{operation}/{size}"] for library in libraries]
            for library, ms in zip(libraries, row, strict=True):
                figures[library][f"{operation}_{label}_ms"] = ms
            ratios = [ratio(peer, row[0]) for peer in row[2:]]
            table.append((f"{operation} {label}", *(digits(1e3 * ms) for ms in row), *ratios))
    ours = figures.pop("default")
    for operation, factor in BYTES_PER_BYTE.items():
        limit_ms = runner.limit_ms(factor * (64 << 20))
        cells = [digits(1e3 * limit_ms), of_limit(limit_ms, ours[f"{operation}_64MiB_ms"])]
        table.append((f"{operation}'s limit", *cells, *[""] * (len(table[0]) - 3)))
    return table, ours | figures


@contextlib.contextmanager
def folder_on_disk(runner: Runner) -> Iterator[None]:
    """By default it is in the build folder, because the usual temporary one may be memory."""
    parent = os.environ.get("BENCH_FOLDER", str(runner.programs))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        os.environ["BENCH_FOLDER"] = folder
        yield
    os.environ["BENCH_FOLDER"] = parent


def times_of(runs: dict[str, Figures]) -> Figures:
    return {f"{name}_ms": run["median_ms"] for name, run in runs.items()}


def transfer(runner: Runner) -> tuple[list[Row], Figures]:
    ours = times_of(runner.benchmark("transfer"))
    with folder_on_disk(runner):
        for ranks in (2, 4, 8, 32):
            ours |= times_of(runner.benchmark("transfer", ["env", f"BENCH_RANKS={ranks}"]))
    ours |= times_of(runner.benchmark("transfer", ["env", "BENCH_PLANS=1"]))
    if runner.has_peers:
        ours |= runner.pytorch("transfer")

    def row(title: str, name: str, rival: str = "", whose: str = "") -> Row:
        ms, rival_ms = ours[f"{name}_ms"], ours.get(f"{rival}_ms")
        against = (digits(rival_ms), whose, ratio(rival_ms, ms)) if rival_ms else ("", "", "")
        return (title, digits(ms), *against)

    return [
        ("", "shardlib, ms", "against, ms", "of", "speed"),
        row("rows to columns", "transfer", "copy", "one copy"),
        row("", "transfer", "uncached_copy", "one copy around the caches"),
        *([row("", "transfer", "dtensor", "DTensor")] if runner.has_peers else []),
        row("  planning it", "plan"),
        row("  by reshard_into, tensor by tensor", "reshard", "copy", "one copy"),
        row("  into bf16", "bf16", "copy", "one copy"),
        row("hand-over in bf16, 2 trainers to 2 servers", "hand_over", "copy", "one copy"),
        row("full-view save on 2 ranks", "full_save_2"),
        *(row(f"  on {n}", f"full_save_{n}", "full_save_2", "2 ranks") for n in (4, 8, 32)),
        row("planning Llama 405B: flat slices to 64 servers of 8", "plan_405b_servers"),
        row("  rows to columns", "plan_405b_columns"),
    ], ours


def checkpoint(runner: Runner) -> tuple[list[Row], Figures]:
    with folder_on_disk(runner):
        ours = times_of(runner.benchmark("checkpoint"))
        peer = runner.pytorch("checkpoint") if runner.has_peers else {}

    def row(title: str, key: str, rival: float | None, whose: str) -> Row:
        against = (digits(rival), whose, ratio(rival, ours[key])) if rival else ("", "", "")
        return (title, digits(ours[key]), *against)

    return [
        ("", "shardlib, ms", "against, ms", "of", "speed"),
        row("durable save", "save_ms", peer.get("save_ms"), "PyTorch"),
        row("", "save_ms", ours["raw_write_ms"], "a raw write"),
        row("warm load", "load_ms", peer.get("load_ms"), "PyTorch"),
        row("", "load_ms", ours["copy_ms"], "one copy"),
        row("  with verify_first", "verified_load_ms", peer.get("load_ms"), "PyTorch"),
        row("stall of a background save", "stall_ms", ours["copy_ms"], "one copy"),
    ], ours | ({"pytorch": peer} if peer else {})


def embedding(runner: Runner) -> tuple[list[Row], Figures]:
    runs = runner.benchmark("embedding")
    ours = times_of(runs)
    peers = {}
    if runner.has_peers:
        peers = {"pytorch": runner.pytorch("embedding"), "torchrec": runner.pytorch("recommender")}

    def row(title: str, name: str, peer: str = "") -> Row:
        key = f"{name}_ms"
        if peer.lower() not in peers:
            return (title, digits(ours[key]), "", "", "")
        rival = peers[peer.lower()][key]
        return (title, digits(ours[key]), digits(rival), peer, ratio(rival, ours[key]))

    scratch = {
        f"{name}_scratch_mib": runs[name]["scratch_mib"] for name in ("rows", "ten_times_the_rows")
    }
    limit_ms = runner.limit_ms(LOOKUP_BYTES)
    few, many = (f"{mib:.1f} MiB of scratch" for mib in scratch.values())
    return [
        ("", "shardlib, ms", "against, ms", "of", "speed"),
        row("lookup", "lookup", "PyTorch"),
        ("", "", digits(limit_ms), "the limit", of_limit(limit_ms, ours["lookup_ms"])),
        row("exchange: ids out", "send_ids"),
        row("exchange: rows back", "return_rows"),
        row("all three", "forward", "TorchRec"),
        row("step with Adagrad", "adagrad_step", "PyTorch"),
        row("step with row-wise Adagrad", "rowwise_step", "TorchRec"),
        row(f"2 tables of 1M rows, {few}", "rows"),
        row(f"2 tables of 10M rows, {many}", "ten_times_the_rows"),
        row("planning 1,000 tables on 1,024 ranks", "planner"),
    ], ours | scratch | peers


WORKLOADS: dict[str, Callable[[Runner], tuple[list[Row], Figures]]] = {
    "step": step,
    "collectives": collectives,
    "optimizer": optimizer,
    "gpt": gpt,
    "checkpoint": checkpoint,
    "transfer": transfer,
    "embedding": embedding,
    "scale": scale,
    "torch": torch,
    "build": build,
}

# The bars of the chart: a title, the workload, the peer, and the time that both sides have.
BARS = [
    ("Sharding work of a step, against FSDP2", "step", "fsdp2", "step_ms"),
    ("Clipping and AdamW, against PyTorch", "optimizer", "pytorch", "optimizer_ms"),
    ("Training GPT-2, against FSDP2", "gpt", "fsdp2", "step_ms"),
    ("The same inside PyTorch, against FSDP2", "torch", "fsdp2", "step_ms"),
    ("All-gather of 64 MiB, against Open MPI", "collectives", "open_mpi", "all_gather_64MiB_ms"),
    ("All-reduce of 64 MiB, against Open MPI", "collectives", "open_mpi", "all_reduce_64MiB_ms"),
    ("Saving a checkpoint, against PyTorch", "checkpoint", "pytorch", "save_ms"),
    ("Loading a checkpoint, against PyTorch", "checkpoint", "pytorch", "load_ms"),
    ("Embedding lookup, against PyTorch", "embedding", "pytorch", "lookup_ms"),
    ("Embedding step, against TorchRec", "embedding", "torchrec", "rowwise_step_ms"),
]


def print_table(table: list[Row]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print(name.ljust(widths[0]), *padded, sep="   ")


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return float(f"{value:.5g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, "all"])
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--python", type=Path, help="one that has PyTorch")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    runner = Runner(arguments.programs, arguments.python, not arguments.no_peers)
    results = {}
    for name in WORKLOADS if arguments.workload == "all" else [arguments.workload]:
        table, results[name] = WORKLOADS[name](runner)
        print_table(table)
        print(json.dumps({"workload": name, **rounded(results[name])}), flush=True)
    if arguments.workload == "all" and runner.has_peers:
        bars = {
            title: results[name][peer][key] / results[name][key] for title, name, peer, key in BARS
        }
        path = arguments.programs / "ratios.svg"
        path.write_text(chart.draw(bars))
        print(f"== The chart is {path}", file=sys.stderr)


if __name__ == "__main__":
    main()
