import base64
import secrets
import ssl
import subprocess
from dataclasses import replace
from pathlib import Path

from harness.client import refusal
from harness.services import program
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import cluster, rows, stream, table
from kubernetes.harness.namespace import Namespace, eventually, new_namespace
from kubernetes.harness.release import Release
from kubernetes.harness.store import SERVERS, WORKERS, Store
from kubernetes.harness.surroundings import EXAMPLES, STEP_SECONDS


def test_chart_without_values_stores_rows_in_one_pod_on_a_volume(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    namespace.apply(table("web-logs"), stream("frontend", table="web-logs"))
    namespace.wait_until_ready("stream/frontend")

    api.append("web_logs", "frontend", rows(3), offset=0)

    assert api.column("SELECT body FROM web_logs ORDER BY id") == ["row 0", "row 1", "row 2"]
    assert (len(store.pods(SERVERS)), store.pods(WORKERS)) == (1, [])
    assert namespace.get("pvc/main-data")["status"]["phase"] == "Bound"
    assert namespace.get(store.reference)["status"]["url"] == f"http://main.{namespace.name}.svc:8740"


def test_eddyline_apply_and_kubectl_apply_take_the_same_file(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    example = EXAMPLES / "app-logs.yaml"
    command = ["eddyline", "apply", "--url=http://127.0.0.1:8740", f"--token={api.token}", "-f", "-"]
    namespace.kubectl("exec", "--stdin", store.deployment(SERVERS), "--", *command, stdin=example.read_text())
    api.append("app_logs", "checkout", [{"at": 0, "message": "first"}])
    spec = api.table("app_logs")["spec"]

    namespace.kubectl("apply", f"--filename={example}")

    assert namespace.wait_until_ready("stream/checkout")["status"]["nextOffset"] == 1
    assert api.table("app_logs")["spec"] == spec


def test_helm_test_passes(release: Release) -> None:
    assert "Succeeded" in release.helm("test", f"--timeout={STEP_SECONDS}s")


def test_request_without_a_token_is_refused(api: Connection) -> None:
    assert refusal(lambda: replace(api, token=None).query("SELECT 1")).code == "unauthenticated"


def test_tokens_come_and_go_without_a_restart(namespace: Namespace, store: Store, api: Connection) -> None:
    containers = store.server_containers()
    namespace.apply(table("shipped"), table("private"))
    namespace.wait_until_ready("table/shipped")
    namespace.wait_until_ready("table/private")
    shipper = replace(api, token=secrets.token_hex(16))
    namespace.put_secret("shipper", {"token": str(shipper.token)})

    own_secret = {"name": "shipper", "key": "token"}
    store.change(
        tokens=[
            {"name": "shipper", "secretRef": own_secret, "rights": "write", "tables": ["shipped"]},
            {"name": "analyst", "rights": "read"},
        ]
    )
    namespace.wait_for("secret/main-token-analyst", lambda secret: secret["data"]["token"], "to be generated")
    analyst = replace(api, token=namespace.secret("main-token-analyst", "token"))
    eventually(lambda: shipper.is_known() and analyst.is_known(), "the tokens to reach the pod")

    shipper.append("shipped", None, rows(2))
    assert analyst.count("shipped") == 2
    assert refusal(lambda: shipper.append("private", None, rows(1))).code == "forbidden"
    assert refusal(lambda: analyst.append("shipped", None, rows(1))).code == "forbidden"

    store.change(tokens=None)
    eventually(lambda: not shipper.is_known() and not analyst.is_known(), "the tokens to be revoked")

    store.change(tokens=[{"name": "analyst", "rights": "read"}])
    successor = replace(api, token=namespace.secret("main-token-analyst", "token"))
    eventually(successor.is_known, "the new token of that name to reach the pod")
    assert not analyst.is_known()
    store.change(tokens=None)
    assert store.server_containers() == containers


def test_encrypted_table_waits_for_its_key_and_needs_no_restart(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    containers = store.server_containers()
    namespace.apply(table("sealed", encryption={"key": "team-a"}))
    namespace.wait_for(
        "table/sealed",
        lambda item: any("team-a" in found["message"] for found in item["status"]["conditions"]),
        "to name the missing key",
    )

    namespace.put_secret("main-keys", {"team-a": base64.b64encode(secrets.token_bytes(32)).decode()})
    namespace.wait_until_ready("table/sealed")

    api.append("sealed", None, rows(2))
    assert api.count("sealed") == 2
    assert api.table("sealed")["spec"]["encryption"] == {"key": "team-a"}
    assert store.server_containers() == containers


def test_cluster_in_another_namespace_serves_over_tls_and_goes_with_that_namespace(tmp_path: Path) -> None:
    with new_namespace("tls") as elsewhere:
        entries = tls_secret(tmp_path, f"secure.{elsewhere.name}.svc")
        elsewhere.put_secret("certificate", entries)
        notes = table("notes", cluster="secure", deletionPolicy="Delete")
        elsewhere.apply(cluster("secure", tls={"secretName": "certificate"}), notes)
        elsewhere.wait_until_ready("table/notes")
        store = Store(elsewhere, "secure")
        api = store.connect(ssl.create_default_context(cadata=entries["ca.crt"]))

        api.append("notes", None, rows(2))

        assert api.count("notes") == 2
        assert elsewhere.get(store.reference)["status"]["url"] == f"https://secure.{elsewhere.name}.svc:8740"
        assert not replace(api, tls=None).answers()
        elsewhere.remove()


def tls_secret(directory: Path, host: str) -> dict[str, str]:
    def issue(name: str, *flags: str) -> None:
        command = [program("openssl"), "req", "-x509", "-config", "/dev/null", "-days", "1", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.crt", *flags]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    issue("ca", "-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=critical,keyCertSign")
    issue("tls", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", f"subjectAltName=DNS:{host}")
    return {name: (directory / name).read_text() for name in ["ca.crt", "tls.crt", "tls.key"]}
