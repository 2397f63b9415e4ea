"""machine_code.py PROGRAM: checks the hot GPU kernels for 16-byte accesses, and for spills.

It reads the machine code with cuobjdump, and PROGRAM.ptxas, which is what `ptxas -v` reported.
"""

import re
import subprocess
import sys
from pathlib import Path

# Patterns in the mangled names, and the instructions that each kernel must have.
HOT_KERNELS = {
    "reduce": ("FoldSum", ("LDG.E.128", "STG.E.128")),
    "sum of grains": ("TreeSum", ("LDG.E.128", "STG.E.128")),
    "cast": ("PackThread.*Convert", ("LDG.E.128", "STG.E.128")),
    "cast of a list": ("TaskThread.*Convert", ("LD.?.E.128", "ST.?.E.128")),
    "measure": ("NormBlocks", ("LD.?.E.128",)),
    "update": ("TaskThread.*AdamW", ("LD.?.E.128", "ST.?.E.128")),
    "encode": ("FollowThread.*AdamW", ("LD.?.E.128", "ST.?.E.128")),
    "lookup": ("LookUpTokens", ("LDG.E.128", "STG.E.128")),
    "cross-entropy": ("SumTiles", ("LDG.E.128",)),
    "its gradient": ("WriteLogitGradients", ("LDG.E.128", "STG.E.128")),
    "dispatch": ("SpreadTokens", ("LD.?.E.128", "ST.?.E.128")),
    "combine": ("SumChoices", ("LD.?.E.128", "ST.?.E.128")),
    "decode": ("DecodeSlices", ("LDG.E.64", "STG.E.128")),
    "reduce codes": ("FoldDecoded", ("LDG.E.64", "STG.E.128")),
}
SPILLS = re.compile(r"properties for (\S+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads")


def main() -> None:
    program = sys.argv[1]
    listing = subprocess.check_output(["cuobjdump", "--dump-sass", program], text=True)
    code = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    report = Path(f"{program}.ptxas").read_text()
    spills = {name: int(stores) + int(loads) for name, stores, loads in SPILLS.findall(report)}
    faults = []
    for role, (formula, instructions) in HOT_KERNELS.items():
        kernels = [name for name in code if re.search(formula, name) and "Thread" in name]
        print(f"{role}: {len(kernels)} kernel(s)")
        if not kernels:
            faults.append(f"there is no {role} kernel")
        for name in kernels:
            faults += [f"no {i} in {name}" for i in instructions if not re.search(i, code[name])]
            if spills[name]:
                faults.append(f"{spills[name]} bytes spill in {name}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
