from contextlib import suppress

import psycopg
import pytest

from harness.client import refusal
from harness.sql_clients import connect, failure
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import BODY, ID, PAUSED, rows, table
from kubernetes.harness.namespace import Namespace, Object, eventually


def create_with_rows(namespace: Namespace, api: Connection, name: str, **spec: object) -> Object:
    namespace.apply(table(name, **spec))
    created = namespace.wait_until_ready(f"table/{name}")
    api.append(created["status"]["table"], None, rows(3))
    return created


def test_table_evolves_and_reports_its_figures(namespace: Namespace, api: Connection) -> None:
    created = create_with_rows(namespace, api, "growing")
    api.optimize("growing")

    namespace.apply(table("growing", columns=[ID, BODY, {"name": "level", "type": "string"}]))
    evolved = namespace.wait_until_ready("table/growing")

    assert evolved["status"]["schemaVersion"] > created["status"]["schemaVersion"]
    assert api.column("SELECT level FROM growing") == [None] * 3
    figures = {key: api.status("growing")[key] for key in ["rows", "wosBytes", "rosBytes", "rosFiles"]}
    assert (figures["rows"], figures["rosFiles"]) == (3, 1)
    namespace.wait_for("table/growing", lambda item: figures.items() <= item["status"].items(), f"to show {figures}")
    heading, line = namespace.kubectl("get", "table/growing").splitlines()
    printed = dict(zip(heading.split(), line.split(), strict=False))
    assert (printed["READY"], printed["ROWS"]) == ("True", "3")


def test_columns_are_renamed_and_dropped_by_keys_that_can_stay_in(namespace: Namespace, api: Connection) -> None:
    extra = {"name": "extra", "type": "string"}
    create_with_rows(namespace, api, "reshaped", columns=[ID, BODY, extra], primaryKey=["id"])
    columns = [{**ID, "name": "number", "renamedFrom": "id"}, {**BODY, "name": "message", "renamedFrom": "body"}]
    expected = [(0, "row 0"), (1, "row 1"), (2, "row 2")]

    namespace.apply(table("reshaped", columns=columns, primaryKey=["number"], dropColumns=["extra"]))
    namespace.wait_until_ready("table/reshaped")
    assert api.query("SELECT * FROM reshaped ORDER BY number") == expected

    columns.append({"name": "level", "type": "string"})
    namespace.apply(table("reshaped", columns=columns, primaryKey=["number"], dropColumns=["extra"]))
    namespace.wait_until_ready("table/reshaped")
    assert [column["name"] for column in api.table("reshaped")["spec"]["columns"]] == ["number", "message", "level"]
    assert api.query("SELECT number, message FROM reshaped ORDER BY number") == expected


def test_table_for_logs_answers_through_its_key_hints_text_index_and_projection(
    namespace: Namespace, api: Connection
) -> None:
    extra = {"name": "extra", "type": "json", "hints": {"user.id": "int64"}}
    namespace.apply(
        table(
            "searched",
            columns=[ID, BODY, {"name": "trace", "type": "int64"}, extra],
            primaryKey=["id"],
            indexes=[{"column": "body", "type": "text"}],
            projections=[{"name": "by_trace", "clusterBy": ["trace"]}],
        )
    )
    namespace.wait_until_ready("table/searched")
    for key, body, trace, user in [(1, "disk full", 30, 7), (2, "all is well", 20, 8), (1, "Disk replaced", 10, 9)]:
        api.append("searched", None, [{"id": key, "body": body, "trace": trace, "extra": {"user": {"id": user}}}])
    api.optimize("searched")

    assert api.query("SELECT id, body FROM searched ORDER BY id") == [(1, "Disk replaced"), (2, "all is well")]
    for condition, key, note in [
        ("extra.user.id = 8", 2, "allow_experimental_json_lazy_type_hints: used (extra.user.id)"),
        ("has_token(body, 'disk')", 1, "use_skip_indexes: text_index (body)"),
        ("trace = 20", 2, "optimize_use_projections: used (by_trace)"),
    ]:
        sql = f"SELECT id FROM searched WHERE {condition}"
        assert api.column(sql) == [key]
        assert note in api.explain(sql)


def test_deleted_table_keeps_its_rows_and_is_adopted_again(namespace: Namespace, api: Connection) -> None:
    created = create_with_rows(namespace, api, "retained")
    assert "finalizers" not in created["metadata"]

    namespace.delete("table/retained")
    assert api.count("retained") == 3

    namespace.apply(table("retained"))
    assert namespace.wait_until_ready("table/retained")["status"]["rows"] == 3
    assert api.count("retained") == 3


def test_deletion_policy_delete_drops_the_table(namespace: Namespace, api: Connection) -> None:
    create_with_rows(namespace, api, "dropped", deletionPolicy="Delete")

    namespace.delete("table/dropped")

    assert refusal(lambda: api.table("dropped")).code == "table_not_found"


def test_going_back_to_retain_saves_the_table(namespace: Namespace, api: Connection) -> None:
    create_with_rows(namespace, api, "spared", deletionPolicy="Delete")

    namespace.apply(table("spared", deletionPolicy="Retain"))
    namespace.wait_for("table/spared", lambda item: not item["metadata"].get("finalizers"), "to lose its finalizer")
    namespace.delete("table/spared")

    assert api.count("spared") == 3


@pytest.mark.parametrize("deleted", ["owner", "rival"])
def test_table_that_two_resources_name_outlives_either(namespace: Namespace, api: Connection, deleted: str) -> None:
    sql_name = f"contested_{deleted}"
    names = {role: f"{role}-until-{deleted}-goes" for role in ["owner", "rival"]}
    namespace.apply(table(names["owner"], name=sql_name, deletionPolicy="Delete"))
    namespace.wait_until_ready(f"table/{names['owner']}")
    api.append(sql_name, None, rows(3))
    spec = api.table(sql_name)["spec"]

    more_columns = [ID, BODY, {"name": "extra", "type": "string"}]
    namespace.apply(table(names["rival"], name=sql_name, deletionPolicy="Delete", columns=more_columns))
    assert names["owner"] in namespace.wait_until_not_ready(f"table/{names['rival']}", "Conflict")
    assert api.table(sql_name)["spec"] == spec

    namespace.delete(f"table/{names.pop(deleted)}")
    (survivor,) = names.values()
    namespace.wait_until_ready(f"table/{survivor}")
    assert api.count(sql_name) == 3

    namespace.delete(f"table/{survivor}")
    assert refusal(lambda: api.table(sql_name)).code == "table_not_found"


@pytest.mark.parametrize(
    ("name", "columns", "culprit"),
    [("removed", [ID], "body"), ("narrowed", [{"name": "id", "type": "int32"}, BODY], "id")],
    ids=["removed", "narrowed"],
)
def test_column_that_would_lose_data_leaves_the_table_untouched(
    namespace: Namespace, api: Connection, name: str, columns: list[Object], culprit: str
) -> None:
    create_with_rows(namespace, api, name)
    spec = api.table(name)["spec"]

    namespace.apply(table(name, columns=columns))

    assert culprit in namespace.wait_until_not_ready(f"table/{name}", "IncompatibleSchema")
    assert api.table(name)["spec"] == spec
    assert api.query(f"SELECT id, body FROM {name} ORDER BY id") == [(0, "row 0"), (1, "row 1"), (2, "row 2")]
    namespace.apply(table(name))
    namespace.wait_until_ready(f"table/{name}")


def test_paused_table_is_left_alone_until_it_is_resumed(namespace: Namespace, api: Connection) -> None:
    create_with_rows(namespace, api, "resting")
    namespace.kubectl("annotate", "table/resting", f"{PAUSED}=true")

    namespace.apply(table("resting", columns=[ID, BODY, {"name": "later", "type": "string"}]))
    namespace.wait_until_not_ready("table/resting", "Paused")
    assert len(api.table("resting")["spec"]["columns"]) == 2

    namespace.kubectl("annotate", "table/resting", f"{PAUSED}-")
    namespace.wait_until_ready("table/resting")
    assert len(api.table("resting")["spec"]["columns"]) == 3


def test_the_service_speaks_postgresql_and_a_managed_table_refuses_ddl(namespace: Namespace, api: Connection) -> None:
    create_with_rows(namespace, api, "managed")
    address = api.service_or_pod["spec"]["clusterIP"]
    with connect(f"postgresql://any@{address}:5432/eddyline", password=api.token) as connection:
        assert connection.execute("SELECT count(*) FROM managed").fetchall() == [(3,)]
        error = failure(connection, "DROP TABLE managed")
        assert f"the Table resource {namespace.name}/managed" in str(error)

        def is_dropped() -> bool | None:
            with suppress(psycopg.errors.ObjectInUse):
                return connection.execute("DROP TABLE managed").statusmessage == "DROP TABLE"
            return None

        namespace.delete("table/managed")
        eventually(is_dropped, "the table to be free")
