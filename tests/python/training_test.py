"""The habits of a training loop."""

from harness import Case
from nets import Net


class Loop(Case):
    def test_each_strategy(self):
        for strategy in ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard"):
            self.compare(Net, strategy=strategy)
