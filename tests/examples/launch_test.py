"""The trainer under launchers: by hand, as srun would, with mpirun, and across two test hosts."""

import os
import shlex
import signal
import socket
import subprocess
import time
import unittest
from collections.abc import Sequence
from pathlib import Path

from trainer_case import ON_GPU, TRAINER, Completed, TrainerCase, contents, free_port

MPIRUN = Path(__file__).parents[1] / "support" / "mpi" / "mpirun"
TWO_HOSTS = Path(__file__).with_name("two_hosts.sh")
HAS_MPI = os.environ.get("HAS_MPI") == "1"
HAS_HOSTS = subprocess.run([TWO_HOSTS, "true"], capture_output=True, check=False).returncode == 0
ENDLESS = ("--steps", 10**9)

Rank = subprocess.Popen[str]


class LaunchCase(TrainerCase):
    def setUp(self) -> None:
        super().setUp()
        self.port = free_port()

    def start(
        self,
        *flags: object,
        under: Sequence[object] = (),
        shares_gpu: bool = True,
        **variables: object,
    ) -> Rank:
        words = self.command("--timeout", 60, *flags)
        process = subprocess.Popen(
            [*map(str, under), *(word for word in words if shares_gpu or word != "--share-gpu")],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            # A shell's background jobs ignore SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def start_rank(self, rank: int, size: int, *flags: object) -> Rank:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        return self.start(*flags, RANK=rank, WORLD_SIZE=size, **meeting)

    def finish(self, process: Rank, seconds: float = 120) -> Completed:
        output, errors = process.communicate(timeout=seconds)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def export_of(self, *processes: Rank) -> dict[str, bytes]:
        for result in map(self.finish, processes):
            self.assertEqual(result.returncode, 0, result.stderr)
        files = contents(self.export)
        (self.export / "model.safetensors").unlink()
        return files

    def await_training(self) -> None:
        deadline = time.monotonic() + 60
        while not (self.log.exists() and self.log.read_text().count("\n") > 1):
            self.assertLess(time.monotonic(), deadline, "training never began")
            time.sleep(0.01)

    def assert_all_fail(self, ranks: Sequence[Rank], *phrases: str) -> None:
        for rank in ranks:
            self.assert_one_error(self.finish(rank), *phrases)

    def check_every_launcher(self, size: int, *flags: object) -> None:
        expected = self.export_of(self.start("--ranks", size, *flags))
        by_hand = [self.start_rank(rank, size, *flags) for rank in reversed(range(size))]
        self.assertTrue(self.export_of(*by_hand) == expected)

        step = {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_TASKS_PER_NODE": size, "SLURM_STEP_ID": 0}
        job = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_NODELIST": "localhost", **step}
        tasks = [self.start(*flags, SLURM_PROCID=n, SLURM_LOCALID=n, **job) for n in range(size)]
        self.assertTrue(self.export_of(*tasks) == expected)

        for transport in ((), ("--transport", "mpi"))[: HAS_MPI * (1 if ON_GPU else 2)]:
            ranks = self.start(*flags, *transport, under=(MPIRUN, "-np", size))
            self.assertTrue(self.export_of(ranks) == expected)


class OneHost(LaunchCase):
    def test_every_launcher_gives_the_same_bits(self) -> None:
        self.check_every_launcher(3)

    @unittest.skipUnless(TRAINER.endswith("_double"), "only the double can pose as several hosts")
    def test_a_rank_takes_the_only_gpu_that_it_sees(self) -> None:
        def start_rank(rank: int, gpu: str) -> Rank:
            job = {"WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
            # The double tells GPUs apart by their host and their number.
            sight = {"CUDA_DOUBLE_DEVICES": 1, "NCCL_HOSTID": gpu}
            return self.start(shares_gpu=False, RANK=rank, LOCAL_RANK=rank, **job, **sight)

        self.assertIn("config.json", self.export_of(*(start_rank(n, f"gpu{n}") for n in range(4))))
        for result in map(self.finish, [start_rank(n, "gpu0") for n in range(4)]):
            self.assertEqual(result.returncode, 1)
            self.assertIn("two ranks are on one GPU", result.stderr)

    def test_strays_at_the_port_hold_nobody_up(self) -> None:
        first = self.start_rank(0, 2)
        for junk in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\0\xce\xf7\x85\x3c\x01" + b"\xff" * 9):
            stray = socket.socket()
            self.addCleanup(stray.close)
            while stray.connect_ex(("127.0.0.1", self.port)) != 0:
                self.assertIsNone(first.poll())
                time.sleep(0.01)
            stray.sendall(junk)
        self.assertIn("config.json", self.export_of(self.start_rank(1, 2), first))

    def test_a_port_in_use(self) -> None:
        with socket.create_server(("127.0.0.1", self.port)):
            ranks = [self.start_rank(rank, 2, "--timeout", 1) for rank in (0, 1)]
            self.assert_all_fail(ranks, str(self.port), "in use", "MASTER_PORT")

    def test_a_rank_that_never_arrives(self) -> None:
        ranks = [self.start_rank(0, 3, "--timeout", 2), self.start_rank(2, 3)]
        self.assert_all_fail(ranks, "rank 1 of 3 never arrived")
        self.assert_all_fail([self.start_rank(1, 2, "--timeout", 1)], "rank 0 never arrived")

    def test_ranks_that_disagree(self) -> None:
        self.assert_all_fail([self.start(RANK=1)], "WORLD_SIZE is not set")
        self.assert_all_fail([self.start_rank(0, 2), self.start_rank(1, 3)], "rank 1 has 3")
        self.assert_all_fail([self.start_rank(rank, 3) for rank in (0, 1, 1)], "arrived twice")
        for flags, phrase in (
            (("--width", 18), "[256, 18]"),
            (("--strategy", "no_shard"), "strategy no_shard"),
            (("--steps", 4), "max_steps 4"),
            (("--heads", 5), "--heads 5"),
        ):
            self.assert_all_fail([self.start_rank(0, 2), self.start_rank(1, 2, *flags)], phrase)

    def test_a_killed_rank_is_named(self) -> None:
        ranks = [self.start_rank(rank, 3, *ENDLESS) for rank in range(3)]
        self.await_training()
        ranks.pop(1).kill()
        for rank in ranks:
            self.assert_one_error(self.finish(rank, 20), "rank 1")

    def test_a_rank_that_is_killed_while_others_arrive_is_named(self) -> None:
        first, doomed = self.start_rank(0, 3), self.start_rank(1, 3)
        time.sleep(1)
        doomed.kill()
        last = self.start_rank(2, 3, "--timeout", 10)
        self.assert_all_fail([last], "rank 1")
        first.terminate()

    def test_a_signal_before_training_ends_the_rank(self) -> None:
        waiting = self.start_rank(0, 2, "--checkpoint", self.folder / "run")
        time.sleep(0.3)
        waiting.terminate()
        self.assertEqual(self.finish(waiting, 20).returncode, -signal.SIGTERM)

    def test_a_signal_saves_and_the_run_goes_on_unchanged(self) -> None:
        saving = ("--ranks", 2, "--checkpoint", self.folder / "run", "--resume")
        kinds = ("threads", "processes", "processes")
        for number, kind in zip(
            (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT), kinds, strict=True
        ):
            self.log.unlink(missing_ok=True)
            trainer = self.start(*saving, *ENDLESS, "--transport", "processes" if ON_GPU else kind)
            self.await_training()
            trainer.send_signal(number)
            result = self.finish(trainer)
            self.assertEqual(result.returncode, 0, result.stderr)
            last = self.steps()[-1]["step"]
            self.assertIn(f"signal after step {last}.", result.stdout)
            self.assertTrue((self.folder / "run" / f"step-{last}").is_dir())
        self.assertFalse(self.export.exists())
        resumed = self.export_of(self.start(*saving, "--steps", last + 2))
        self.assertTrue(resumed == self.export_of(self.start("--ranks", 2, "--steps", last + 2)))


@unittest.skipUnless(HAS_HOSTS, "this user cannot make network namespaces")
class TwoHosts(LaunchCase):
    def mpirun(self, *placement: str) -> list[object]:
        settings = {
            "plm_rsh_agent": f"{TWO_HOSTS} --on",
            "pml": "ob1",
            "btl": "self,tcp",
            "btl_tcp_if_include": "wire",
            "oob_tcp_if_include": "wire",
        }
        words = [word for name, value in settings.items() for word in ("--mca", name, value)]
        ranks = ("--host", "10.9.0.1:2,10.9.0.2:2", "--bind-to", "none", *placement)
        return ["mpirun", "--allow-run-as-root", *words, *ranks]

    @unittest.skipUnless(HAS_MPI and not ON_GPU, "it needs MPI, and the double has one host")
    def test_hybrid_sharding_shards_within_each_host(self) -> None:
        hybrid = ("--strategy", "hybrid_shard")
        expected = self.export_of(self.start(*hybrid, "--ranks", 4, "--shard-ranks", 2))
        across = self.start(*hybrid, under=(TWO_HOSTS, *self.mpirun()))
        self.assertTrue(self.export_of(across) == expected)

        losses = [step["loss"] for step in self.steps()]
        dealt = self.start(*hybrid, under=(TWO_HOSTS, *self.mpirun("--map-by", "node")))
        self.export_of(dealt)
        for step, loss in zip(self.steps(), losses, strict=True):
            self.assertAlmostEqual(step["loss"], loss, places=5)

    @unittest.skipUnless(HAS_MPI and not ON_GPU, "it needs MPI, and the double has one host")
    def test_a_cut_link_ends_the_job(self) -> None:
        log = shlex.quote(str(self.log))
        cut = f'(until [ -s {log} ]; do sleep 0.05; done; ip link set wire down) & exec "$@"'
        under = (TWO_HOSTS, "sh", "-c", cut, "sh", *self.mpirun())
        job = self.start("--strategy", "hybrid_shard", *ENDLESS, "--timeout", 4, under=under)
        # mpirun may wait long for the host that it has lost, so only the ranks' end is awaited.
        error = next((line for line in job.stderr or () if line.startswith("error: ")), "")
        self.assertRegex(error, r"waited 4 s in \w+.*(over MPI|for rank)")
        self.assertTrue(self.steps())

    def test_without_mpi(self) -> None:
        """GPUs meet at rank 0's store and go on. CPUs cannot, and say so."""
        variables = f"WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=10.9.0.1 MASTER_PORT={self.port}"
        both = f'export {variables}; RANK=1 ip netns exec host2 "$@" & RANK=0 "$@" && wait $!'
        job = self.start(under=(TWO_HOSTS, "sh", "-c", f"{both}; s=$?; wait; exit $s", "sh"))
        if ON_GPU:
            self.assertTrue(self.export_of(job) == self.export_of(self.start("--ranks", 2)))
        else:
            self.assertEqual(self.finish(job).stderr.count("CPU ranks need MPI"), 2)
