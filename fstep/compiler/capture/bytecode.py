"""The variables and attributes that each line of a function names, from its bytecode."""

import dis
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_BY_NAME = {"getattr", "hasattr", "__getattribute__"}
_ALL_AT_ONCE = {"vars", "asdict", "astuple", "attrgetter"}
_COPIERS = {"copy", "deepcopy", "dataclasses", "replace"}
_WRITERS = {"append", "clear", "extend", "insert", "setdefault", "update"}
_MAKES_A_STRING = ("FORMAT_", "BUILD_STRING")

Scope = Literal["local", "cell", "global", "import"]


@dataclass(frozen=True)
class Item:
    """A subscript with a constant, among the attributes' names in a path."""

    key: Any


@dataclass
class Path:
    """An expression such as `self.config["rate"]`: a variable, and the steps taken from it.

    Attributes:
        is_store: Whether the last step, or the variable if there is none, is assigned to.
    """

    scope: Scope
    variable: str
    steps: list[str | Item] = field(default_factory=list)
    is_store: bool = False


@dataclass
class Line:
    """What one line of code names.

    Attributes:
        attributes: Those that it reads from something other than a path, such as a call's result.
        strings: Its string constants.
        names: Those, and the names of all its variables and attributes.
        reads_by_name: Whether it has a `getattr` or the like.
        reads_all: Whether it may read any attribute, as `vars` does.
        writes: Whether it puts something into a container, or empties one.
        tests_for_none: Whether it has an `is None` or an `is not None`.
    """

    paths: list[Path] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    reads_by_name: bool = False
    reads_all: bool = False
    writes: bool = False
    tests_for_none: bool = False


def lines_of(code: CodeType) -> dict[int | None, Line]:
    """Each line of a function by its number."""
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    lines: dict[int | None, Line] = defaultdict(Line)
    by_line = defaultdict(list)
    path: Path | None = None
    imported = ""
    for position, this in enumerate(instructions):
        number = this.positions.lineno if this.positions else None
        line, path = lines[number], None if this.is_jump_target else path
        following = instructions[position + 1 : position + 3]
        by_line[number].append(this)
        if (started := _path_from(this)) is not None:
            line.paths.append(started)
            path = None if started.is_store else started
        elif this.opname == "IMPORT_NAME":
            imported, path = this.argval, None
        elif this.opname == "IMPORT_FROM":
            line.paths.append(Path("import", imported, [this.argval]))
        elif path and this.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            path.steps.append(this.argval)
            path.is_store = this.opname == "STORE_ATTR"
            path = None if path.is_store else path
        elif path and this.opname == "LOAD_CONST" and _is_subscript(following[0]):
            path.steps.append(Item(this.argval))
        elif path and this.opname == "LOAD_CONST" and _ends_get(path, following):
            path.steps[-1], path = Item(this.argval), None
        elif _is_subscript(this) and instructions[position - 1].opname == "LOAD_CONST":
            continue
        elif (this.opname, this.arg) != ("COPY", 1):  # As in `self.count += 1`.
            if _loads_data(this):
                line.attributes.add(this.argval)
            path = None
    for number, line in lines.items():
        _summarize(line, by_line[number])
    return dict(lines)


def _summarize(line: Line, instructions: Sequence[dis.Instruction]) -> None:
    names = line.names = {i.argval for i in instructions if isinstance(i.argval, str)}
    operations = {i.opname for i in instructions}
    line.strings = {i.argval for i in instructions if i.opname == "LOAD_CONST"} & names
    line.reads_by_name = not names.isdisjoint(_BY_NAME)
    makes_a_name = "format" in names or any(
        i.opname.startswith(_MAKES_A_STRING) or i.argrepr in ("+", "%") for i in instructions
    )
    line.reads_all = (
        (line.reads_by_name and makes_a_name)
        or not names.isdisjoint(_ALL_AT_ONCE)
        or any(path.scope == "global" and path.variable in _COPIERS for path in line.paths)
        or "MATCH_CLASS" in operations
    )
    line.writes = "STORE_SUBSCR" in operations or not names.isdisjoint(_WRITERS)
    line.tests_for_none = any(name == "IS_OP" or name.endswith("_NONE") for name in operations)


def _ends_get(path: Path, following: Sequence[dis.Instruction]) -> bool:
    """Whether the constant at hand is the key of a `.get(key)` or a `.get(key, default)`."""
    names = [instruction.opname for instruction in following]
    call = names[-1] if names[0].startswith("LOAD_") else names[0]
    return path.steps[-1:] == ["get"] and call in ("PRECALL", "CALL")


def _path_from(instruction: dis.Instruction) -> Path | None:
    name, value = instruction.opname, instruction.argval
    if "LOAD_FAST" in name:  # Python 3.13 loads two variables with one instruction.
        return Path("local", value[-1] if isinstance(value, tuple) else value)
    if name in ("LOAD_DEREF", "STORE_DEREF"):
        return Path("cell", value, is_store=name.startswith("STORE"))
    if name in ("LOAD_GLOBAL", "STORE_GLOBAL"):
        return Path("global", value, is_store=name.startswith("STORE"))
    return None


def _is_subscript(instruction: dis.Instruction) -> bool:
    is_subscript = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
    return is_subscript and not instruction.is_jump_target


def _loads_data(instruction: dis.Instruction) -> bool:
    """Whether it loads an attribute that is not called at once, as most of a tensor's are."""
    is_method = instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
    return instruction.opname in _ATTRIBUTE_LOADS and not is_method
