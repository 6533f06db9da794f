"""The crates and their files depend on each other in one direction, as docs/architecture.md draws them."""

import graphlib
import re
import tomllib
from pathlib import Path

import pytest

NODE = Path(__file__).parents[2] / "node"
# A crate may use only those before it.
LAYERS = (
    *("api", "memory", "catalog", "storage", "formats", "cluster", "table"),
    *("ingest", "compaction", "query", "service", "server"),
)
PROTOCOL_CRATES = {"axum", "clap", "http", "hyper", "hyper-util", "reqwest", "tonic", "tower", "pgwire"}

# A Rust path, such as ("crate", "store", "Store").
Names = tuple[str, ...]


def dependencies(crate: str) -> set[str]:
    return set(tomllib.loads((NODE / crate / "Cargo.toml").read_text())["dependencies"])


def ours(crate: str) -> set[str]:
    return {name.removeprefix("eddyline-") for name in dependencies(crate) if name.startswith("eddyline")}


def test_each_crate_uses_only_the_layers_below_it() -> None:
    assert {manifest.parent.name for manifest in NODE.glob("*/Cargo.toml")} == set(LAYERS)
    for position, crate in enumerate(LAYERS):
        assert ours(crate) <= set(LAYERS[:position]), crate


def test_queries_and_compaction_do_not_depend_on_ingest() -> None:
    assert [crate for crate in LAYERS if "ingest" in ours(crate)] == ["service"]


def test_the_server_reaches_the_node_only_through_the_service() -> None:
    assert ours("server") == {"api", "memory", "formats", "service"}


def test_the_service_knows_no_protocol() -> None:
    assert not dependencies("service") & PROTOCOL_CRATES


def expand(tree: str) -> list[Names]:
    """`a::{b, c::{d, e}}` gives the paths a::b, a::c::d and a::c::e."""
    prefix, brace, rest = tree.strip().partition("{")
    if not brace:
        return [tuple(prefix.split(" as ")[0].removesuffix("::self").split("::"))] if prefix else []
    branches, depth = [""], 0
    for character in rest[:-1]:
        depth += (character == "{") - (character == "}")
        if character == "," and depth == 0:
            branches.append("")
        else:
            branches[-1] += character
    return [path for branch in branches if branch.strip() for path in expand(prefix + branch.strip())]


class Modules:
    """The files of one crate, by module path, without their tests and comments."""

    def __init__(self, source: Path) -> None:
        self.code = {}
        for file in source.rglob("*.rs"):
            module = tuple(
                part for part in file.relative_to(source).with_suffix("").parts if part not in ("lib", "main")
            )
            if "tests" not in module:
                self.code[module] = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])

    def imports(self, module: Names) -> list[Names]:
        return [path for tree in re.findall(r"\buse ([^;]+);", self.code[module]) for path in expand(tree)]

    def definer(self, module: Names, path: Names) -> Names:
        """Returns the module that defines the item which `path` names inside `module`. It follows re-exports."""
        for name in path:
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in self.code:
                module = (*module, name)
            else:
                source = next(
                    (used for used in self.imports(module) if used[-1] == name and self.is_ours(module, used)), None
                )
                return self.definer(module, source) if source else module
        return module

    def is_ours(self, module: Names, path: Names) -> bool:
        return path[0] in ("crate", "super") or (*module, path[0]) in self.code

    def graph(self) -> dict[Names, set[Names]]:
        """For each file, the files that it uses, apart from its own parents and children."""
        graph = {}
        for module, code in self.code.items():
            inline = [tuple(path.split("::")) for path in re.findall(r"\b(?:crate|super)(?:::\w+)+(?![:\w])", code)]
            used = {self.definer(module, path) for path in self.imports(module) + inline if self.is_ours(module, path)}
            graph[module] = {other for other in used if other[: len(module)] != module[: len(other)]}
        return graph


@pytest.mark.parametrize("crate", LAYERS)
def test_no_files_import_each_other_in_a_circle(crate: str) -> None:
    graph = Modules(NODE / crate / "src").graph()
    assert len(graph) > 1
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_through_a_re_export_is_found(tmp_path: Path) -> None:
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\npub use b::{Other, B};\n")
    (tmp_path / "a.rs").write_text("use crate::B;\n")
    (tmp_path / "b.rs").write_text("fn f() { super::a::g() }\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(Modules(tmp_path).graph()).prepare()
