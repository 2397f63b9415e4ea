"""train_kg as a user runs it, on a ring in which each entity knows the next few."""

import json
import os
import random
import statistics
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from trainer_case import TRAINER, contents, read_tensors

SIZE = 41
WIDTH = 16
BATCHES = ("--global-batch", 50, "--micro-batch", 11)
SMALL = ("--width", WIDTH, "--negatives", 23, *BATCHES, "--epochs", 2)


class TrainKg(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.edges = [
            (f"é{i}", f"plus {k}", f"é{(i + k) % SIZE}") for i in range(SIZE) for k in range(1, 7)
        ]
        random.Random(1).shuffle(self.edges)
        self.write("train.txt", self.edges[40:])
        self.write("valid.txt", self.edges[20:40])
        self.write("test.txt", self.edges[:20])

    def write(self, name, edges):
        (self.folder / name).write_text("".join("\t".join(edge) + "\n" for edge in edges), "utf-8")

    def start(self, *flags):
        words = [TRAINER, "--data", self.folder, "--json", *SMALL, *flags]
        return subprocess.run(
            list(map(str, words)), capture_output=True, text=True, check=False, cwd=self.folder
        )

    def train(self, *flags):
        done = self.start(*flags)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    def refuses(self, flags, *words):
        done = self.start(*flags)
        self.assertEqual(done.returncode, 1)
        for word in words:
            self.assertIn(word, done.stderr)

    def test_it_learns_and_reports_what_its_export_scores(self):
        report = self.train("--ranks", 3, "--epochs", 100, "--n3", 0.001, "--export", "out")
        out = self.folder / "out"
        entities = (out / "entities.txt").read_text("utf-8").splitlines()
        relations = (out / "relations.txt").read_text("utf-8").splitlines()
        half = WIDTH // 2
        rows = {
            name: [
                list(map(complex, row[:half], row[half:]))
                for row in struct.iter_unpack(f"<{WIDTH}f", data)
            ]
            for name, (_, data) in read_tensors(out).items()
        }

        def rank(given, relation, answer):
            x, r = rows["entities"][entities.index(given)], rows["relations.source"][relation]
            scores = [
                sum((a * b * c.conjugate()).real for a, b, c in zip(x, r, y, strict=True))
                for y in rows["entities"]
            ]
            return 1 + sum(score > scores[entities.index(answer)] for score in scores)

        ranks = []
        for head, name, tail in self.edges[:20]:  # on a ring, no other answer is known
            relation = relations.index(name)
            ranks += [rank(head, relation, tail), rank(tail, relation + len(relations), head)]
        self.assertAlmostEqual(report["mrr"], sum(1 / each for each in ranks) / 40)
        self.assertAlmostEqual(report["hits_at_3"], sum(each <= 3 for each in ranks) / 40)
        self.assertGreater(report["mrr"], 0.5)  # chance is 0.1

    def test_exported_rows_are_within_half_a_step_of_the_entities(self):
        self.train("--export", "exact")
        self.train("--ranks", 3, "--export", "served", "--export-rows", "int8")
        exact, served = (read_tensors(self.folder / name) for name in ("exact", "served"))
        self.assertEqual(served["relations.source"][1], exact["relations.source"][1])
        rows = struct.iter_unpack(f"<{WIDTH}f", exact["entities"][1])
        packed = struct.iter_unpack(f"<{WIDTH}Bff", served["entities"][1])
        for row, (*codes, scale, least) in zip(rows, packed, strict=True):
            for value, code in zip(row, codes, strict=True):
                self.assertAlmostEqual(least + code * scale, value, delta=0.501 * scale)
        odd = ("--operator", "diagonal", "--width", 5, "--export", "odd")
        self.refuses((*odd, "--export-rows", "int4"), "even width")

    def test_vectors_start_standard_normal_and_matrices_as_xavier_has_them(self):
        operators = ("--operator", "translation", "--destination-operator", "linear")
        self.train(*operators, "--epochs", 0, "--export", "out")
        tensors = read_tensors(self.folder / "out")
        for name, deviation in ("relations.source", 1), ("relations.destination", WIDTH**-0.5):
            values = [value for (value,) in struct.iter_unpack("<f", tensors[name][1])]
            self.assertAlmostEqual(statistics.pstdev(values, 0) / deviation, 1, delta=0.15)

    def test_the_seed_fixes_the_result_on_any_ranks_and_nothing_is_saved(self):
        before = contents(self.folder)
        flags = ("--corrupt", "both", "--in-batch-negatives", 2, "--clip", 0.5)
        alone = self.train(*flags)
        for ranks, sharding in (2, "row_wise"), (3, "table_wise"), (4, "data_parallel"):
            self.assertEqual(self.train(*flags, "--ranks", ranks, "--sharding", sharding), alone)
        self.assertNotEqual(self.train(*flags, "--seed", 1), alone)
        self.assertEqual(contents(self.folder), before)

    def test_every_choice_runs(self):
        results = {
            self.train("--ranks", 2, *flags.split())["mean_positive_score"]
            for flags in (
                "--operator identity --similarity cosine --loss bce --no-inverses",
                "--operator translation --similarity euclidean --loss bpr --corrupt source",
                "--operator diagonal --destination-operator linear --no-inverses",
                "--negatives 0 --in-batch-negatives 4",
                "--wire mx4 --sharding row_wise --save-plan plan.json",
                "--plan plan.json",
            )
        }
        self.assertEqual(len(results - {None}), 5)  # the saved plan repeats its run

    def test_a_run_resumes_under_another_plan(self):
        self.train("--epochs", 3, "--export", "whole")
        self.train("--ranks", 3, "--sharding", "row_wise", "--checkpoint", "run")
        self.refuses(("--checkpoint", "run"), "--resume")
        resume = ("--checkpoint", "run", "--resume", "--epochs", 3)
        self.refuses((*resume, "--similarity", "cosine"), '"dot"', '"cosine"')
        self.train(*resume, "--ranks", 2, "--sharding", "table_wise", "--export", "resumed")
        self.assertEqual(contents(self.folder / "resumed"), contents(self.folder / "whole"))
        self.write("train.txt", self.edges[41:])
        self.refuses(resume, "206 edges", "205 edges")

    def test_entities_in_a_file_survive_a_kill_with_the_bits_that_they_have_in_memory(self):
        flags = ("--ranks", 2, "--epochs", 60, "--sharding", "row_wise")
        expected = self.train(*flags, "--export", "memory")
        # The usual folder for temporary files may be in memory.
        with tempfile.TemporaryDirectory(dir=Path(TRAINER).parent) as tables:
            flags += ("--table-folder", tables, "--cache-rows", 3, "--export", "file")
            flags += ("--checkpoint", "run", "--resume", "--keep-last", 2)
            words = map(str, [TRAINER, "--data", self.folder, *SMALL, *flags, "--save-every", 1])
            with subprocess.Popen(words, stdout=subprocess.DEVNULL, cwd=self.folder) as killed:
                while killed.poll() is None and not any(self.folder.glob("run/step-*")):
                    time.sleep(0.01)
                killed.kill()
            self.assertEqual(killed.returncode, -9)
            self.assertEqual(os.listdir(tables), [])
            done = self.start(*flags)
        self.assertIn("hit rate", done.stdout, done.stderr)
        self.assertEqual(json.loads(done.stdout.splitlines()[-1]), expected)
        self.assertEqual(read_tensors(self.folder / "file"), read_tensors(self.folder / "memory"))
        self.refuses(["--cache-rows", 3], "--table-folder")

    def test_a_plan_and_the_table_folder_must_agree(self):
        for home, flags in ("file", ()), ("memory", ("--table-folder", "tables")):
            table = {"name": "entities", "sharding": "row_wise", "home": home}
            (self.folder / "plan.json").write_text(json.dumps({"ranks": 2, "tables": [table]}))
            self.refuses(("--ranks", 2, "--plan", "plan.json", *flags), home, "--table-folder")

    def test_a_header_in_other_words_needs_columns(self):
        clean = self.train()
        for path in self.folder.iterdir():
            path.write_bytes(b"Kopf\tBeziehung\tEnde\n" + path.read_bytes())
        words = "head=Kopf,relation=Beziehung,tail=Ende"
        self.refuses((), "line 1", "train.txt", "--columns head=NAME,", "Kopf, Beziehung and Ende")
        self.assertEqual(self.train("--columns", words), clean)

    def test_columns_in_another_order_need_columns(self):
        clean = self.train()
        for path in self.folder.iterdir():
            rows = [line.split("\t") for line in path.read_text("utf-8").splitlines()]
            self.write(path.name, [(head, tail, relation) for head, relation, tail in rows])
        self.refuses((), "another order", "--columns head,tail,relation")
        self.assertEqual(self.train("--columns", "head,tail,relation"), clean)
        self.refuses(("--columns", "head,tail"), "once each")

    def test_headers_that_leave_the_order_in_doubt_are_refused(self):
        self.write("train.txt", [("head", "tail", "relation"), ("a", "b", "r")])
        self.refuses((), "valid.txt", "ambiguous")
        for name in "train.txt", "valid.txt", "test.txt":
            self.write(name, [("drug", "protein", "relation"), ("a", name, "r")])
        self.refuses((), "line 1", "looks like a header")

    def test_unseen_entities_are_counted(self):
        self.write("test.txt", [("new", "plus 1", "é0"), ("new", "other", "newer")])
        self.write("valid.txt", [])
        report = self.train("--ranks", 2)
        self.assertEqual((report["unseen_test_entities"], report["valid_mrr"]), (2, None))

    def test_bad_input(self):
        self.refuses(("--width", 7), "even")
        self.refuses(("--negatives", 0), "--in-batch-negatives")
        self.refuses(("--lr", "nan"), "--lr")
        self.refuses(("--data", "nowhere"), "nowhere/train.txt")
        self.refuses(("--ranks", 2, "--plan", "train.txt"), "train.txt")
        self.write("entities.txt", [("mine",)])
        self.refuses(("--export", "."), "entities.txt")
        self.write("test.txt", [])
        self.refuses((), "test.txt", "no triples")

    def test_it_keeps_every_checkpoint_and_its_inputs(self):
        before = (self.folder / "train.txt").read_bytes()
        self.refuses(("--trace", "./train.txt"), "overwrite the training data")
        self.refuses(("--save-plan", "plan", "--trace", "plan"), "would overwrite")
        self.assertEqual((self.folder / "train.txt").read_bytes(), before)

        flags = ("--checkpoint", "run", "--save-every", 1, "--resume", "--export", "out")
        report = self.train(*flags)
        self.assertEqual(len(list((self.folder / "run").iterdir())), report["steps"])
        self.assertIn("--lr was 0.2, and is 0.1", self.start(*flags, "--lr", 0.1).stdout)
        self.refuses((*flags, "--seed", 1), "--allow-new-data")
        self.refuses(("--export", "out", "--similarity", "cosine"), "similarity", "--overwrite")

    def test_a_finished_run_resumes_without_writing_in_its_folder(self):
        flags = ("--checkpoint", "run", "--resume")
        report = self.train(*flags)
        os.utime(self.folder / "run", ns=(0, 0))  # permissions would not stop root
        self.assertEqual(self.train(*flags), report)
        self.assertEqual((self.folder / "run").stat().st_mtime_ns, 0)
