"""A MinIO server, and buckets on it."""

import hashlib
import hmac
import subprocess
import time
import uuid
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, quote, urlencode
from xml.etree import ElementTree

from harness.environment import child_environment
from harness.exchange import NO_REPLY, Reply, Request, exchange
from harness.services import Service, program

ACCESS_KEY = "eddyline"
SECRET_KEY = "only-for-tests"
REGION = "us-east-1"
# Nodes are given this folder of a bucket as their store.
PREFIX = "cluster"
MAX_LIST_PAGES = 100


def aws_environment(endpoint: str) -> dict[str, str]:
    """Returns a node's variables for MinIO. They set keys and an endpoint, so no cloud or metadata service is asked."""
    return {
        "AWS_ENDPOINT": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
    }


class Minio(Service):
    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def create_bucket(self) -> "Bucket":
        name = f"bucket-{uuid.uuid4().hex}"
        self.call(Request("PUT", f"/{name}"))
        return Bucket(self, name)

    def send(self, request: Request) -> Reply:
        """Signs the request and sends it.

        Any old signature is replaced, so a proxy is free to change a node's request.
        """
        return exchange(self.url, _signed(request, f"127.0.0.1:{self.port}"))

    def call(self, request: Request) -> bytes:
        reply = self.send(request)
        assert reply.status < 300, f"{request} got {reply}"
        return reply.body

    def _spawn(self, log: int) -> subprocess.Popen[bytes]:
        environment = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self._directory),
        }
        command = [program("minio"), "server", "--address", f"127.0.0.1:{self.port}", str(self._directory / "data")]
        return subprocess.Popen(
            command, env=child_environment(environment), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

    def _answers(self) -> bool:
        try:
            return self.send(Request("GET", "/")).status == 200
        except NO_REPLY:
            return False


@dataclass(frozen=True)
class Bucket:
    """A MinIO bucket. Its methods take and return object names relative to `url`."""

    minio: Minio
    name: str

    @property
    def url(self) -> str:
        return f"s3://{self.name}/{PREFIX}"

    def objects(self, folder: str = "") -> dict[str, str]:
        """Each object's name and ETag."""
        objects: dict[str, str] = {}
        query = {"list-type": "2", "prefix": f"{PREFIX}/{folder}"}
        for _ in range(MAX_LIST_PAGES):
            page = ElementTree.fromstring(self.minio.call(Request("GET", f"/{self.name}?{urlencode(query)}")))
            for item in page.iterfind("{*}Contents"):
                objects[item.findtext("{*}Key", "").removeprefix(f"{PREFIX}/")] = item.findtext("{*}ETag", "")
            if not (token := page.findtext("{*}NextContinuationToken")):
                return objects
            query["continuation-token"] = token
        raise AssertionError(f"{self.url} has more than {len(objects)} objects")

    def read(self, name: str) -> bytes:
        return self.minio.call(Request("GET", quote(f"/{self.name}/{PREFIX}/{name}")))

    def write(self, name: str, content: bytes) -> None:
        self.minio.call(Request("PUT", quote(f"/{self.name}/{PREFIX}/{name}"), body=content))


def _signed(request: Request, host: str) -> Request:
    """Signs the request with AWS Signature Version 4. An SDK is avoided, as it may contact a cloud metadata service."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = [now[:8], REGION, "s3", "aws4_request"]
    body_hash = hashlib.sha256(request.body).hexdigest()
    headers = {**request.headers, "host": host, "x-amz-date": now, "x-amz-content-sha256": body_hash}
    names = sorted(name for name in headers if name == "host" or name.startswith("x-amz-"))

    path, _, query = request.target.partition("?")
    sorted_query = urlencode(sorted(parse_qsl(query, keep_blank_values=True)), quote_via=quote)
    header_lines = [f"{name}:{headers[name]}" for name in names]
    canonical = "\n".join([request.method, path, sorted_query, *header_lines, "", ";".join(names), body_hash])
    statement = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(canonical.encode()).hexdigest()])

    digest = f"AWS4{SECRET_KEY}".encode()
    for part in [*scope, statement]:
        digest = hmac.digest(digest, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{'/'.join(scope)}, "
        f"SignedHeaders={';'.join(names)}, Signature={digest.hex()}"
    )
    return replace(request, headers=headers)
