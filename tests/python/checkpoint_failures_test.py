"""What `slt.save` and `slt.load` refuse, and what a failure leaves."""

import argparse

import shardlib.torch as slt
import torch
from checkpoints_test import RULES, Position, folder, in_groups, plain_rule, train, weights
from harness import DEVICE, Case, made, on_ranks
from nets import WIDTH, WORDS, Net
from safetensors.torch import save_file
from shardlib.errors import ShapeError
from torch import nn, optim


class Failures(Case):
    def setUp(self):
        self.net = slt.fully_shard(made(Net))
        self.optimizer = RULES["AdamW"](in_groups(self.net))
        self.folder = folder(f"{self._testMethodName}-{slt.world_size()}")
        train(self.net, self.optimizer, range(1))
        slt.save(self.folder, self.net, self.optimizer, Position("nowhere"), step=1)
        train(self.net, self.optimizer, range(1, 2))

    def assert_untouched(self):
        plain = made(Net)
        train(plain, plain_rule("AdamW", in_groups(plain)), range(3))
        train(self.net, self.optimizer, range(2, 3))
        self.assert_close(weights(self.net), weights(plain))

    def test_a_load_that_does_not_fit_changes_nothing(self):
        net, optimizer = self.net, self.optimizer
        decay = optim.lr_scheduler.StepLR(optim.SGD(net.parameters()), 1)
        for arguments, named, kind, part in [
            ((optimizer, decay), {}, slt.FileError, "no object 'scheduler'"),
            ((optim.SGD(in_groups(net)),), {}, slt.FileError, "AdamW, and not SGD"),
            ((slt.AdamW(in_groups(net)[::-1]),), {}, slt.FileError, "in group"),
            ((slt.AdamW(net.blocks[0].up.weight for _ in "a"),), {}, slt.FileError, "lacks"),
            ((), {"Position": decay}, slt.FileError, "Position, and not StepLR"),
            ((), {"step": 0}, slt.UsageError, 'step = slt.load(...)["step"]'),
            ((7,), {}, slt.UsageError, "by keyword"),
        ]:
            with self.subTest(part), self.refused(kind, part):
                slt.load(self.folder, net, *arguments, **named)
        with self.refused(slt.FileError, "absent"):
            slt.load(folder("absent") if slt.rank() == 0 else self.folder, net)
        for depth, part in (2, "unexpected 'blocks.2."), (4, "lacks 'blocks.3."):
            with self.refused(slt.FileError, part):
                slt.load(self.folder, slt.fully_shard(Net(depth=depth).to(DEVICE)))
        (wider := Net()).head = nn.Linear(WIDTH, WORDS + 1)
        with self.refused(ShapeError, "'head."):
            slt.load(self.folder, slt.fully_shard(wider.to(DEVICE)))
        self.assert_untouched()

    def test_a_damaged_file_changes_nothing(self):
        if slt.rank() == 0:
            path = max(self.folder.glob("shard-*-model-00001-*"))
            data = bytearray(path.read_bytes())
            data[8 + int.from_bytes(data[:8], "little")] ^= 1
            path.write_bytes(data)
        slt.barrier()
        with self.refused(slt.FileError, "checksum"):
            slt.load(self.folder, self.net, self.optimizer)
        self.assert_untouched()

    def test_a_load_that_fails_midway_leaves_nothing_to_train(self):
        for loaded in self.net, self.optimizer:
            with self.assertRaises(ValueError):
                slt.load(self.folder, loaded, Position())
            with self.refused(slt.UsageError, "a load has failed"):
                self.net(0)
            slt.load(self.folder, self.net, self.optimizer)
        train(self.net, self.optimizer, range(1, 2))
        self.assert_untouched()

    def test_a_refused_save_keeps_the_last(self):
        flags = argparse.Namespace() if slt.rank() == slt.world_size() - 1 else {}
        with self.refused(slt.UsageError, "'flags' holds a Namespace"):
            slt.save(self.folder, self.net, flags=flags)
        with self.refused(slt.UsageError, "the folder comes first"):
            slt.save(self.net, self.folder)
        if slt.world_size() > 1:
            with self.refused(slt.MismatchError, "'step_1'"):
                slt.save(self.folder, self.net, **{f"step_{slt.rank()}": 2})
            with torch.no_grad():
                self.net.head.bias.fill_(slt.rank())
            with self.refused(slt.MismatchError, "edits"):
                slt.save(self.folder, self.net)
        self.assertEqual(slt.load(self.folder, self.net, self.optimizer), {"step": 1})
        train(self.net, self.optimizer, range(1, 2))
        self.assert_untouched()

    @on_ranks(1)
    def test_a_note_is_never_a_bare_pickle(self):
        torch.save((argparse.Namespace(), []), path := folder("pickle"))
        note = len(data := path.read_bytes()).to_bytes(8, "little") + data
        save_file({"shardlib.value.x": torch.tensor([[*note]], dtype=torch.uint8)}, path)
        with self.refused(slt.FileError, "is not what slt.save writes"):
            slt.load(path)
