"""With --grains, train_llama gives the same bits on any mesh."""

import random
import unittest

from llama_case import DEEP, GRAINS, MIXTRAL, LlamaCase, runnable
from llama_meshes import SEQUENCE, Flags, mesh, meshes, scheduled
from resume_test import ResumeCase
from trainer_case import ON_GPU, read_tensors

BF16 = ("--param-dtype", "bfloat16")
EVENTFUL = ("--dropout", 0.1, "--eval-every", 2)
# Between them they have every axis, on as few ranks as the CUDA double has.
SMALL = [mesh(2, 1, pipeline=2), mesh(1, 2, SEQUENCE, expert=2), mesh(1, 4)]
LARGE = runnable(mesh(2, 2, SEQUENCE, pipeline=2, expert=2), mesh(1, 4, pipeline=2, expert=2))


class GrainsCase(LlamaCase):
    def assert_same_bits(self, layouts: list[Flags], *flags: object) -> None:
        """Of the log, the held-out loss, the sample and the export, against one rank's."""
        expected = self.outcome(*GRAINS, *flags)
        for layout in layouts:
            with self.subTest(flags=flags, layout=layout):
                found = self.outcome(*GRAINS, *flags, *layout)
                self.assertEqual(found[:2], expected[:2])
                self.assertTrue(found[2] == expected[2], "the exports differ")


class OnEveryDevice(GrainsCase, ResumeCase):
    def test_a_few_meshes(self) -> None:
        self.assert_same_bits(SMALL, *MIXTRAL, *EVENTFUL, "--layers", 2)

    def test_a_run_that_changes_its_mesh_at_every_step(self) -> None:
        layouts = [*SMALL, *LARGE, mesh(1, 1, *scheduled("gpipe"), pipeline=3), mesh(1, 1)]
        flags = (*MIXTRAL, *GRAINS, *EVENTFUL, *BF16, "--layers", 3, "--ema", 0.8)
        unbroken = self.outcome(*flags, "--steps", len(layouts))
        self.log.unlink()
        for step, layout in enumerate(layouts, start=1):
            found = self.outcome(*flags, *self.saving, *layout, "--steps", step)
            self.assertTrue(unbroken[0].startswith(found[0]), layout)
        self.assertTrue(found == unbroken)


@unittest.skipIf(ON_GPU, "there are not that many devices")
class OnCpus(GrainsCase, ResumeCase):
    def test_a_llama_on_every_mesh(self) -> None:
        for dtype in (), BF16:
            self.assert_same_bits(meshes(), *DEEP, *EVENTFUL, *dtype)

    def test_a_mixtral_on_every_mesh(self) -> None:
        for dtype in (), BF16:
            self.assert_same_bits(meshes(expert=(1, 2, 4)), *MIXTRAL, *EVENTFUL, *dtype)

    def test_without_grains_the_bits_do_differ(self) -> None:
        expected = self.outcome(*MIXTRAL, *EVENTFUL)
        for layout in mesh(1, 2), mesh(1, 1, expert=2), mesh(1, 1, pipeline=2):
            self.assertFalse(self.outcome(*MIXTRAL, *EVENTFUL, *layout)[2] == expected[2], layout)

    def test_grains_change_only_the_rounding(self) -> None:
        self.assert_like_one_rank([GRAINS], *MIXTRAL, *EVENTFUL)

    def test_sizes_that_fill_vectors_and_the_norms_blocks(self) -> None:
        text = self.write("long", random.Random(1).randbytes(900))
        sizes = ("--layers", 2, "--width", 130, "--inner", 301, "--head-dim", 18, "--seq", 41)
        for dtype in (), BF16:
            self.assert_same_bits(LARGE, *MIXTRAL, *sizes, "--text", text, *dtype)

    def test_empty_grains_and_ranks_with_no_data(self) -> None:
        text = self.write("bits", bytes(random.Random(1).choices((0, 1, 2), k=60)))
        few = ("--text", text, "--vocab", 3, "--inner", 3, "--seq", 3, "--global-batch", 1)
        self.assert_same_bits([*LARGE, mesh(1, 4, SEQUENCE)], *MIXTRAL, *few)

    def test_all_tokens_go_to_one_expert(self) -> None:
        alike = ("--text", self.write("alike", b"a" * 200), "--experts-per-token", 1)
        flags = (*MIXTRAL, *alike, "--steps", 1, "--weight-decay", 0)
        self.train(*flags, "--steps", 0)
        first = read_tensors(self.export)
        self.assert_same_bits([mesh(1, 1, expert=4), *LARGE], *flags)
        changed = [name for name, now in read_tensors(self.export).items() if now != first[name]]
        self.assertEqual(sum("layers.0.block_sparse_moe.experts" in name for name in changed), 3)

    def test_other_ways_to_shard_and_update(self) -> None:
        layouts = [
            (*LARGE[0], "--strategy", "no_shard"),
            (*LARGE[1], "--strategy", "shard_grad_op", "--wrap", "none"),
            mesh(1, 3, "--transport", "processes", pipeline=2),
        ]
        for flags in (
            ("--optimizer", "muon", "--clip-norm", "l1", "--clip", 0.1),
            ("--param-dtype", "float16", "--loss-scale", 2**20, "--steps", 5),
            (*BF16, "--master-dtype", "bfloat16", "--state-dtype", "bfloat16"),
            (*BF16, "--reduce-dtype", "bfloat16"),
        ):
            self.assert_same_bits(layouts, *MIXTRAL, "--layers", 2, *flags)

    def test_a_resume_keeps_the_grains(self) -> None:
        expected = self.outcome(*DEEP, *GRAINS, "--steps", 4)
        self.train(*DEEP, *GRAINS, *self.saving, "--steps", 2)
        self.assertTrue(self.outcome(*DEEP, *self.saving, *mesh(1, 2), "--steps", 4) == expected)
        self.assertIn("--grains was 4, and is 2", self.train(*DEEP, *self.saving, "--grains", 2))
