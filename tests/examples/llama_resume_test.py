"""A run of train_llama that was saved on one mesh goes on on another."""

import json
import shutil

from every_step_test import EveryStepCase
from llama_case import LlamaCase, runnable
from llama_meshes import SEQUENCE, mesh
from resume_test import ResumeCase

# The relative error that another order of sums may cause, and the flags.
FEATURES = (
    (1e-4, "--dropout", 0.1),
    (1e-4, "--optimizer", "muon", "--background-save"),
    (1e-4, "--ema", 0.8, "--view", "full"),
    (3e-2, "--param-dtype", "bfloat16", "--state-dtype", "bfloat16"),
    (1e-2, "--param-dtype", "float16", "--loss-scale", 2**19),
)


class Resume(LlamaCase, ResumeCase):
    def test_on_another_mesh(self) -> None:
        for tolerance, *features in FEATURES:
            with self.subTest(features=features):
                shutil.rmtree(self.run_folder, ignore_errors=True)
                flags = (*features, *self.saving, "--save-every", 3)
                saved = self.result(*flags, *mesh(2, 2, SEQUENCE))
                shutil.rmtree(self.run_folder)
                unbroken = self.result(*flags, *mesh(2, 2, SEQUENCE), "--steps", 6)
                for layout in runnable(mesh(3, 2, SEQUENCE), mesh(1, 1), mesh(2, 1), mesh(1, 4)):
                    shutil.rmtree(self.run_folder / "step-6")
                    self.assertTrue(self.result(*flags, *layout).weights == saved.weights, layout)
                    resumed = self.result(*flags, *layout, "--steps", 6)
                    # Where only the data ranks have changed, no bit may.
                    self.assert_close(resumed, unbroken, 0 if SEQUENCE in layout else tolerance)

    def test_a_checkpoint_can_start_a_new_run(self) -> None:
        expected = self.outcome(*self.saving, *mesh(1, 4))[2]
        start = ("--init", self.run_folder / "step-3", "--steps", 0)
        self.assertTrue(self.outcome(*start, *mesh(2, 2))[2] == expected)

    def test_the_config_is_the_checkpoints(self) -> None:
        model = self.folder / "model"
        self.train("--steps", 0, "--export", model)
        config = json.loads((model / "config.json").read_text())
        config |= {"eos_token_id": 5, "max_position_embeddings": 9}
        (model / "config.json").write_text(json.dumps(config))
        self.train("--init", model, *self.saving)
        for length, positions in (7, 9), (11, 11):
            self.train(*self.saving, "--seq", length, "--allow-new-data", "--overwrite")
            exported = json.loads((self.export / "config.json").read_text())
            self.assertEqual(exported, config | {"max_position_embeddings": positions})

    def test_another_model_is_refused(self) -> None:
        self.train(*self.saving, *mesh(1, 2))
        self.assert_refused((*self.saving, "--inner", 30), "mlp")
        # These have the same shapes, but other heads.
        self.assert_refused((*self.saving, "--heads", 3, "--kv-heads", 1, "--head-dim", 8), "heads")


class EveryStep(LlamaCase, EveryStepCase):
    def test_a_stop_leaves_no_trace(self) -> None:
        for flags in (
            mesh(2, 2, "--param-dtype", "float16", "--loss-scale", 2**21, "--view", "local"),
            mesh(1, 4, SEQUENCE, "--dropout", 0.2, "--ema", 0.8, "--eval-every", 2),
        ):
            with self.subTest(flags=flags):
                self.check(self.command(*flags, "--steps", 4))
