"""usage: import_cycles.py CRATE...

Fails if source files of one of these crates import each other in a circle, or if the engine's executor
imports its supervisor. Tests are left out.
"""

import graphlib
import pathlib
import re
import sys

Module = tuple[str, ...]


def paths(tree: str) -> list[str]:
    """The paths of a `use` tree, such as `a::{b, c::{d, e}}`."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if group is None:
        return [path for path in tree.split(",") if path]
    expanded = ",".join(group[1] + item for item in group[2].split(",") if item)
    return paths(tree[: group.start()] + expanded + tree[group.end() :])


def target(path: str, importer: Module, modules: dict[Module, str]) -> Module:
    """The file that `path` reaches. A path into another crate gives the importer itself."""
    module = importer
    for name in path.split("::"):
        if name == "crate":
            module = ()
        elif name == "super":
            module = module[:-1]
        elif (*module, name) in modules:
            module = (*module, name)
        else:
            break
    return module


def imports(crate: str) -> dict[Module, set[Module]]:
    root, modules = pathlib.Path(crate, "src"), {}
    for file in root.rglob("*.rs"):
        module = tuple(
            part
            for part in file.relative_to(root).with_suffix("").parts
            if part not in ("mod", "lib")
        )
        if "tests" not in module:
            modules[module] = re.sub(
                r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            )
    graph = {}
    for module, source in modules.items():
        trees = [
            re.sub(r" as \w+|\s", "", tree)
            for tree in re.findall(r"\buse ([^;]*);", source)
        ]
        inline = re.findall(
            r"(?<!in )\b(?:crate|super)(?:::\w+)+", re.sub(r"\buse [^;]*;", "", source)
        )
        graph[module] = {
            target(path, module, modules) for path in paths(",".join(trees + inline))
        } - {module}
    return graph


def check(crate: str) -> None:
    graph = imports(crate)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = " <- ".join("::".join(("crate", *module)) for module in error.args[1])
        sys.exit(f"{crate} has an import cycle: {circle}")
    for module, imported in graph.items():
        if module[:1] == ("exec",) and any(
            other[:1] == ("supervise",) for other in imported
        ):
            sys.exit(f"{'::'.join(module)} imports the supervisor")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check(name)
