"""What `eddyline load` and `optimize` cost, beside a released binary if one is given."""

from collections.abc import Mapping

from bench import loaded, report, scratch, tables
from bench.eddyline import Load
from bench.report import MB, MIB
from bench.section import Section, Setup, Target

TABLES = ("reviews", "hits")
MOST_SHARE_OF_RELEASED_TIME = 0.5
MEMORY_BOUND = 1_024 * MIB


def run(setup: Setup) -> Section:
    inputs = [tables.table(setup, name) for name in TABLES]
    with scratch.directory(setup, "load") as directory:
        ours = scratch.prepare(setup.binary, directory / "measured", inputs)
        loaded.adopt(setup, directory / "measured", TABLES)
        released = setup.released_binary and scratch.prepare(setup.released_binary, directory / "released", inputs)

    peak = max(load.peak_resident_bytes for load in ours.values())
    targets = [Target("The server stays under 1 GiB while loading", f"{peak / MIB:,.0f} MiB", peak < MEMORY_BOUND)]
    rows = _rows("Measured", ours)
    note = "One server for each binary loads the tables from Parquet, in this order."
    if released:
        rows += _rows("Released", released)
        share = _seconds(ours) / _seconds(released)
        claim = f"Loading and optimizing take at most {MOST_SHARE_OF_RELEASED_TIME:.0%} of the released binary's time"
        measured = f"{share:.0%}: {_seconds(ours):.1f} s against {_seconds(released):.1f} s"
        targets.append(Target(claim, measured, share <= MOST_SHARE_OF_RELEASED_TIME))
    else:
        note += " Without `--released-binary`, the time has no target."
    header = ["Binary", "Table", "Rows", "`eddyline load`", "`optimize`", "Stored", "Server's peak memory so far"]
    return Section("Loading", f"{report.table(header, rows, '--:')}\n\n{note}", targets)


def _seconds(loads: Mapping[str, Load]) -> float:
    return sum(load.load_seconds + load.optimize_seconds for load in loads.values())


def _rows(binary: str, loads: Mapping[str, Load]) -> list[list[str]]:
    return [
        [
            binary,
            name,
            f"{load.rows:,}",
            f"{load.load_seconds:.1f} s",
            f"{load.optimize_seconds:.1f} s",
            f"{load.stored_bytes / MB:,.1f} MB",
            f"{load.peak_resident_bytes / MIB:,.0f} MiB",
        ]
        for name, load in loads.items()
    ]
