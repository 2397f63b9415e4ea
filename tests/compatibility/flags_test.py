"""The flags of the programs, and their choices. Each argument is the path of a program."""

import re
import subprocess
import sys
from pathlib import Path

TRAIN_GPT = """
    --text --tokens --held-out --no-shuffle --init --layers --heads --width --vocab --dropout
    --seed --seq --micro-batch --global-batch --steps --optimizer=adamw|muon --lr
    --schedule=constant|cosine --warmup --weight-decay --clip --clip-norm=l1|l2|max --loss-scale
    --ema --ranks --transport=threads|processes|mpi --threads --timeout
    --strategy=full_shard|shard_grad_op|no_shard|hybrid_shard --shard-ranks
    --param-dtype=float32|bfloat16|float16 --reduce-dtype=float32|bfloat16|float16
    --wrap=block|size|none --min-num-params --backward-prefetch=before|after|off
    --no-forward-prefetch --limit-all-gathers --cpu-offload --no-sync --copying-gather
    --master-dtype=float32|bfloat16 --gradient-dtype=float32|bfloat16
    --state-dtype=float32|bfloat16 --gather-codec=none|int8|fp8 --gradient-codec=none|int8|int4
    --ranks-per-host --host-copy --checkpoint --save-every --resume --keep-last --background-save
    --view=sharded|local|full --export --log --trace --eval-every --patience --eval-samples
    --sample-tokens
"""
TRAIN_KG = """
    --data --width --operator=identity|translation|diagonal|complex|linear
    --destination-operator=identity|translation|diagonal|complex|linear
    --similarity=cosine|dot|euclidean --no-inverses --init-scale --seed --loss=bce|bpr|infonce
    --corrupt=destination|source|both --negatives --in-batch-negatives --temperature --n3 --epochs
    --global-batch --micro-batch --lr --relation-lr --clip --ranks --timeout
    --sharding=data_parallel|table_wise|row_wise|column_wise|table_row_wise
    --wire=fp32|fp16|bf16|fp8|fp8_rowwise|int8|mx4 --plan --save-plan --checkpoint --save-every
    --resume --export --trace --json --columns --export-rows=int8|int4|torchrec_int8|torchrec_int4
"""
PLAN = """
    --model --tables --micro-batch-tokens --activations --hosts --ranks-per-host --cpu --memory
    --memory-bandwidth --host-bandwidth --network-bandwidth --teraflops --tensor --mesh
    --sequence-parallel --ranks --seq --micro-batch --global-batch --ema --two-levels --strategy
"""
COLLECTIVES = """
    --sizes --dtypes=float32|bfloat16|float16 --ranks --transport=shm|copy|mpi|nccl --adopted
    --operations=all_gather|reduce_scatter|all_reduce|all_to_all --iterations
"""
PINNED = {
    "train_gpt": [([], TRAIN_GPT)],
    "train_kg": [([], TRAIN_KG)],
    "shardlib-plan": [([], PLAN)],
    "shardlib-ckpt": [
        ([], "inspect verify merge"),
        (["merge"], "--dtype=float32|bfloat16|float16|float64 --drop --strip-prefix"),
    ],
    "collectives_bench": [([], COLLECTIVES)],
}


def missing_from(program, command, pinned):
    """An entry of the help starts with two spaces and its name, and goes on in deeper lines."""
    text = subprocess.check_output([program, *command, "--help"], text=True, timeout=60)
    entries = dict(re.findall(r"^  ([\w-]+)(.*(?:\n   .*)*)", text, re.MULTILINE))
    for each in pinned.split():
        flag, *choices = re.split("[=|]", each)
        if flag not in entries or not set(choices) <= set(re.findall(r"\w+", entries[flag])):
            yield f"{Path(program).name} no longer offers {each}"


def main():
    faults = [
        fault
        for program in sys.argv[1:]
        for command, pinned in PINNED[Path(program).name]
        for fault in missing_from(program, command, pinned)
    ]
    if faults or len(sys.argv) < 2:
        sys.exit("\n".join(faults) or __doc__)


if __name__ == "__main__":
    main()
