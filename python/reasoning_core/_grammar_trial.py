"""Compiles one grammar on trial, in a process of its own, where its time and memory have limits.

Nothing can interrupt llguidance while it compiles, and a short pattern can keep it busy for hours.

The script's arguments are the path of llguidance's library, the time limit in seconds and the
memory limit in bytes. It reads a grammar from standard input, and prints a JSON object. That object
has either "error", or "bytes" and "grammar", which is the input without the keywords that lenient
schemas had to give up. The script imports nothing from this package, and little else, so that it
starts quickly.
"""

import importlib.machinery
import json
import mmap
import re
import resource
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator

Schema = dict[str, object]
# A check takes a grammar, and returns its error message, which is empty for a valid grammar.
Check = Callable[[str], str]

_JSON_RULE = re.compile(r"^(\w+: %json )(\{.*\})$", re.MULTILINE)
_GBNF_RULE = re.compile(r'^(\w+: )%gbnf (".*")$', re.MULTILINE)
_HAS_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HAS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf")
# These keywords cannot be checked apart from the rest of the schema.
_NEEDS_THE_REST = ("$ref", "oneOf")
# llguidance recurses along chains of references, with no limit but the stack.
_LEAST_STACK, _STACK_FOR_EACH_BYTE = 2**23, 2048


def _subschemas(schema: object, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """Yields the schema and every schema within it, each after its JSON pointer."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _subschemas(item, f"{place}/{index}")
    if not isinstance(schema, dict):
        return
    yield place, schema
    for keyword, value in schema.items():
        if keyword in _HAS_SCHEMAS_BY_NAME and isinstance(value, dict):
            for name, item in value.items():
                escaped = name.replace("~", "~0").replace("/", "~1")
                yield from _subschemas(item, f"{place}/{keyword}/{escaped}")
        elif keyword in (*_HAS_SCHEMAS, "oneOf"):
            yield from _subschemas(value, f"{place}/{keyword}")


def _fault_of(schema: Schema, check: Check) -> str:
    """Returns why llguidance refuses the schema, or an empty string if it accepts it.

    An unsatisfiable schema counts as accepted, since the schema around it may not need that part.
    """
    fault = check(f"start: %json {json.dumps(schema)}")
    return "" if "Unsatisfiable" in fault else fault.rpartition("JSON schema: ")[2]


def _faulty_keywords(schema: Schema, check: Check) -> Iterator[tuple[str, str]]:
    """Yields each keyword at this level of the schema that cannot be enforced, with the reason.

    Each keyword is tried together with the accepted keywords before it.
    """
    own = {
        keyword: dict.fromkeys(value, True)
        if keyword in _HAS_SCHEMAS_BY_NAME and isinstance(value, dict)
        else value
        for keyword, value in schema.items()
        if keyword not in (*_HAS_SCHEMAS, *_NEEDS_THE_REST, "x-guidance")
    }
    if not _fault_of(own, check):
        return
    sound: Schema = {}
    for keyword in sorted(own, key=lambda name: name not in ("type", "properties", "required")):
        if fault := _fault_of(sound | {keyword: own[keyword]}, check):
            yield keyword, fault
        else:
            sound[keyword] = own[keyword]


def _faulty_one_of(root: Schema, check: Check) -> Iterator[tuple[str, str]]:
    """Yields the JSON pointer of each oneOf whose branches may overlap, with the reason."""
    shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
    for place, schema in reversed(list(_subschemas(root))):
        if "oneOf" in schema and "oneOf" in _fault_of(schema | shared, check):
            yield place, "its branches may overlap. Use anyOf"


def _without_unenforceable(root: Schema, check: Check) -> Schema:
    """Removes what cannot be enforced from a lenient schema, or raises for a strict schema."""
    settings = root.get("x-guidance")
    is_lenient = isinstance(settings, dict) and settings.get("lenient")

    def refuse(keyword: str, place: str, reason: str) -> None:
        name = root.get("$comment", "the schema")
        raise ValueError(f'"{keyword}" at {place[:200]} in {name}: {reason}')

    for place, schema in list(_subschemas(root)):
        for keyword, reason in _faulty_keywords(schema, check):
            if not is_lenient or keyword == "type":  # A wrong type is a mistake in any schema.
                refuse(keyword, place, reason)
            del schema[keyword]
            # The keys that it matched would count as additional properties once it is gone.
            if keyword == "patternProperties":
                schema.pop("additionalProperties", None)
    for place, reason in () if is_lenient else _faulty_one_of(root, check):
        refuse("oneOf", place, reason)
    return root


def _as_lark(gbnf: str, library: types.ModuleType) -> str:
    import runpy  # It is imported here, since few grammars need it.

    folder = str(library.__file__).rpartition("/")[0]
    translate = runpy.run_path(f"{folder}/gbnf_to_lark.py")["gbnf_to_lark"]
    try:
        return f"%lark {{\n{translate(gbnf)}\n}}"
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb") as sizes:  # noqa: PTH123, since pathlib is slow to import.
        _, resident, from_files, *_ = map(int, sizes.read().split())
    return (resident - from_files) * mmap.PAGESIZE


def _compile(grammar: str, library: types.ModuleType) -> dict[str, object]:
    """Compiles the grammar, and returns the JSON object that the script prints."""

    def check(text: str) -> str:
        # llguidance's message quotes the grammar after the cause, and only the cause is kept.
        fault: str = library.LLMatcher.validate_grammar(text)
        return " ".join(re.split(r"\n +\d+ \| ", fault)[0].split())

    def fit(rule: re.Match[str]) -> str:
        is_sound = not check(f"start: %json {rule[2]}")
        return (
            rule[0]
            if is_sound
            else rule[1] + json.dumps(_without_unenforceable(json.loads(rule[2]), check))
        )

    tokenizer = library.LLTokenizer("byte")
    # This first matcher makes the library's one-time allocations, so they are not counted.
    library.LLMatcher(tokenizer, 'start: %json {"pattern": "a"}')
    before = _resident_bytes()
    try:
        grammar = _GBNF_RULE.sub(
            lambda rule: rule[1] + _as_lark(json.loads(rule[2]), library), grammar
        )
        if check(grammar) and (fault := check(grammar := _JSON_RULE.sub(fit, grammar))):
            return {"error": fault}
    except (ValueError, RecursionError) as error:
        return {"error": str(error)}
    _matcher = library.LLMatcher(tokenizer, grammar, log_level=0)
    return {"grammar": grammar, "bytes": _resident_bytes() - before}


def main(path: str, seconds: str, most_bytes: str) -> None:
    loader = importlib.machinery.ExtensionFileLoader("_lib", path)
    library = loader.create_module(importlib.machinery.ModuleSpec("_lib", loader, origin=path))
    loader.exec_module(library)
    library.__file__ = path
    grammar = sys.stdin.buffer.read().decode()
    stack = _LEAST_STACK + _STACK_FOR_EACH_BYTE * len(grammar)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY or hard > stack + int(most_bytes):
        resource.setrlimit(resource.RLIMIT_DATA, (stack + int(most_bytes), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The timer counts processor time, so that a busy machine gives the same verdict as an idle one.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, float(seconds))
    threading.stack_size(stack)
    threading.Thread(target=lambda: print(json.dumps(_compile(grammar, library)))).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
