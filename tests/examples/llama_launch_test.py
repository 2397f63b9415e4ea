"""train_llama on a mesh, under launchers and with ranks that fail."""

import signal

from launch_test import ENDLESS, LaunchCase
from llama_case import SEQUENCE, LlamaCase, mesh


class Launch(LlamaCase, LaunchCase):
    def test_every_launcher_gives_the_same_bits(self) -> None:
        self.check_every_launcher(4, "--tensor", 2, SEQUENCE)

    def test_a_launcher_whose_ranks_make_no_mesh(self) -> None:
        ranks = [self.start_rank(rank, 3, "--tensor", 2) for rank in range(3)]
        self.assert_all_fail(ranks, "--tensor 2", "3")

    def test_ranks_that_disagree(self) -> None:
        for flags, phrase in (("--tensor", 1), "tensor"), ((SEQUENCE,), "partial gradient"):
            first = self.start_rank(0, 2, "--tensor", 2)
            self.assert_all_fail([first, self.start_rank(1, 2, "--tensor", 2, *flags)], phrase)

    def test_a_killed_rank_is_named_on_both_axes_and_off_them(self) -> None:
        ranks = [self.start_rank(rank, 4, "--tensor", 2, *ENDLESS) for rank in range(4)]
        self.await_training()
        ranks.pop(3).kill()
        for rank in ranks:
            self.assert_one_error(self.finish(rank, 20), "rank 3")

    def test_a_signal_to_one_rank_saves_the_whole_mesh(self) -> None:
        saving = ("--checkpoint", self.folder / "run", "--resume")
        ranks = [self.start_rank(rank, 4, "--tensor", 2, *saving, *ENDLESS) for rank in range(4)]
        self.await_training()
        ranks[3].send_signal(signal.SIGTERM)
        for result in map(self.finish, ranks):
            self.assertEqual(result.returncode, 0, result.stderr)
        last = self.steps()[-1]["step"]
        self.assertTrue((self.folder / "run" / f"step-{last}").is_dir())
        flags = (*mesh(2, 2), "--steps", last + 2)
        resumed = self.export_of(self.start(*flags, *saving))
        self.assertTrue(resumed == self.export_of(self.start(*flags)))
