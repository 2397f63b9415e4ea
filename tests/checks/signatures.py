"""signatures.py XML: checks, in Doxygen's output, that no public signature names `detail`."""

import sys
from pathlib import Path
from xml.etree import ElementTree

PARTS = ("type", "argsstring", "templateparamlist", "requiresclause")


def faults_in(root: ElementTree.Element) -> set[str]:
    faults = set()
    for member in root.iter("memberdef"):
        if member.get("prot") != "public" or member.get("kind") not in {"function", "variable"}:
            continue
        name = member.findtext("definition") or ""
        if name.split()[-1].startswith("shardlib::detail") and "friend" not in name:
            continue
        words = " ".join("".join(each.itertext()) for p in PARTS for each in member.iterfind(p))
        if "detail::" in words:
            faults.add(f"{name} names `detail` in its signature")
    return faults


def main() -> None:
    planted = """<a><memberdef prot="public" kind="function"><definition>void f</definition>
        <argsstring>(detail::Call call)</argsstring></memberdef></a>"""
    assert faults_in(ElementTree.fromstring(planted))
    files = [*Path(sys.argv[1]).glob("*.xml")]
    faults = {fault for file in files for fault in faults_in(ElementTree.parse(file).getroot())}
    sys.exit("\n".join(sorted(faults)) if faults or not files else 0)


if __name__ == "__main__":
    main()
