"""The report, in Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from machine import Machine
from results import Outcome
from runner import Step


def tally(steps: Iterable[Step]) -> str:
    counts = Counter(step.result.outcome for step in steps)
    return ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome if counts[outcome])


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


def by_stage(steps: Sequence[Step]) -> str:
    stages = defaultdict(list)
    for step in steps:
        stages[step.name.partition("/")[0]].append(step)
    return table(("stage", "steps"), [(name, tally(members)) for name, members in stages.items()])


def outputs(steps: Iterable[Step]) -> list[str]:
    """Programs that were built together share one output, which is shown once."""
    names = defaultdict(list)
    for step in steps:
        if step.result.output:
            names[step.result.output].append(step.name)
    return [f"### {', '.join(each)}\n\n```\n{output}\n```" for output, each in names.items()]


def markdown(machine: Machine, steps: Sequence[Step]) -> str:
    failed = [step for step in steps if step.result.outcome is Outcome.FAILED]
    measured = [s for s in steps if s.has_figures and s.result.outcome is Outcome.PASSED]
    rows = [
        (s.name, s.result.outcome.value, f"{s.result.seconds:.0f}", s.result.note) for s in steps
    ]
    parts = [
        f"# {'A rehearsal without a GPU' if machine.is_double else 'GPU tests'}: {tally(steps)}",
        f"{machine.description}.",
        by_stage(steps),
        "A deferred case stopped at its first launch of several ranks. The stage `ranks` runs all "
        "of it. A pending step has not run to its end.",
    ]
    for title, shown in (("## Failures", outputs(failed)), ("## Figures", outputs(measured))):
        parts += [title, *shown] if shown else []
    parts += ["## Steps", table(("step", "outcome", "seconds", "note"), rows)]
    return "\n\n".join(parts) + "\n"
