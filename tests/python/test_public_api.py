"""The public surface changes only on purpose. Run this file to print today's list."""

import inspect
import re
import tempfile
from pathlib import Path

import checkpoints
import typer.main

import reasoning_core as rc
from reasoning_core import _cli, server, trl
from reasoning_core.server import _bodies, _fields, _tree_routes
from reasoning_core.server._anthropic.bodies import MessagesBody
from reasoning_core.server._responses.bodies import ResponsesBody

ROOT = Path(__file__).parents[2]


def arguments_of(name, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name == "self" or one.kind == one.VAR_KEYWORD:
            continue
        is_plain = isinstance(one.default, bool | int | float | str | None) and one.name != "prompt"
        default = "" if one.default is one.empty else f"={one.default!r}" if is_plain else "=..."
        yield f"{name}({'*' if one.kind == one.KEYWORD_ONLY else place}: {one.name}{default})"


def members_of(name, kind):
    # Only the engine makes these.
    made_by_engine = (
        rc.Node,
        rc.Tree,
        rc.Run,
        rc.Completion,
        rc.Delta,
        rc.ToolCallDelta,
        rc.Usage,
        rc.Stats,
        rc.Info,
    )
    if "__init__" in vars(kind) and kind not in (
        *made_by_engine,
        rc.search.Result,
        rc.search.Ending,
    ):
        yield from arguments_of(name, kind.__init__)
    for member in {*vars(kind), *getattr(kind, "__annotations__", ())}:
        if member[0] != "_":
            yield f"{name}.{member}"
            if (
                inspect.isfunction(value := vars(kind).get(member))
                and "self" in value.__code__.co_varnames
            ):
                yield from arguments_of(f"{name}.{member}", value)


def python_names():
    for prefix, module in {"rc": rc, "search": rc.search, "server": server, "trl": trl}.items():
        for name in module.__all__:
            value, name = getattr(module, name), f"{prefix}.{name}"
            yield name
            if inspect.isfunction(value):
                yield from arguments_of(name, value)
            elif isinstance(value, type) and value is not rc.search.Strategy:
                yield from members_of(name, value)


def flags_of(name, command):
    for parameter in command.params:
        yield f"{name} {parameter.opts[0]}"
        if parameter.default is not None:
            yield f"{name} {parameter.opts[0]}={parameter.default!r}"
        if parameter.envvar:
            yield f"{name} {parameter.opts[0]} from {parameter.envvar}"
    for below, inner in getattr(command, "commands", {}).items():
        yield from flags_of(f"{name} {below}", inner)


def routes(gen):
    for app in (server.create_app(gen), server.create_prefill_app(gen)):
        for route in app.routes:
            if not re.search("{action}|{_route", route.path):
                yield from (f"{method} {route.path}" for method in route.methods)
    bodies = {
        f"trees/ID/nodes/N/{name}": body for name, (body, _) in _tree_routes._NODE_ACTIONS.items()
    }
    bodies |= {"chat/completions": _bodies.Chat, "completions": _bodies.Text}
    bodies |= {"trees": _bodies.NewTree, "prefill": _bodies.Prefill}
    bodies |= {"responses": ResponsesBody, "messages": MessagesBody}
    for path, body in bodies.items():
        yield from (f"POST /v1/{path} {field}".strip() for field in ["", *body.model_fields])
    yield from (f"any body may have {field}" for field in _fields._HARMLESS)


def c_declarations():
    header = (ROOT / "include/reasoning_core/c_api.h").read_text()
    header = " ".join(re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL).split())
    yield from re.findall(r"RC_PUBLIC ([^;]*);", header)
    yield from re.findall(r"(typedef [^;{]*);", header)
    for name, fields in re.findall(r"struct (\w+) {(.*?); }", header):
        yield from (f"{name} {place}: {one.strip()}" for place, one in enumerate(fields.split(";")))
    for constants in re.findall(r"enum \w* ?{(.*?)}", header):
        for place, one in enumerate(map(str.strip, constants.split(","))):
            yield one if "=" in one else f"{one} = {place}"


def with_table_expanded(header):
    rows = re.findall(r"^  OPTION\((\w+), (\w+), ([^,]+),", header, re.MULTILINE)
    fields = "".join(f"{kind} {name} = {usual};" for kind, name, usual in rows)
    return header.replace("RC_SAMPLING_NUMBERS(RC_FIELD)", fields)


def cpp_declarations():
    """Each public member and constant, after the name of its type."""
    for path in sorted((ROOT / "include/reasoning_core").glob("*.h")):
        if path.name in ("c_api.h", "export.h"):
            continue
        header = with_table_expanded(path.read_text())
        header = re.sub(r"//.*|^#.*|RC_PUBLIC ", "", header, flags=re.MULTILINE)
        header = re.sub(r" { return [^}]*}|(?<=\))\s+: [^{;]*{}", ";", header)
        header = re.sub(r"^ private:.*?(?=^};)", "", header, flags=re.MULTILINE | re.DOTALL)
        yield from (" ".join(one.split()) for one in re.findall(r"^using [^;]*", header, re.M))
        for name, constants in re.findall(r"enum class (\w+)[^{]*{([^}]*)}", header):
            yield from (f"{name}::{one}" for one in re.findall(r"k\w+", constants))
        for name, body in re.findall(
            r"^(?:class|struct) (\w+)[^;{]*{(.*?)^};", header, re.M | re.S
        ):
            for member in body.replace("public:", "").split(";"):
                if member.strip(" \n}") and "RC_PRIVATE" not in member:
                    yield f"{name}:: {' '.join(member.split())}"


def variables():
    for path in [*ROOT.glob("csrc/**/*.cpp"), *ROOT.glob("python/**/*.py")]:
        yield from re.findall(r'"(REASONING_CORE_[A-Z_]+)"', path.read_text())


def surface(gen):
    flags = flags_of("reasoning-core", typer.main.get_command(_cli.app))
    return {
        *python_names(),
        *flags,
        *routes(gen),
        *c_declarations(),
        *cpp_declarations(),
        *variables(),
    }


def test_the_surface_is_the_listed_one(gen):
    listed = set((ROOT / "tests/fixtures/public_api.txt").read_text().splitlines())
    assert listed - surface(gen) == set(), "these have changed: say how in CHANGELOG.md"
    assert surface(gen) - listed == set(), "list these, or make them private"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny = checkpoints.save(checkpoints.random_model(), Path(folder))
        print(*sorted(surface(rc.Generator(tiny))), sep="\n")
