"""Find the placeholders in shell text, and turn each into a variable that is read as data.

No value is ever written into the text, so text that is misread here can't make a value run.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Literal

from msgspec import Struct

from gpulane.job import shell_uses
from gpulane.job.model import PLACEHOLDER
from gpulane.job.shell_uses import ARGUMENTS, EXPANSION, HOLE, INPUT, Limit

_Quoting = Literal["none", "double", "here"]

# How a variable is spelt in each kind of place.
_BARE, _QUOTED, _SINGLE, _ESCAPES = '"${%s}"', "${%s}", "'\"${%s}\"'", "'\"${%s}\"$'"
_ORDINARY = re.compile(r"[\w.,=+@%*?~!^-]+|.", re.DOTALL)
_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECTION = re.compile(r"[0-9]*(<<<|<<-?|&>>?|[<>](?!\()[>&|]?)[ \t]*")
_SEPARATOR = re.compile(r"\|\||&&|\|&?|[;&\n)]")
_VARIABLE = re.compile(r"\w+|[@*]")
_NAME = re.compile(r"[A-Za-z_]\w*")
_FUNCTION = re.compile(r"(?<![\w-])(?:function\s+([\w-]+)|([\w-]+)\s*\(\s*\))")
_PARAMETER = re.compile(r"[#!]?(?:\w+|[-@*#?$!])?")
_BRACE_RANGE = re.compile(rf"\{{[-\w{HOLE}]+\.\.[-\w.{HOLE}]+\}}")
_BACKQUOTED = re.compile(r"(?:\\.|[^`\\])*", re.DOTALL)
_OPENERS = ("{", "if", "for", "select", "while", "until", "case")
_CLOSERS = ("}", "fi", "done", "esac")
_BEFORE_COMMAND = ("{", "!", "if", "then", "elif", "else", "while", "until", "do", "time")
_IN_BACKQUOTES = Limit(None, "within `...` that holds a backslash", "Write $(...) instead.")
_END_MARK = Limit(
    None, "in the end mark of a here-document, or under an odd one", "Use EOF as the mark."
)
_TOO_DEEP = Limit(None, "in text that is nested too deeply", 'Write "$NAME" instead.')


class Hole(Struct):
    """A placeholder in shell text, and the limits on the values that are safe there."""

    name: str
    start: int
    end: int
    spelling: str  # of a variable in its place, with %s for the name
    depth: int  # of the command substitutions around it
    limits: list[Limit] = []


class _HereDocument(Struct):
    """One whose text is read after its line. Its placeholders get its `limits`."""

    mark: str
    start: int  # of the mark
    end: int
    strips_tabs: bool
    within: list[_Find] = []  # once it has been read
    limits: list[Limit] = []


class _Reference(Struct):
    """A use of a variable. The placeholders that were assigned to it get its `limits`."""

    name: str
    depth: int
    limits: list[Limit] = []


_Find = Hole | _HereDocument | _Reference


class _ShellWord(Struct):
    text: str  # without quotes, and with HOLE and EXPANSION in it
    source: str
    within: list[_Find]


def holes_in(text: str, names: Container[str]) -> list[Hole]:
    """The placeholders of these names, but for those in comments or behind a bare backslash."""
    return _TextReader(text, names).holes


def expanded(text: str, names: Container[str], variable: Callable[[str], str]) -> str:
    """The text with each of those placeholders reading the variable that is named for it."""
    reader = _TextReader(text, names)
    edits = [(hole.start, hole.end, hole.spelling % variable(hole.name)) for hole in reader.holes]
    parts, done = [], 0
    for start, end, replacement in sorted([*edits, *reader.edits]):
        parts += [text[done:start], replacement]
        done = end
    return "".join([*parts, text[done:]])


class _TextReader:
    """Reads as much of the grammar of sh and bash as tells how each placeholder is quoted."""

    def __init__(self, text: str, names: Container[str]) -> None:
        self._text, self._names = text, names
        self._at, self._end, self._depth = 0, len(text), 0
        self._found: list[_Find] = []
        # What each variable may hold, by its name, and whether that went through a command.
        self._assigned: dict[str, list[tuple[_Find, bool]]] = defaultdict(list)
        self._functions = {first or second for first, second in _FUNCTION.findall(text)}
        self._piped: list[_Find] = []  # what may reach any command's input
        self._read: set[str] = set()  # the variables that are read from an input
        self._written: dict[str, list[_Find]] = defaultdict(list)  # by the file's name
        self._awaited: list[_HereDocument] = []
        self._test: list[_ShellWord] | None = None  # the words since an open [[
        self.edits: list[tuple[int, int, str]] = []  # further changes: start, end and new text
        try:
            self._commands(is_nested=False)
        except RecursionError:
            known = (each for each in PLACEHOLDER.finditer(text) if each[1] in names)
            self._found = [Hole(each[1], *each.span(), _BARE, 0, [_TOO_DEEP]) for each in known]
        self._follow_variables()
        self.holes = [each for each in self._found if isinstance(each, Hole)]

    def _follow_variables(self) -> None:
        """Limit a placeholder as the variables are that hold it, as in x={{v}}; eval "$x"."""
        references = [each for each in self._found if isinstance(each, _Reference)]
        followed = (shell_uses.CODE, shell_uses.ARITHMETIC, shell_uses.VARIABLE_NAME)
        ahead = [(e.name, limit) for e in references for limit in e.limits if limit in followed]
        ahead += shell_uses.EVALUATED.items()
        for name in self._read:
            self._assigned[name] += [(each, True) for each in self._piped]
        seen = set()
        while ahead:
            name, limit = use = ahead.pop()
            for each, is_indirect in self._assigned[name] if use not in seen else ():
                each.limits.append(shell_uses.CODE if is_indirect else limit)
                ahead += [(each.name, each.limits[-1])] if isinstance(each, _Reference) else []
            seen.add(use)

    def _assign(self, name: str, finds: Iterable[_Find]) -> None:
        self._assigned[name] += [(each, self._is_indirect(each)) for each in finds]

    def _is_indirect(self, find: _Find) -> bool:
        """As in $(( $(wc -l < {{file}}) )), where the value itself is not the number."""
        return isinstance(find, _HereDocument) or find.depth > self._depth

    def _refer(self, names: Iterable[str], *limits: Limit) -> None:
        for name in names:
            known = ARGUMENTS if name.isdigit() or name == "*" else name
            self._found.append(_Reference(known, self._depth, [*limits]))

    # Commands.

    def _commands(self, *, is_nested: bool) -> None:
        """Read commands up to the end, or if they are nested past their closing parenthesis."""
        words: list[_ShellWord] = []
        pipeline = len(self._found)  # where the finds start that may reach this command's input
        compounds: list[tuple[str, int]] = []  # those that are open, each with its `pipeline`
        written: list[str] = []  # the files to which its output goes
        while self._take(_BLANK) and self._at < self._end:
            if redirection := self._take(_REDIRECTION):
                written += self._redirection(redirection[1])
            elif separator := self._take(_SEPARATOR):
                self._judge(words, pipeline, written)
                if separator[0] == "\n":
                    self._here_documents()
                is_pattern_end = bool(compounds) and compounds[-1][0] == "case"
                if separator[0] == ")" and is_nested and not is_pattern_end:
                    return
                if separator[0] in ("|", "|&"):
                    self._piped += self._found[pipeline:]
                elif words or separator[0] != "\n":
                    pipeline = len(self._found)
                words, written = [], []
            else:
                word = self._word()
                is_first = all(each.source in _BEFORE_COMMAND for each in words)
                if is_first and word.source in _OPENERS:
                    compounds.append((word.source, pipeline))
                elif is_first and word.source in _CLOSERS and compounds:
                    pipeline = compounds.pop()[1]
                self._follow_test(word, is_first)
                # A function's body or a case's branch starts a command of its own.
                if word.source.endswith(")") and re.fullmatch(
                    r"[\w-]*\(.*", word.source, re.DOTALL
                ):
                    self._judge([*words, word], pipeline, written)
                    words = [_ShellWord("!", "!", [])]
                elif word.source == "{" and words and words[0].source == "function":
                    compounds.append((word.source, pipeline))
                    words = []
                else:
                    words.append(word)
        self._judge(words, pipeline, written)

    def _judge(self, words: list[_ShellWord], pipeline: int, written: list[str]) -> None:
        """Limit the placeholders that this command takes for more than data."""
        finds, texts = self._found[pipeline:], [word.text for word in words]
        for path in (*written, *shell_uses.files_written(texts)):
            self._written[path.rpartition("/")[2]] += finds
            if path.endswith((".sh", ".bash", ".py")):
                self._limit(finds, shell_uses.CODE)
        for name in shell_uses.files_run(texts):
            self._limit(self._written[name], shell_uses.CODE)
        for at, name in shell_uses.assignments(texts, self._functions):
            if at == INPUT:
                self._read.add(name)
            else:
                self._assign(name, words[at].within)
        arguments = {id(each) for word in words for each in word.within}
        for at, limit in shell_uses.limits_of(texts):
            if at == INPUT:
                self._limit((each for each in finds if id(each) not in arguments), limit)
            else:
                self._limit_word(words[at], limit)

    def _limit_word(self, word: _ShellWord, limit: Limit) -> None:
        self._limit(word.within, limit)
        if limit is shell_uses.ARITHMETIC:  # where a name needs no $
            self._refer(_NAME.findall(word.text), limit)

    def _follow_test(self, word: _ShellWord, is_first: bool) -> None:
        """Gather the words of a [[ ]], which go on past && and parentheses, and judge them."""
        if is_first and word.source == "[[":
            self._test = []
        elif self._test is not None and word.source != "]]":
            self._test.append(word)
        elif self._test is not None:
            for at, limit in shell_uses.limits_in_test([each.text for each in self._test]):
                self._limit_word(self._test[at], limit)
            self._test = None

    def _limit(self, finds: Iterable[_Find], limit: Limit) -> None:
        for each in finds:
            is_eased = limit is shell_uses.ARITHMETIC and self._is_indirect(each)
            each.limits.append(shell_uses.CODE if is_eased else limit)
            if isinstance(each, _HereDocument):
                self._limit(each.within, each.limits[-1])

    def _redirection(self, operator: str) -> list[str]:
        """Read what follows the operator. Gives the file, if that is one which is written."""
        start, word = self._at, self._word()
        if operator in ("<<", "<<-"):
            self._limit(word.within, _END_MARK)
            document = _HereDocument(word.text, start, self._at, operator == "<<-")
            self._awaited.append(document)
            self._found.append(document)
        elif operator == "<<<" or word.source.startswith("<("):
            self._piped += word.within
        return [word.text] if ">" in operator else []

    def _here_documents(self) -> None:
        """Read the here-documents that follow the line which has just ended."""
        awaited, self._awaited = self._awaited, []
        for document in awaited:
            tabs = "\t*" if document.strips_tabs else ""
            last_line = re.compile(rf"^{tabs}{re.escape(document.mark)}$\n?", re.MULTILINE)
            last = last_line.search(self._text, self._at, self._end)
            first, outer_end = len(self._found), self._end
            self._end = last.start() if last else outer_end
            if re.search(r"""['"\\]""", self._text[document.start : document.end]):
                self._quoted_document(document)
            else:
                self._until("", "here", _QUOTED)
            document.within = self._found[first:]
            self._piped += document.within
            for limit in document.limits:
                self._limit(document.within, limit)
            self._at, self._end = last.end() if last else outer_end, outer_end

    def _quoted_document(self, document: _HereDocument) -> None:
        """Make one that has placeholders unquoted, with all else in it escaped."""
        start, first = self._at, len(self._found)
        while self._at < self._end:
            if not self._hole(_QUOTED):
                self._take(_ORDINARY)
        if self._found[first:]:
            if not re.fullmatch(r"\w[\w.-]*", document.mark):
                document.limits.append(_END_MARK)
            special = re.compile(r"[\\$`]").finditer(self._text, start, self._end)
            self.edits += [(each.start(), each.start(), "\\") for each in special]
            self.edits.append((document.start, document.end, document.mark))

    # Words.

    def _word(self) -> _ShellWord:
        start, first, text = self._at, len(self._found), ""
        while self._at < self._end:
            if self._at == start and self._text.startswith("((", start):
                self._arithmetic()
            elif self._skip("(") or self._skip("<(") or self._skip(">("):
                # An array's items are data, as the words of a command are.
                self._substitution(is_indirect=self._text[self._at - 2] in "<>")
                text += EXPANSION
                if self._text[start] == "(":
                    break
            elif self._text[self._at] in " \t\n;&|<>)":
                break
            else:
                text += self._piece("none", _BARE)
        source, within = self._text[start : self._at], self._found[first:]
        braces = _BRACE_RANGE.search(text)
        if braces and HOLE in braces[0] and not re.search("['\"]", source):
            self._limit(within, shell_uses.BRACE_RANGE)
        return _ShellWord(text, source, within)

    def _until(self, closer: str, quoting: _Quoting, spelling: str) -> str:
        """Read up to and past the closer, or with none to the end. Gives the text."""
        text = ""
        while self._at < self._end and not (closer and self._skip(closer)):
            text += self._piece(quoting, spelling)
        return text

    def _piece(self, quoting: _Quoting, spelling: str) -> str:
        """Read one placeholder, quotation, expansion, escape or run of letters. Gives its text."""
        if self._hole(spelling):
            return HOLE
        if self._skip("\\"):
            if quoting != "none" and self._hole(f"\\{spelling}"):
                return HOLE
            self._at += 1
            return self._text[self._at - 1 : self._at].strip("\n")
        if quoting == "none" and self._skip("'"):
            return self._single_quoted(_SINGLE)
        if quoting == "none" and self._skip("$'"):
            return self._single_quoted(_ESCAPES)
        if quoting != "here" and self._skip('"'):
            return self._until('"', "double", _QUOTED)
        if self._skip("`"):
            self._backquoted()
        elif self._skip("$"):
            self._expansion(quoting)
        else:
            found = self._take(_ORDINARY)
            return found[0] if found else ""
        return EXPANSION

    def _single_quoted(self, spelling: str) -> str:
        text = ""
        while self._at < self._end and not self._skip("'"):
            is_escaped = spelling == _ESCAPES and self._skip("\\")
            if self._hole(f"\\{spelling}" if is_escaped else spelling):
                text += HOLE
            elif found := self._take(_ORDINARY):
                text += found[0]
        return text

    def _expansion(self, quoting: _Quoting) -> None:
        """Read what follows a dollar sign."""
        if self._hole(_QUOTED):
            self._limit(self._found[-1:], shell_uses.AFTER_DOLLAR)
        elif self._text.startswith(("((", "["), self._at):
            self._arithmetic()
        elif self._skip("("):
            self._substitution(is_indirect=True)
        elif named := self._take(_VARIABLE):
            self._refer([named[0]])
        elif self._skip("{"):
            self._parameter(quoting)
        else:
            self._take(re.compile("[$#]"))

    def _parameter(self, quoting: _Quoting) -> None:
        """Read what follows ${."""
        name = found[0] if (found := self._take(_PARAMETER)) else ""
        if name.startswith("!") or self._text.startswith("@P", self._at):
            self._refer([name.lstrip("!")], shell_uses.VARIABLE_NAME)
        else:  # no variable is named #x, so its length is free
            self._refer([name])
        if self._hole(_QUOTED):
            self._limit(self._found[-1:], shell_uses.AFTER_DOLLAR)
        first = len(self._found)
        if self._skip("["):
            self._refer(_NAME.findall(self._until("]", "double", _QUOTED)))
            self._limit(self._found[first:], shell_uses.VARIABLE_NAME)
        first = len(self._found)
        if operator := self._take(re.compile(":?[-=+?]")):
            is_bare = quoting == "none"
            self._until("}", "none" if is_bare else "double", _BARE if is_bare else _QUOTED)
            self._assign(name, self._found[first:] if "=" in operator[0] else ())
        elif self._skip(":"):
            self._refer(_NAME.findall(self._until("}", "double", _QUOTED)))
            self._limit(self._found[first:], shell_uses.ARITHMETIC)
        else:  # a pattern, in which quotes count even within quotes
            self._until("}", "none", _BARE)
            if quoting == "here":  # but there dash takes no notice of them
                self._limit(self._found[first:], shell_uses.PATTERN)

    def _arithmetic(self) -> None:
        """Read from an opening bracket to the one that closes it."""
        first, depth = len(self._found), 0
        while self._at < self._end:
            character = self._text[self._at]
            depth += (character in "([") - (character in ")]")
            # Without the space, x-{{n}} would be x--1.
            spelling = f" {_QUOTED}" if self._text[self._at - 1] == "-" else _QUOTED
            self._refer(_NAME.findall(self._piece("here", spelling)))
            if not depth:
                break
        self._limit(self._found[first:], shell_uses.ARITHMETIC)

    def _substitution(self, *, is_indirect: bool) -> None:
        self._depth += is_indirect
        self._commands(is_nested=True)
        self._depth -= is_indirect

    def _backquoted(self) -> None:
        first, outer_end = len(self._found), self._end
        inside = _BACKQUOTED.match(self._text, self._at, outer_end)
        assert inside
        self._end, self._depth = inside.end(), self._depth + 1
        self._commands(is_nested=False)
        if "\\" in inside[0]:
            self._limit(self._found[first:], _IN_BACKQUOTES)
        self._at, self._end, self._depth = inside.end() + 1, outer_end, self._depth - 1

    # Characters.

    def _hole(self, spelling: str) -> bool:
        """Read a placeholder, if one starts here."""
        found = PLACEHOLDER.match(self._text, self._at, self._end)
        if not found or found[1] not in self._names:
            return False
        self._found.append(Hole(found[1], *found.span(), spelling, self._depth))
        self._at = found.end()
        return True

    def _skip(self, text: str) -> bool:
        is_there = self._text.startswith(text, self._at, self._end)
        self._at += len(text) if is_there else 0
        return is_there

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, min(self._at, self._end), self._end):
            self._at = found.end()
        return found
