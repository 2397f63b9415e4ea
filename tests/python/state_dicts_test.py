"""`state_dict` and `load_state_dict`, which must mean what they mean for a plain model."""

import copy
import ctypes
import io
import pickle
import unittest
from unittest import mock

import harness
import numpy
import shardlib.torch as slt
import torch
from harness import DEVICE, Case, made, on_ranks, whole
from nets import Net
from safetensors.torch import load_file, save_file
from shardlib.torch import _state_dict
from torch import nn


def tied_net():
    net = Net()
    net.head.weight = net.embedding.weight
    net.register_buffer("seen", torch.arange(3))
    return net


def note_all(run, tensors):
    for name, tensor in tensors.items():
        run.note(name, tensor)


class StateDicts(Case):
    def test_tensors_are_plain_and_whole(self):
        net, plain = slt.fully_shard(made(tied_net), param_dtype=torch.bfloat16), made(tied_net)
        with torch.inference_mode():
            state = net.state_dict()
        self.assertEqual([*state], [*plain.state_dict()])
        self.assertEqual({type(tensor) for tensor in state.values()}, {torch.Tensor})
        self.assert_close(state, plain.state_dict(), 0)
        self.assertIs(state["head.weight"], state["embedding.weight"])
        self.assertIs(net.state_dict(keep_vars=True)["head.bias"], net.head.bias)
        net(0)
        del state["head.weight"]
        save_file(state, path := harness.SCRATCH / f"state-dict-{slt.rank()}")
        self.assert_close(load_file(path, str(DEVICE)), state, 0)
        wrapped = nn.Sequential(net.blocks[1]).state_dict(prefix="a.")
        self.assertIs(type(wrapped["a.0.scale"]), torch.Tensor)
        self.assert_close(wrapped, plain.blocks[1].state_dict(prefix="a.0."), 0)

    @on_ranks(2, 3)
    def test_one_rank_may_ask_alone(self):
        net, expected = slt.fully_shard(made(tied_net)), made(tied_net).state_dict()
        kept = net.state_dict() if slt.rank() == 1 else expected
        slt.barrier()
        self.assert_close([kept, net.state_dict()], [expected, expected], 0)

    def test_edits_reach_the_model(self):
        def script(run):
            net, optimizer = run.model, run.optimizer()
            for name in "head.bias", "blocks.0.scale":
                net.state_dict()[name].copy_(torch.tensor(0.25))
            net.blocks[1].state_dict()["up.weight"].data[0].zero_()
            state = net.state_dict()
            row = state["head.weight"][2]
            run.loss()
            row.data.mul_(3)
            for _ in run.steps(optimizer):
                state["blocks.2.norm.bias"].data.add_(0.1)
                net.state_dict()["blocks.2.up.bias"].mul_(0.5)

        self.compare(tied_net, script)

    def test_a_kept_one_follows_the_training(self):
        def script(run):
            state = run.model.state_dict()
            average = copy.deepcopy(state)
            for _ in run.steps():
                for name in "head.weight", "blocks.0.scale":
                    average[name].lerp_(state[name], 0.5)
            note_all(run, average)
            torch.save(state, stream := io.BytesIO())
            stream.seek(0)
            note_all(run, torch.load(stream))

        self.compare(tied_net, script, copying_gather=False)

    def test_an_edit_of_an_outdated_view_is_refused(self):
        run = harness.Run(slt.fully_shard(made(Net)))
        row = run.model.state_dict()["head.weight"][0]
        run.train(count=1)
        row.zero_()
        with self.refused(slt.UsageError, "'head.weight' from state_dict()"):
            run.loss()

    def test_loading(self):
        def script(run):
            net, other = run.model, made(tied_net, seed=1).state_dict()
            net.load_state_dict(net.state_dict())
            run.train(optimizer := run.optimizer(), count=1)
            self.assertFalse(any(net.load_state_dict(other)))
            run.train(optimizer, count=1)
            report = net.blocks[0].load_state_dict({"scale": torch.tensor(2.0), "x": 0}, False)
            self.assertEqual((len(report.missing_keys), report.unexpected_keys), (5, ["x"]))
            with self.assertRaisesRegex(RuntimeError, "size mismatch for bias"):
                net.head.load_state_dict({"bias": torch.zeros(2)}, strict=False)
            run.train(optimizer, count=1)

        self.compare(tied_net, script)

    def test_assigning_leaves_the_old_values_to_their_holders(self):
        def script(run):
            backup = run.model.state_dict()
            run.model.load_state_dict(made(Net, seed=1).state_dict(), assign=True)
            run.loss()
            run.model.load_state_dict(backup)
            run.train()

        self.compare(Net, script, copying_gather=False)
        net = slt.fully_shard(made(Net))
        with self.refused(slt.UsageError, "assign=True", "bfloat16"):
            net.load_state_dict(made(Net).bfloat16().state_dict(), assign=True)

    def test_copies_of_the_model_are_plain(self):
        net = slt.fully_shard(made(tied_net))
        kept = net.state_dict()
        self.assertNotIn(b"shardlib", pickled := pickle.dumps(net))
        for other in copy.deepcopy(net), pickle.loads(pickled):
            other.state_dict()["head.bias"].zero_()
            self.assertFalse(other.head.bias.any())
            other.load_state_dict(made(tied_net, seed=1).state_dict(), assign=True)
            other.to_empty(device="meta")
        self.assert_close(whole(net.head.bias), whole(made(tied_net).head.bias), 0)
        self.assert_close(kept, made(tied_net).state_dict(), 0)


@unittest.skipUnless(DEVICE.type == "cpu", "NumPy has only host memory")
class Arrays(Case):
    def test_edits_reach_the_model_after_any_number_of_uses(self):
        def script(run):
            net, state = run.model, run.model.state_dict()
            arrays = [
                net.state_dict()["blocks.0.up.weight"].detach()[1].numpy(),
                numpy.from_dlpack(state["blocks.1.up.weight"]),
                numpy.asarray(state["head.bias"])[::2],
            ]
            for _ in range(3):
                run.loss()
                for array in arrays:
                    array += 0.25
                if slt.rank() == 0:
                    run.note("read alone", net.head.bias)
                slt.barrier()
            arrays.pop()[0] = 3
            del state
            run.train()

        self.compare(tied_net, script)

    def test_an_edit_of_an_outdated_one_is_refused(self):
        run = harness.Run(slt.fully_shard(made(Net)))
        array = run.model.state_dict()["head.weight"].numpy()
        run.train(count=2)
        array[0] = 0
        with self.refused(slt.UsageError, "'head.weight' from state_dict()"):
            run.loss()

    def test_an_edit_at_a_bare_address_is_not_lost(self):
        net = slt.fully_shard(made(Net))
        bias = net.state_dict()["head.bias"]
        first = ctypes.c_float.from_address(bias.data_ptr())
        net(0)
        first.value = 7
        del bias
        self.assertEqual(net.head.bias[0].item(), 7)

    def test_only_what_has_an_array_and_is_used_takes_a_checksum(self):
        net = slt.fully_shard(made(Net))
        state = net.state_dict()
        torch.save(state, io.BytesIO())
        array = state["head.bias"].numpy()
        net(0)
        with mock.patch.object(_state_dict, "checksum", wraps=_state_dict.checksum) as checksum:
            net.head.weight.sum()
            self.assertEqual(checksum.call_count, 0)
            net(0)
            self.assertEqual(checksum.call_count, 1)
            del array
            net(0), net(0)
            self.assertEqual(checksum.call_count, 2)
