"""Input gives the same rows, or the same refusal, over HTTP and through `eddyline load`."""

import gzip
import json
import tarfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import pytest

from harness.client import Client, refusal
from harness.commands import Commands
from harness.exchange import Request
from harness.node import Node

# curl sends this content type by default. It names no format, so the server detects the format from the body.
CURL_HEADERS = {"content-type": "application/x-www-form-urlencoded"}
LOAD_FLAGS = {
    "dateOrder": "--date-order",
    "encoding": "--encoding",
    "format": "--format",
    "lineColumn": "--line-column",
    "quotes": "--quotes",
}


@dataclass(frozen=True)
class Refused:
    cause: str
    # The row and the column that the error must name. `None` means that the input fails as a whole.
    place: tuple[int, str | None] | None = None


@dataclass(frozen=True)
class Case:
    spec: Mapping[str, Any]
    body: str | bytes
    # The values of `v`, in the order of `k`.
    expected: list[Any] | Refused
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def content(self) -> bytes:
        return self.body.encode() if isinstance(self.body, str) else self.body


def table_of(kind: str, **column: object) -> dict[str, Any]:
    return {"columns": [{"name": "k", "type": "int64"}, {"name": "v", "type": kind, **column}]}


def ndjson(*values: str) -> str:
    """Returns NDJSON with one row for each value. Values are JSON text, so that no number passes through a float."""
    return "".join(f'{{"k": {k}, "v": {value}}}\n' for k, value in enumerate(values))


def csv(*values: str) -> str:
    return "k,v\n" + "".join(f"{k},{value}\n" for k, value in enumerate(values))


def nested(depth: int) -> str:
    return "[" * depth + "]" * depth


INTEGER, TEXT, DATE, TIME, JSON = map(table_of, ("int64", "string", "date", "timestamp", "json"))
BEYOND_FLOATS = 2**53 + 1
TIMES = ("1400-01-01T00:00:00.000001Z", "2024-03-01 12:00:00+09:00", "2024-03-01 03:00:00 UTC")
TIMES_IN_UTC = ["1400-01-01T00:00:00.000001Z", "2024-03-01T03:00:00Z", "2024-03-01T03:00:00Z"]
UNKNOWN_FIELD = '{"k": 0}\n{"k": 1, "colour": "red"}\n'
CLEAN = 'k,v\n0,Zürich\n1,"a, b; ""c"""\n'
QUOTED_TSV = 'k\tv\n0\t"a\n1\t5"\n'
CLEAN_VALUES = ["Zürich", 'a, b; "c"']
SAVED_AS: dict[str, str | bytes] = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": 'k;v\n0;Zürich\n1;"a, b; ""c"""\n',
    "tabs": 'k\tv\n0\tZürich\n1\t"a, b; ""c"""\n',
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "title": "Sales by town\n\n" + CLEAN,
    "title from a spreadsheet": '"Sales, by town",\n,\n' + CLEAN,
    "other order and case": 'V,K\nZürich,0\n"a, b; ""c""",1\n',
    "utf-16 little-endian": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "all at once": '\ufeffSales\t\r\n\r\nV\tK\r\nZürich\t0\r\n\r\n"a, b; ""c"""\t1\r\n'.encode("utf-16-le"),
}
LOG = ["[2026-03-01] started", '"GET /" 200', 'a lone " quote', '"open', "  NA, \\n\t", "{main} up", " ", "# 1"]
SPELLINGS_OF_NOON = (
    "01/Mar/2026:12:00:00 +0000",
    "[01/Mar/2026:05:00:00 -0700]",
    "20260301T120000Z",
    "20260301T1200",
    "20260301T130000.000+0100",
    "2026-03-01T130000+01:00",
)

CASES = {
    "integer in json": Case(INTEGER, ndjson(f"{BEYOND_FLOATS}", f'"{BEYOND_FLOATS}"'), [BEYOND_FLOATS] * 2),
    "integer in csv": Case(INTEGER, csv(f"{BEYOND_FLOATS}", f'"{BEYOND_FLOATS}"'), [BEYOND_FLOATS] * 2),
    "decimal in json": Case(table_of("decimal(20,9)"), ndjson("12345678.123456789"), ["12345678.123456789"]),
    "decimal in csv": Case(table_of("decimal(20,9)"), csv("12345678.123456789"), ["12345678.123456789"]),
    "overflow": Case(INTEGER, ndjson("1", f"{2**63}"), Refused("out of range", (1, "v"))),
    "fraction as integer": Case(INTEGER, csv("1", "1.5"), Refused("decimal places", (1, "v"))),
    "times in json": Case(TIME, ndjson(*map(json.dumps, TIMES)), TIMES_IN_UTC),
    "times in csv": Case(TIME, csv(*TIMES), TIMES_IN_UTC),
    "zero, null and absent": Case(
        table_of("float64", default=7.5), ndjson("0.0", "null") + '{"k": 2}', [0.0, None, 7.5]
    ),
    "empty string and null": Case(TEXT, csv('""', ""), ["", None]),
    **{f"csv, {name}": Case(TEXT, body, CLEAN_VALUES) for name, body in SAVED_AS.items()},
    "unnamed encoding": Case(TEXT, CLEAN.encode("cp1252"), Refused("encoding=windows-1252", (0, "v"))),
    "named encoding": Case(TEXT, CLEAN.encode("cp1252"), CLEAN_VALUES, {"encoding": "windows-1252"}),
    "NA as number": Case(INTEGER, csv("NA", "NULL", "3"), [None, None, 3]),
    "NA as string": Case(TEXT, csv("NA", "NULL", "007"), ["NA", "NULL", "007"]),
    "ambiguous date": Case(DATE, csv("03/04/2024"), Refused("could come first; set dateOrder", (0, "v"))),
    "day first": Case(DATE, csv("03/04/2024"), ["2024-04-03"], {"dateOrder": "dmy"}),
    "month first": Case(DATE, csv("03/04/2024"), ["2024-03-04"], {"dateOrder": "mdy"}),
    "date settled by a later one": Case(DATE, csv("03/04/2024", "13/04/2024"), ["2024-04-03", "2024-04-13"]),
    "unknown field": Case(TEXT, UNKNOWN_FIELD, Refused("no such column", (1, "colour"))),
    "unknown field ignored": Case(TEXT | {"input": {"unknownFields": "ignore"}}, UNKNOWN_FIELD, [None, None]),
    "unknown field kept": Case(
        JSON | {"input": {"unknownFields": "keep", "keepIn": "v"}}, UNKNOWN_FIELD, [None, {"colour": "red"}]
    ),
    "seconds": Case(TIME, ndjson("1696576740.25"), ["2023-10-06T07:19:00.250Z"]),
    "milliseconds without a unit": Case(TIME, ndjson("1696576740250"), Refused("epochUnit", (0, "v"))),
    "milliseconds": Case(table_of("timestamp", epochUnit="ms"), csv("1696576740250"), ["2023-10-06T07:19:00.250Z"]),
    "line ends stripped": Case(TEXT, csv("a", "b").replace("\n", ""), Refused("--data-binary")),
    "json at its deepest": Case(JSON, ndjson(nested(100)), [json.loads(nested(100))]),
    "json too deep": Case(JSON, ndjson("1", nested(101)), Refused("at most 100 deep", (1, "v"))),
    "json 10,000 deep": Case(JSON, ndjson("1", nested(10_000)), Refused("at most 100 deep", (1, None))),
    "json array 10,000 deep": Case(JSON, f"[{ndjson(nested(10_000))}]", Refused("at most 100 deep")),
    "spellings of a time": Case(TIME, csv(*SPELLINGS_OF_NOON), ["2026-03-01T12:00:00Z"] * len(SPELLINGS_OF_NOON)),
    "lone surrogates": Case(
        TEXT,
        ndjson(r'"cut \ud83d"', r'"\ude00\ud83d\ud83d\ude00"', r'"\\ud83d"'),
        ["cut \ufffd", "\ufffd\ufffd\U0001f600", r"\ud83d"],
    ),
    "lone surrogates in json": Case(JSON, ndjson(r'{"\ud83d": ["\uDE00"]}'), [{"\ufffd": ["\ufffd"]}]),
    "lone surrogate in json in csv": Case(JSON, csv(r'"[""\ud83d""]"'), [["\ufffd"]]),
    "lone surrogate in a field's name": Case(
        JSON | {"input": {"unknownFields": "keep", "keepIn": "v"}}, r'{"k": 0, "a\ud83d": 1}', [{"a\ufffd": 1}]
    ),
    "cut inside a character": Case(TEXT, b'{"k": 0, "v": "\xf0\x9f"}', Refused("inside a character", (0, None))),
    "headings above the header": Case(TEXT, "Details,\n" + CLEAN, CLEAN_VALUES),
    "comments above the header": Case(TEXT, "# one, two, three\n" + CLEAN, CLEAN_VALUES),
    "comment above ndjson": Case(TEXT, "# made today\n" + ndjson('"a"'), Refused("is a comment")),
    "comment above named ndjson": Case(
        TEXT, "# made today\n" + ndjson('"a"'), Refused("comments", (0, None)), {"format": "ndjson"}
    ),
    **{f"log from line {n}": Case(TEXT, "\n".join(LOG[n:]), Refused("format=lines")) for n in range(5)},
    "csv that starts as json does": Case(
        TEXT | {"input": {"unknownFields": "ignore"}}, "[x],k,v\n,0,a\n", ["a"], {"format": "csv"}
    ),
    "rows above the header": Case(TEXT, "0,a\n1,b\nk,v\n", Refused("could be a row")),
    "a row with a gap above the header": Case(TEXT, "0,\nk,v\n1,b\n", Refused("could be a row")),
    "title as wide as the header": Case(TEXT, "Report,Q1\n" + CLEAN, CLEAN_VALUES),
    "tsv whose quotes could be text": Case(TEXT, QUOTED_TSV, Refused("quotes=false", (0, None))),
    "tsv with quotes as text": Case(TEXT, QUOTED_TSV, ['"a', '5"'], {"quotes": "false"}),
    "tsv with quotes": Case(TEXT, QUOTED_TSV, ["a\n1\t5"], {"quotes": "true"}),
    "tar archive": Case(TEXT, tarfile.TarInfo("rows.csv").tobuf() + CLEAN.encode(), Refused("a tar archive")),
    "gzip cut short": Case(TEXT, gzip.compress(CLEAN.encode())[:-9], Refused("cut short")),
    "unknown format": Case(TEXT, CLEAN, Refused("parquet or lines"), {"format": "xml"}),
    "lines without their column": Case(TEXT, "up\n", Refused("lineColumn"), {"format": "lines"}),
    "line column without lines": Case(TEXT, CLEAN, Refused("needs format=lines"), {"lineColumn": "v"}),
    "too many csv fields": Case(TEXT, csv("," * 200_000), Refused("over 100000 fields")),
}
ACCEPTED = [name for name, case in CASES.items() if not isinstance(case.expected, Refused)]
REFUSED = [name for name in CASES if name not in ACCEPTED]


@pytest.fixture(scope="module")
def client(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Client]:
    with Node(binary, tmp_path_factory.mktemp("input"), "--fragment-age", "1h", "--idle-after", "1h") as node:
        yield Client(node.url)
        assert "panicked" not in node.log()


def new_table(client: Client, case: Case) -> str:
    table = f"t{uuid.uuid4().hex}"
    client.put_table(table, case.spec)
    return table


def post(client: Client, table: str, case: Case) -> None:
    client.send(Request("POST", f"/v1/tables/{table}/rows?{urlencode(case.options)}", CURL_HEADERS, case.content))


def load_arguments(client: Client, table: str, case: Case, directory: Path) -> list[str]:
    (directory / "rows").write_bytes(case.content)
    flags = [f"{LOAD_FLAGS[name]}={value}" for name, value in case.options.items()]
    return ["load", "--url", client.url, *flags, table, "rows"]


@pytest.mark.parametrize("name", ACCEPTED)
def test_input_gives_its_rows_both_ways(client: Client, eddyline: Commands, name: str) -> None:
    case = CASES[name]
    assert isinstance(case.expected, list)
    posted, loaded = new_table(client, case), new_table(client, case)
    post(client, posted, case)
    eddyline.succeed(*load_arguments(client, loaded, case, eddyline.directory))
    for table in (posted, loaded):
        assert client.query(f"SELECT k, v FROM {table} ORDER BY k") == list(enumerate(case.expected))


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_by_its_cause_both_ways(client: Client, eddyline: Commands, name: str) -> None:
    case = CASES[name]
    assert isinstance(case.expected, Refused)
    table, place = new_table(client, case), case.expected.place
    error = refusal(partial(post, client, table, case))
    assert (error.status, error.code) == (400, "invalid_rows" if place else "invalid_request")
    assert case.expected.cause in error.message
    assert [(bad["row"], bad["column"]) for bad in error.details.get("rowErrors", [])] == ([place] if place else [])

    assert error.message in eddyline.fail(*load_arguments(client, table, case, eddyline.directory)).text
    assert (client.count(table), client.streams(table)) == (0, [])


@pytest.mark.parametrize(("column", "end"), [(None, "\r\n\n"), ("v", "\r\n\n"), (None, "\r")])
def test_each_line_is_a_row_verbatim(client: Client, eddyline: Commands, column: str | None, end: str) -> None:
    spec = {"columns": [{"name": column or "line", "type": "string"}]}
    options = {"format": "lines"} | ({"lineColumn": column} if column else {})
    case = Case(spec, end.join(LOG), LOG, options)
    posted, loaded = new_table(client, case), new_table(client, case)
    post(client, posted, case)
    eddyline.succeed(*load_arguments(client, loaded, case, eddyline.directory))
    for table in (posted, loaded):
        assert sorted(client.column(f"SELECT * FROM {table}")) == sorted(LOG)


def test_openapi_names_the_format_parameters(client: Client) -> None:
    paths = client.call("GET", "/openapi.json")["paths"]
    for path in ("/v1/tables/{table}/rows", "/v1/tables/{table}/streams/{stream}/rows"):
        assert {"format", "lineColumn"} <= {parameter["name"] for parameter in paths[path]["post"]["parameters"]}


def test_inferred_table_keeps_leading_zeros_and_the_text_na(client: Client, eddyline: Commands) -> None:
    rows = b"code,amount,country\n007,NA,NA\n12,3,NO\n"
    eddyline.succeed("load", "--url", client.url, "--create", "inferred", "-", stdin=rows)
    assert client.query("SELECT * FROM inferred ORDER BY code") == [("007", None, "NA"), ("12", 3, "NO")]


def test_title_with_a_comma_is_not_taken_for_the_header(binary: Path, tmp_path: Path, eddyline: Commands) -> None:
    with Node(binary, tmp_path) as node:
        eddyline.succeed("load", "--url", node.url, "--create", "t", "-", stdin=b"Sales, by town\n\nk,v\n0,a\n1,b\n")
        assert Client(node.url).query("SELECT * FROM t ORDER BY 1") == [(0, "a"), (1, "b")]
