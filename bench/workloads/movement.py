"""Workloads that move values: between ranks, to and from files, and out of tables."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator

from runner import Figures, Runner, mpirun
from table import Row, aim, digits, of_limit, ratio

SIZES = {4 << 10: "4KiB", 1 << 20: "1MiB", 64 << 20: "64MiB"}
OPERATIONS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
# What one of two ranks must read plus write. docs/performance.md derives these.
LOOKUP_BYTES = 4096 * 20 * 4 * 64 * 4
BYTES_PER_BYTE = {"all_gather": 2, "reduce_scatter": 1.5, "all_reduce": 2, "all_to_all": 2}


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


def require_same_ids(ours: Figures, theirs: Figures) -> None:
    """Each side draws its own ids. Two batches from one distribution differ by about 1%."""
    for count in ("ids", "distinct_ids"):
        if not math.isclose(ours[count], theirs[count], rel_tol=0.05):
            sys.exit(f"Our batch has {ours[count]:.0f} {count}, and TorchRec's {theirs[count]}.")


def embedding(runner: Runner) -> tuple[list[Row], Figures]:
    runs = runner.benchmark("embedding")
    ours = times_of(runs)
    peers = {}
    if runner.has_peers:
        peers = {"pytorch": runner.pytorch("embedding"), "torchrec": runner.pytorch("recommender")}
        for name in ("rowwise_step", "power_law_step"):
            require_same_ids(runs[name], peers["torchrec"].pop(name))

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
    share = limit_ms / ours["lookup_ms"]
    aims = [aim("the lookup at 75% of the limit", f"{share:.0%}", share >= 0.75)]
    for title, key, least in [
        ("the row-wise step at 2x TorchRec's", "rowwise_step_ms", 2),
        ("ahead of it under the power law", "power_law_step_ms", 1),
    ]:
        if peers:
            rival = peers["torchrec"][key]
            aims.append(aim(title, ratio(rival, ours[key]), rival > least * ours[key]))
    for size, cached, plain in [("2.4", "cached", "power_law"), ("1.2", "cached_half", "half")]:
        speed = ours[f"{plain}_step_ms"] / ours[f"{cached}_step_ms"]
        aims.append(aim(f"{size} GB in files at 0.7 of the speed", f"{speed:.2f}", speed >= 0.7))
    cache = {name: runs["cached_step"][name] for name in ("hit_rate", "cached_share")}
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
        row("  on mixed tables, with power-law ids", "power_law_step", "TorchRec"),
        row(
            f"  in files, {cache['cached_share']:.0%} cached, {cache['hit_rate']:.0%} hits",
            "cached_step",
        ),
        row("  with half the rows", "half_step"),
        row("  with half the rows, in files", "cached_half_step"),
        row(f"2 tables of 1M rows, {few}", "rows"),
        row(f"2 tables of 10M rows, {many}", "ten_times_the_rows"),
        row("planning 1,000 tables on 1,024 ranks", "planner"),
        *(cells[:5] for cells in aims),
    ], ours | scratch | cache | peers | {"lookup_share_of_limit": share}
