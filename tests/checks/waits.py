"""waits.py BUILD: takes each stream wait out of the library in turn, and expects a test to fail.

A copy of the headers marks every wait with its line, and drops the one that the variable
DROPPED_WAIT names, so one build serves them all.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
WAIT = re.compile(r"^(\s*)([^/]*(?:\.wait\((?!\))|\.order\(|\border_after\().*;)(\s*//.*)?$")
NOT_STREAMS = {"shm", "mpi", "train", "thread_team.hpp", "pipeline_simulation.ipp"}
# This wait orders two communicators, which is for the suites of comm/ to test.
FOR_OTHER_SUITES = "stream.wait(last_exchange_);"
SWITCH = """#pragma once
#include <cstdlib>
#include <cstring>
struct WaitSite {
  static inline thread_local int dropping = 0;
  int is_dropped;
  explicit WaitSite(char const* site)
      : is_dropped{!std::strcmp(site, std::getenv("DROPPED_WAIT"))} {
    dropping += is_dropped;
  }
  ~WaitSite() { dropping -= is_dropped; }
};
"""


def write_if_changed(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def mark_waits(copy: Path) -> list[str]:
    sites = []
    write_if_changed(copy / "wait_site.hpp", SWITCH)
    for header in sorted(INCLUDE.rglob("*.[hi]pp")):
        name = header.relative_to(INCLUDE)
        lines = header.read_text().splitlines()
        for i, line in enumerate(lines):
            # The concept only names the call, and some waits are not for streams.
            is_exempt = NOT_STREAMS & {*name.parts} or line == "  stream.wait(event);"
            is_exempt = is_exempt or line.strip() == FOR_OTHER_SUITES
            if (found := WAIT.match(line)) and not is_exempt and "void order(" not in line:
                sites.append(f"{name}:{i + 1}")
                lines[i] = f'{found[1]}{{ WaitSite site{{"{sites[-1]}"}}; {found[2]} }}'
            elif "check_cuda(cudaStreamWaitEvent(" in line:
                lines[i] = f"if (WaitSite::dropping == 0) {line}"
        write_if_changed(copy / name, "\n".join(["#include <wait_site.hpp>", *lines, ""]))
    return sites


def main() -> None:
    build = Path(sys.argv[1])
    sites = mark_waits(build / "tests" / "marked")
    subprocess.run(["cmake", "--build", build, "--target", "waits_test"], check=True)

    def passes_without(site: str) -> bool:
        command = [build / "tests" / "waits_test", "--abort-after=1", "--test-suite-exclude=sweeps"]
        variables = os.environ | {"DROPPED_WAIT": site}
        return not subprocess.run(command, env=variables, capture_output=True).returncode

    if not sites or not passes_without("none"):
        sys.exit("The tests must pass with every wait in place.")
    with ThreadPoolExecutor(2) as pool:
        survived = list(pool.map(passes_without, sites))
    for site, is_untested in zip(sites, survived, strict=True):
        print("NO TEST NEEDS" if is_untested else "a test needs", "the wait at", site)
    sys.exit(any(survived))


if __name__ == "__main__":
    main()
