"""The top 3 of a table of unmerged files, as their number grows a thousandfold."""

from functools import partial

from bench import comparison, duck, loaded, many_files, scratch, served
from bench.measured import milliseconds
from bench.section import Section, Setup
from bench.series import Growth, Series
from bench.suite import TopN
from harness.node import Node

FILES = (100, 100_000)
MOST_GROWTH = 3

QUERY = TopN("top_3", "top 3", f"SELECT * FROM {{{many_files.TABLE}}}", 3, "score DESC")


def run(setup: Setup) -> Section:
    sizes = [setup.scaled(FILES[0]), setup.scaled(FILES[1], least=FILES[0])]
    nodes = {}
    for files in sizes:
        directory = loaded.own_node_dir(setup, f"files-{files}", partial(many_files.prepare, setup.binary, files=files))
        nodes[f"{files:,} files"] = Node(setup.binary, directory, *scratch.NO_COMPACTION)
    with served.all_serving(nodes) as engines:
        # Each size has its own answer, so the race cannot check them.
        timings = comparison.race(setup, QUERY, engines, None)
        for (name, variants), files in zip(engines.items(), sizes, strict=True):
            with duck.on_rows(many_files.TABLE, many_files.content(files)) as duckdb:
                comparison.check(setup, QUERY, {name: variants[served.HTTP]}, duckdb)
    first = " and ".join(milliseconds(comparison.first_run(setup, node, QUERY)[0]) for node in nodes.values())
    note = (
        f"Each file has {many_files.ROWS_PER_FILE} rows, and the servers' role keeps them unmerged. "
        f"The first runs on new servers take {first}. The answers agree with DuckDB's."
    )
    warm = Growth("Top 3, time", [each.seconds for each in timings.values()], milliseconds, MOST_GROWTH)
    series = Series("files", sizes, [warm], note)
    return Section("Many files", series.markdown(), series.targets())
