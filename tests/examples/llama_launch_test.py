"""train_llama on a mesh, under launchers and with ranks that fail."""

import signal
import unittest

from launch_test import ENDLESS, HAS_MPI, MPIRUN, LaunchCase
from llama_case import GRAINS, MIXTRAL, LlamaCase, runnable
from llama_meshes import SEQUENCE, mesh, ranks_of, scheduled
from trainer_case import ON_GPU


class Launch(LlamaCase, LaunchCase):
    def test_every_launcher_gives_the_same_bits(self) -> None:
        self.check_every_launcher(4, "--tensor", 2, SEQUENCE)

    @unittest.skipUnless(HAS_MPI and not ON_GPU, "it needs MPI between CPU ranks")
    def test_grains_give_one_ranks_bits_over_mpi(self) -> None:
        flags = (*MIXTRAL, *GRAINS, "--param-dtype", "bfloat16", "--dropout", 0.1)
        expected = self.export_of(self.start(*flags)), self.steps()
        _, ranks, *axes = mesh(1, 2, SEQUENCE, pipeline=2, expert=2)
        job = self.start(*flags, *axes, "--transport", "mpi", under=(MPIRUN, "-np", ranks))
        self.assertTrue((self.export_of(job), self.steps()) == expected)

    def test_a_launcher_whose_ranks_make_no_mesh(self) -> None:
        ranks = [self.start_rank(rank, 3, "--tensor", 2) for rank in range(3)]
        self.assert_all_fail(ranks, "--tensor 2", "3")

    def test_ranks_that_disagree(self) -> None:
        for shared, own, phrase in (
            (("--tensor", 2), ("--tensor", 1), "tensor"),
            (("--tensor", 2), (SEQUENCE,), SEQUENCE),
            (("--pipeline", 2), scheduled("gpipe"), "gpipe"),
            (("--experts", 4, "--expert", 2), ("--experts-per-token", 3), "rank 1"),
        ):
            with self.subTest(own=own):
                first = self.start_rank(0, 2, *shared)
                self.assert_all_fail([first, self.start_rank(1, 2, *shared, *own)], phrase)

    def test_a_killed_rank_is_named_along_every_axis_and_off_them(self) -> None:
        for layout, doomed in (
            (mesh(2, 2), 3),
            (mesh(1, 1, pipeline=2, expert=2), 2),
            (mesh(1, 1, *scheduled("gpipe"), pipeline=4), 1),
            (mesh(1, 2, pipeline=2, expert=2), 5),
        ):
            if not runnable(layout):
                continue
            with self.subTest(layout=layout):
                self.log.unlink(missing_ok=True)
                size, flags = ranks_of(layout), (*MIXTRAL, *layout[2:], *ENDLESS)
                ranks = [self.start_rank(rank, size, *flags) for rank in range(size)]
                self.await_training()
                ranks.pop(doomed).kill()
                for rank in ranks:
                    self.assert_one_error(self.finish(rank, 20), f"rank {doomed}")

    def test_a_signal_to_one_rank_saves_the_whole_mesh(self) -> None:
        saving = ("--checkpoint", self.folder / "run", "--resume")
        axes = ("--pipeline", 2, "--tensor", 2)
        ranks = [self.start_rank(rank, 4, *axes, *saving, *ENDLESS) for rank in range(4)]
        self.await_training()
        ranks[3].send_signal(signal.SIGTERM)
        for result in map(self.finish, ranks):
            self.assertEqual(result.returncode, 0, result.stderr)
        last = self.steps()[-1]["step"]
        self.assertTrue((self.folder / "run" / f"step-{last}").is_dir())
        flags = ("--ranks", 4, *axes, "--steps", last + 2)
        resumed = self.export_of(self.start(*flags, *saving))
        self.assertTrue(resumed == self.export_of(self.start(*flags)))
