"""A form's fields, with what was typed into them and what is wrong with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from msgspec import Struct

from gpulane.errors import BadInput, GpulaneError
from gpulane.web.advice import FIELDS
from gpulane.web.rendering import sentence


class Field(Struct, frozen=True):
    """One input of a form. `name` is the API's for the value, so that its errors find the field."""

    name: str
    label: str
    hint: str = ""
    example: str = ""
    kind: Literal["line", "code", "number", "box", "file", "flag"] = "line"
    read: Callable[[str], object] = str
    default: str = ""


class Form:
    """Fields with their text. `errors` holds a message by field name, or under "" for the form."""

    def __init__(
        self, fields: Iterable[Field], typed: Mapping[str, str], name: str = "form"
    ) -> None:
        self.name = name
        self.fields = {field.name: field for field in fields}
        self.typed = {name: typed.get(name, field.default) for name, field in self.fields.items()}
        self.errors: dict[str, str] = {}

    def values(self) -> dict[str, object]:
        """The values of the fields that are filled in and have no error."""
        values = {}
        for name, text in self.typed.items():
            field = self.fields[name]
            if text.strip() and name not in self.errors:
                try:
                    values[name] = field.read(text if field.kind == "file" else text.strip())
                except BadInput as error:
                    self.reject(error, name)
        return values

    def reject(self, error: GpulaneError, otherwise: str = "") -> str:
        """Put the error beside the field that it names, else beside `otherwise`. Gives which."""
        origin, _, line = (error.where or "").partition(":")
        if origin in FIELDS:
            origin = FIELDS[origin][0]
        name = origin if origin in self.fields else otherwise
        message = error.message
        if origin and origin not in self.fields:
            message = f"{error.where}: {message}"
        elif line:
            message = f"Line {line}: {message}"
        self.errors.setdefault(name, told(message, error.fix))
        return name


def labels_among(values: Mapping[str, object]) -> dict[str, str]:
    """The label of each field of the forms that are among the values, or in a dict there."""
    labels: dict[str, str] = {}
    for value in values.values():
        for form in value.values() if isinstance(value, dict) else [value]:
            if isinstance(form, Form):
                labels |= {name: field.label for name, field in form.fields.items()}
    return labels


def told(message: str, fix: str | None) -> str:
    """A message and its fix as one text. After several lines, the fix has a line of its own."""
    return ("\n" if "\n" in message else " ").join(filter(None, (sentence(message), fix)))


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def assignments(text: str) -> dict[str, str]:
    """Read lines of NAME=VALUE."""
    found = {}
    for line in lines(text):
        name, equals, value = line.partition("=")
        if not equals:
            raise BadInput(f"'{line}' has no '='", fix="Write NAME=VALUE, one to a line.")
        if name.strip() in found:
            raise BadInput(f"'{name.strip()}' is given twice")
        found[name.strip()] = value
    return found
