"""The syntax of JDL, read as it was meant, with warnings where DIRAC would read it otherwise."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpulane.config import limits
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.formats.reader import Reading, brief

_TOKEN = re.compile(
    r"""\s+ | (?P<comment>(?:\#|//)[^\n]*|/\*.*?(?:\*/|\Z))
      | (?P<string>"(?:\\"(?![ \t]*[;,}\n])|[^"])*"?) | (?P<sign>[\[\]{}=;,])
      | (?P<bare>[^\s"\[\]{}=;,]+)""",
    re.VERBOSE | re.DOTALL,
)


class JdlToken(NamedTuple):
    """A string, a sign or a bare word. `kind` names its group in `_TOKEN`."""

    kind: str
    text: str
    line: int


class Attribute(NamedTuple):
    """One `Name = value` of a JDL file."""

    name: str
    values: tuple[str, ...]  # a list's items, or the one value
    is_list: bool
    spelling: str  # of the value, on one line
    where: str

    @property
    def text(self) -> str:
        return f"{self.name} = {self.spelling}"

    @property
    def given(self) -> Value:
        """The value as one text with its place, for parsing."""
        return Value(" ".join(self.values), self.where)

    @property
    def items(self) -> list[str]:
        """The value as a list. DIRAC splits a string at its commas too."""
        parts = self.values if self.is_list else self.values[0].split(",")
        return [part.strip() for part in parts if part.strip()]


def read_attributes(reading: Reading) -> dict[str, Attribute]:
    """The top level's attributes, by name. The last of a name counts."""
    tokens = _tokens(reading)
    if tokens and tokens[0].text == "[":
        if tokens[-1].text == ";":
            tokens.pop()
        if tokens[-1].text != "]":
            raise BadInput(
                "the [ that opens this file is not closed", where=reading.at(tokens[0].line)
            )
        tokens = tokens[1:-1]
    found: dict[str, Attribute] = {}
    position = 0
    while position < len(tokens):
        name = tokens[position]
        if name.text == ";":
            position += 1
            continue
        if not _starts_attribute(tokens, position):
            raise BadInput(
                f"expected Name = value, found '{brief(name.text)}'",
                where=reading.at(name.line),
                fix='Write each attribute as in: Executable = "run.sh";',
            )
        end = _end_of_value(reading, tokens, position)
        found[name.text] = _attribute(name.text, tokens[position + 2 : end], reading.at(name.line))
        position = end
    return found


def _tokens(reading: Reading) -> list[JdlToken]:
    """The file's tokens without its comments, with warnings of what DIRAC would misread."""
    tokens: list[JdlToken] = []
    content, line = reading.text.content, 1
    for found in _TOKEN.finditer(content):
        kind, text = found.lastgroup, found[0]
        if kind == "comment" and (text[0] != "#" or (tokens and tokens[-1].line == line)):
            reading.warn(
                reading.at(line),
                "DIRAC joins this comment to the next attribute's name: it knows only whole "
                "lines that start with #",
            )
        elif kind == "string" and (len(text) < 2 or text[-1] != '"'):
            raise BadInput('a " quote is not closed', where=reading.at(line))
        elif kind and kind != "comment":
            if kind == "string" and (sign := re.search(r'[;\[]|\\"', text)):
                reading.warn(reading.at(line), f"DIRAC misreads a string that holds {sign[0]}")
            tokens.append(JdlToken(kind, text, line))
        line += text.count("\n")
    return tokens


def _starts_attribute(tokens: list[JdlToken], position: int) -> bool:
    """Whether `Name =` stands here, and not a comparison with ==."""
    name, *signs = tokens[position : position + 3]
    texts = [sign.text for sign in signs]
    is_name = re.fullmatch(r"[A-Za-z_][\w.-]*", name.text)
    return bool(is_name) and texts[:1] == ["="] and texts[1:] != ["="]


def _end_of_value(reading: Reading, tokens: list[JdlToken], start: int) -> int:
    """The position after the value of the attribute that starts at `start`."""
    name = tokens[start]
    closers: list[str] = []
    for position in range(start + 2, len(tokens)):
        token = tokens[position]
        if not closers and token.text == ";":
            return position
        is_new_line = token.line > tokens[position - 1].line
        if not closers and is_new_line and _starts_attribute(tokens, position):
            message = f"{name.text} has no ; at its end, so DIRAC would lose {token.text}"
            reading.warn(reading.at(name.line), message)
            return position
        if token.text in ("[", "{"):
            closers.append("]" if token.text == "[" else "}")
        elif token.text in ("]", "}") and (not closers or closers.pop() != token.text):
            raise BadInput(f"this {token.text} closes nothing", where=reading.at(token.line))
        if len(closers) > limits.NESTING:
            message = f"nested deeper than the limit of {limits.NESTING} levels"
            raise BadInput(message, where=reading.at(token.line))
    if closers:
        raise BadInput(f"{name.text} lacks a closing {closers[-1]}", where=reading.at(name.line))
    return len(tokens)


def _attribute(name: str, tokens: list[JdlToken], where: str) -> Attribute:
    """Make an attribute from the tokens of its value."""
    if not tokens:
        raise BadInput(f"{name} has no value", where=where)
    spelling = "".join(map(_spaced, tokens, [*tokens[1:], None])).strip()
    if tokens[0].text != "{":
        return Attribute(name, (_content(tokens),), False, spelling, where)
    items: list[list[JdlToken]] = [[]]
    level = 0
    for token in tokens[1:-1]:
        if token.text in ("{", "}"):
            level += 1 if token.text == "{" else -1
        if token.text == "," and not level:
            items.append([])
        else:
            items[-1].append(token)
    return Attribute(name, tuple(_content(item) for item in items if item), True, spelling, where)


def _spaced(token: JdlToken, following: JdlToken | None) -> str:
    """A token's text for a value that is spelt on one line."""
    text = token.text.replace("\n", "")
    is_between_words = following and token.kind == following.kind == "bare"
    return f"{text} " if text in (",", ";") or is_between_words else text


def _content(tokens: list[JdlToken]) -> str:
    """A value without its quotes. A list inside a list gives its items, between commas."""
    parts = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.kind == "string":
            parts.append(token.text[1:-1].replace("\n", "").replace('\\"', '"'))
        elif token.text not in ("{", "}"):
            parts.append(
                f" {token.text}" if before and before.kind == token.kind == "bare" else token.text
            )
    return "".join(parts)
