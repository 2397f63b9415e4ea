"""The scripts of examples/pytorch, each resumed on another number of ranks."""

import os
import re
import runpy
import sys
import unittest
from pathlib import Path

import harness
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "pytorch"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "slept"]


@unittest.skipUnless(harness.DEVICE.type == "cpu", "the scripts keep their models on the CPU")
class Examples(unittest.TestCase):
    def setUp(self):
        self.folder = harness.SCRATCH / self.id()
        self.folder.mkdir()
        (self.folder / "book.txt").write_text(" ".join(WORDS * 40))

    def losses_of(self, script, ranks, *arguments):
        """Rank 0's, by step."""

        def run():
            os.chdir(self.folder)
            sys.argv = [script, *map(str, arguments)]
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")

        ended = harness.run_job(run, ranks)
        for status, output in ended:
            self.assertEqual(status, 0, output)
        printed = re.findall(r"step (\d+)  loss (\S+)", ended[0][1])
        return {int(step): float(loss) for step, loss in printed}

    def publish_a_small_model(self, name):
        """transformers takes a folder of that name before it asks a hub."""
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the")
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(name)
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=len(WORDS),
            hidden_size=64,
            intermediate_size=99,
            num_hidden_layers=2,
            num_attention_heads=2,
            eos_token_id=None,
        )
        LlamaForCausalLM(config).save_pretrained(name)

    def test_the_readmes_script_leaves_a_model_that_has_learnt_the_text(self):
        self.publish_a_small_model(self.folder / "HuggingFaceTB/SmolLM2-135M")
        self.assertEqual([*self.losses_of("finetune.py", 2, "book.txt", 30)], [*range(1, 31)])
        self.assertEqual([*self.losses_of("finetune.py", 3, "book.txt", 60)], [*range(31, 61)])
        tokenizer = AutoTokenizer.from_pretrained(self.folder / "tuned")
        model = AutoModelForCausalLM.from_pretrained(self.folder / "tuned")
        prompt = tokenizer("the cat", return_tensors="pt").input_ids
        text = model.generate(prompt, max_new_tokens=6, do_sample=False)[0]
        self.assertEqual(tokenizer.decode(text).split(), WORDS)

    def test_the_trainer_resumes_as_if_it_had_not_stopped(self):
        flags = "--text", "book.txt", "--model", "llama", "--lr", 3e-3, "--positions", 16
        unbroken = self.losses_of("train.py", 2, *flags, "--steps", 6)
        self.assertLess(unbroken[6], unbroken[1] - 0.5)
        flags += "--checkpoint", "run", "--export", "model"
        first = self.losses_of("train.py", 2, *flags, "--steps", 3)
        self.assertEqual(first | self.losses_of("train.py", 2, *flags, "--steps", 6), unbroken)
        self.assertEqual([*self.losses_of("train.py", 3, *flags, "--steps", 7)], [7])
        LlamaForCausalLM.from_pretrained(self.folder / "model")
