"""Options that are declared once, with their help, and checked by pydantic."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

T = TypeVar("T")
_PLAINLY = {"int_type": "a whole number", "float_type": "a number", "bool_type": "true or false"}


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


# Strict, or pydantic would take true for the number 1.
Flag = Annotated[bool, Field(strict=True)]
Whole = Annotated[int, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=1)]
Number = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(strict=True, gt=0, lt=1)]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]  # Hydra reads a class named 2 as a number
OneOrMore = Annotated[Sequence[T], BeforeValidator(as_list)]


def setting(default: Any, help: str | None, *, facts: Sequence[str] = (), **limits: Any) -> Any:
    """One option. A callable `default` is a factory, and an option without `help` is not offered to users.

    Among the `facts`, `incidental` marks an option that cannot change a result, and `text` one that the command line
    takes letter for letter.
    """
    value = {"default_factory" if callable(default) else "default": default}
    return Field(**value, description=help, json_schema_extra={"facts": list(facts)}, **limits)


def _hint(word: object, choices: Iterable[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(str(word), list(choices), n=1))


def _explain(error: ValidationError, prefix: str, owner: Any) -> str:
    problems = error.errors()
    first = problems[0]
    if first["type"] == "value_error":  # one of our own messages
        return str(first["ctx"]["error"])
    # Pydantic also names places in a list, and the members of a union.
    names = [part for part in first["loc"] if isinstance(part, str) and not re.search(r"\W|^(str|int)$", part)]
    key = prefix + ".".join(names)
    if first["type"] == "unexpected_keyword_argument":
        for name in names[:-1]:
            owner = getattr(getattr(owner, "__pydantic_fields__", {}).get(name), "annotation", None)
        hint = _hint(names[-1], getattr(owner, "__pydantic_fields__", ()))
        return f"There is no option {key}.{hint or ' See the options with --help.'}"
    if first["type"] == "dataclass_type":
        return f"{key} is a group of options. Set them one by one, as in {key}.NAME=VALUE."
    wanted = dict.fromkeys(
        _PLAINLY.get(problem["type"]) or re.sub(r"^\w+ should (be )?", "", problem["msg"])
        for problem in problems
        if problem["input"] is first["input"]
    )
    choices = re.findall(r"'([^']*)'", first.get("ctx", {}).get("expected", ""))
    return f"{key} must be {' or '.join(wanted)}, not {first['input']!r}.{_hint(first['input'], choices)}"


@dataclass_transform(kw_only_default=True, frozen_default=True)
def options(prefix: str = "") -> Callable[[type[T]], type[T]]:
    """A frozen dataclass that refuses a wrong value in one line. `prefix` is its place on the command line."""

    def decorate(cls: type[T]) -> type[T]:
        checked: Any = dataclass(cls, frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
        validate = checked.__init__

        @wraps(validate)
        def initialise(self: T, **values: Any) -> None:
            try:
                validate(self, **values)
            except ValidationError as error:
                raise ValueError(_explain(error, prefix, checked)) from None

        checked.__init__ = initialise
        return checked

    return decorate


def is_options(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and hasattr(value, "__pydantic_fields__")
