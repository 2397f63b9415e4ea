"""machine_code.py PROGRAM: checks the machine code of the GPU's kernels, which cuobjdump reads.

Every kernel must have no stack, and few enough registers for half occupancy. Those that pass over
large arrays must also have wide loads and stores.
"""

import re
import subprocess
import sys

# An SM has 65,536 registers, and room for at most 2,048 threads.
MOST_REGISTERS = 65_536 // (2_048 // 2)

LOAD, STORE = r"\bLDG?\.E\.128", r"\bSTG?\.E\.128"
# A lane's four floats may narrow to 8 bytes.
NARROWED_STORE = r"\bSTG?\.E\.(64|128)"
# The last word of a pack that the compiler stores word by word.
SPLIT_STORE = r"\bSTG?\.E \S*\[R\d+\.64\+0xc\]"
# Patterns in the mangled names, and the instructions that each such kernel must have.
HOT_KERNELS = {
    "reduce": ("FoldSum", (LOAD, NARROWED_STORE)),
    "reduce to floats": ("FoldSum.*_0E", (LOAD, STORE)),
    "sum of grains": ("TreeSum", (LOAD, STORE)),
    "cast": ("PackThread.*Convert", (LOAD, STORE)),
    "cast of a list": ("TaskThread.*Convert", (LOAD, STORE)),
    "measure": ("NormBlocks", (LOAD,)),
    "update": ("Update.*(AdamW|Sgd|Muon)", (LOAD, STORE)),
    "encode": ("EncodeBlocks", (LOAD,)),
    "decode": ("DecodeSlices", (STORE,)),
    "reduce codes": ("FoldDecoded", (LOAD, STORE)),
    "token lookup": ("LookUpTokens", (LOAD, STORE)),
    "its gradient": ("AddTokenGradients", (LOAD, STORE)),
    "cross-entropy": ("SumTiles", (LOAD,)),
    "logits' gradient": ("WriteLogitGradients", (LOAD, STORE)),
    "dispatch": ("SpreadTokens", (LOAD, STORE)),
    "combine": ("SumChoices", (LOAD, STORE)),
    "weights' gradient": ("MultiplyChoices", (LOAD,)),
    "lookup of rows": ("WriteRowSums", (LOAD, STORE)),
    "norm of rows": ("MeasureRows|SumRowTerms", (LOAD,)),
    "update of rows": ("UpdateRows", (LOAD, STORE)),
    "row codecs": ("CodeRows", (LOAD, STORE)),
}
# CUB tunes its own kernels. The others draw first values, and CUDA's cosine has a stack.
EXEMPT = "^_ZN3cub|InitElement|Randomise|WriteFreshRows"
# These come once for each tensor, and not for each element.
PLANS = "PlanUpdates"
USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")


def dump(program: str, option: str) -> str:
    return subprocess.check_output(["cuobjdump", option, program], text=True)


def main() -> None:
    program = sys.argv[1]
    parts = dump(program, "--dump-sass").split("Function : ")[1:]
    code = dict(part.split("\n", 1) for part in parts)
    usage = {name: (int(a), int(b)) for name, a, b in USAGE.findall(dump(program, "-res-usage"))}
    faults = []
    for name in code:
        registers, stack = usage[name]
        if registers > MOST_REGISTERS and not re.search(EXEMPT, name):
            faults.append(f"{registers} registers in {name}")
        if stack and not re.search(EXEMPT, name):
            faults.append(f"{stack} bytes of stack in {name}")
    for role, (formula, instructions) in HOT_KERNELS.items():
        kernels = [name for name in code if re.search(formula, name) and PLANS not in name]
        if not kernels:
            faults.append(f"there is no kernel for {role}")
            continue
        most = max(usage[name][0] for name in kernels)
        print(f"{role}: {len(kernels)} kernel(s), with up to {most} registers")
        for name in kernels:
            faults += [f"no {i} in {name}" for i in instructions if not re.search(i, code[name])]
            if re.search(SPLIT_STORE, code[name]):
                faults.append(f"a pack is stored word by word in {name}")
            if re.search(EXEMPT, name):
                faults.append(f"a hot kernel is exempt from the limits: {name}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
