"""Look through a job's script for the container that it starts and for classic mistakes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpulane.formats.reader import Reading
from gpulane.formats.script import command_text
from gpulane.formats.shell_words import Word, simple_commands, word_list

IMAGE_OPTION = "--container-image"  # with which srun starts its command in an image
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_REFERENCE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_ARRAY = re.compile(r"\b([A-Za-z_]\w{0,99})\+?=\((?=\s*[\"']?-)([^()]{0,4096})\)")
_ONLY_A_VARIABLE = re.compile(r"\$\{?(\w+)(?:\[[@*]\])?(?:(:?[-+])(-[^{}]*))?\}?")
_HOLDS_WORDS = re.compile(
    r"[\"']?-|(?:\S*/)?(?:apptainer|singularity|docker|podman)(?: |$)|\$\S+ (?:exec|run) "
)
_NAMED_FOR_OPTIONS = re.compile(r"(?i)\$(?:[(@*]|\{?\w*(?:opt|flag|arg|bind|mount|gpu|nv))")
_NAMED_FOR_AN_IMAGE = re.compile(
    r"(?i)\$\{?(?:\w*_)?(?:image|img|sif|container)(?:_?(?:name|path))?\}?$"
)
_REGISTRY_NAME = re.compile(r"[a-z0-9][\w./:-]*[:@][\w.:-]+")
# Commands that may name a runtime or a variable without using it.
_PRINTERS = ("echo", "printf", "which", "type", "module", "ml")
_GPU_SWITCHES = re.compile(r"(?:APPTAINER|SINGULARITY)_(?:NV|NVCCLI|ROCM)=")
_LONGEST_VALUE = 4096
_MOST_VALUES, _MOST_WORDS = 8, 64
_NESTING = 4
# Apptainer's options that take a value, and Docker's that take none.
_APPTAINER_VALUED = word_list(
    """-B --bind -H --home -o --overlay -S --scratch -W --workdir --pwd --cwd --app --env
    --env-file --mount --no-mount --hostname --network --network-args --dns --security
    --add-caps --drop-caps --apply-cgroups --fusemount --pem-path --cpus --cpu-shares
    --cpuset-cpus --cpuset-mems --memory --memory-reservation --memory-swap --pids-limit
    --blkio-weight --blkio-weight-device --authfile --docker-host --device --cdi-dirs
    --netns-path -s --shell --runscript-timeout"""
)
_DOCKER_SWITCHES = re.compile(
    r"-[itdPq]+|--(?:rm|init|interactive|tty|detach|privileged|read-only|publish-all|quiet"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|replace|rmi|env-host|no-hosts)"
)

Values = dict[str, list[str]]  # all that the script assigns to each variable


class ContainerCall(NamedTuple):
    """The start of a command that runs a container."""

    image: str
    words: Sequence[Word]  # from the program to the image
    gpu_option: str | None = None  # what the call lacks to see a GPU


def inspect_script(reading: Reading, script: str, place: Callable[[int], str]) -> None:
    """Note the first container that a script starts, and warn of mistakes with GPUs.

    `place` gives the place in the file of a line of the script, counted from 0.
    """
    known: dict[str, str] = {}
    values = _values(script)
    has_switch = bool(_GPU_SWITCHES.search(script))
    for text, first_line, words in _commands(script, 0, _NESTING):
        if words[0].text in _PRINTERS:
            continue
        _check_assignments(reading, words, known, place(first_line + words[0].line))
        if all(_ASSIGNMENT.match(word.text) for word in words):
            continue
        if not (call := _container_call(_expanded(words, values, known, 2))):
            continue
        where = place(first_line + call.words[0].line)
        if reading.job.gpus.count and call.gpu_option and not has_switch:
            reading.warn(
                where, f"the container is started without {call.gpu_option}, so it sees no GPU"
            )
        if not reading.job.image:
            reading.set("image", where, image=_resolved(call.image, known))
            reading.note(container_call=text[call.words[0].start : call.words[-1].end])


def inspect_command(reading: Reading) -> None:
    """Inspect the job's command, for a format in which it has a single place."""
    if where := reading.places.get("command"):
        inspect_script(reading, command_text(reading.job), lambda _: where)


def _commands(script: str, line: int, depth: int) -> Iterator[tuple[str, int, list[Word]]]:
    """Each command's words, with the text that holds them and that text's first line.

    It looks `depth` levels into what `eval` or a shell is handed.
    """
    for words in simple_commands(script):
        yield script, line, words
        texts = [word.text.rpartition("/")[2] for word in words[-3:-1]]
        if depth and (texts == ["eval"] or texts in (["bash", "-c"], ["sh", "-c"])):
            yield from _commands(words[-1].text, line + words[-1].line, depth - 1)


def _values(script: str) -> Values:
    """The values of the variables that hold options or a container's command.

    A script often sets one in each branch of an `if`, or adds to it.
    """
    values: Values = {}
    found = [
        (assignment[1], assignment[2].strip())
        for words in simple_commands(script)
        for word in words
        if (assignment := re.fullmatch(r"([A-Za-z_]\w*)\+?=(.*)", word.text, re.DOTALL))
    ]
    found += [(name, " ".join(items.split())) for name, items in _ARRAY.findall(script)]
    for name, given in found:
        value = re.sub(r"^\$\{\w+:?[-=](.*)\}$", r"\1", given)
        value = re.sub(rf"^\$\{{?{name}\b(?:\[@\])?\}}?\s*", "", value).lstrip("\\ ")
        is_new = len(values.get(name, [])) < _MOST_VALUES and len(value) <= _LONGEST_VALUE
        if is_new and _HOLDS_WORDS.match(value):
            values.setdefault(name, []).append(value.replace(" \\ ", " "))
    return values


def _check_assignments(
    reading: Reading, words: list[Word], known: dict[str, str], where: str
) -> None:
    """Add the command's assignments to `known`, and warn if it changes CUDA_VISIBLE_DEVICES."""
    texts = [word.text for word in words]
    changes = texts[0] in ("unset", "setenv") and "CUDA_VISIBLE_DEVICES" in texts[1:]
    for text in texts:
        if found := _ASSIGNMENT.fullmatch(text):
            known[found[1]] = _resolved(found[2], known)
            if found[1] == "CUDA_VISIBLE_DEVICES":
                # Deriving it from the scheduler's own word on the matter is sound.
                changes |= not re.search("VISIBLE_DEVICES|GPU|gpu", found[2])
    if changes:
        reading.warn(
            where,
            "the script overwrites CUDA_VISIBLE_DEVICES, and may then use another job's GPU",
        )


def _resolved(text: str, known: dict[str, str]) -> str:
    """The text with the variables that the script has assigned filled in, within a size limit."""
    if len(text) > _LONGEST_VALUE:
        return text

    def value(found: re.Match[str]) -> str:
        assigned = known.get(found[1] or found[2], "")
        return assigned if 0 < len(assigned) * text.count("$") <= _LONGEST_VALUE else found[0]

    return _REFERENCE.sub(value, text)


def _expanded(words: list[Word], values: Values, known: dict[str, str], depth: int) -> list[Word]:
    """The words with each that is only a variable replaced by the words of its value.

    Those keep its place in the script. Of several values, the options of all count.
    """
    result = []
    for word in words:
        found = _ONLY_A_VARIABLE.fullmatch(word.text)
        assigned = values.get(found[1], []) if found else []
        if found and found[2]:  # ${NAME:+--nv} or ${NAME:---nv}
            assigned = [found[3]] if "+" in found[2] else [found[3], *assigned]
        options = [value for value in assigned if value.lstrip("\"'").startswith("-")]
        if not assigned or not depth:
            result.append(word._replace(text=_resolved(word.text, known)) if found else word)
            continue
        texts = [
            part.text
            for value in options or assigned[-1:]
            for part in next(simple_commands(value), [])
        ]
        inner = [word._replace(text=text) for text in texts[:_MOST_WORDS]]
        result += _expanded(inner, values, known, depth - 1)
        if len(result) > _MOST_WORDS * _MOST_VALUES:
            break
    return result


def _container_call(words: list[Word]) -> ContainerCall | None:
    """The call to a container runtime among these words, if there is one."""
    for index, word in enumerate(words):
        program = word.text.rpartition("/")[2]
        if word.text == IMAGE_OPTION and index + 1 < len(words):
            return ContainerCall(words[index + 1].text, words[index : index + 2])
        if word.text.startswith(f"{IMAGE_OPTION}="):
            return ContainerCall(word.text.partition("=")[2], [word])
        if program in ("apptainer", "singularity"):
            return _apptainer_call(words[index:])
        if program in ("docker", "podman", "nvidia-docker"):
            return _docker_call(words[index:])
    return None


def _apptainer_call(words: list[Word]) -> ContainerCall | None:
    verb = _operand(words, 1, lambda option: option in ("-c", "--config"))
    while verb is not None and _is_unknown(words[verb]):
        verb = _operand(words, verb + 1, lambda option: option in ("-c", "--config"))
    if verb is None or words[verb].text not in ("exec", "run", "shell"):
        return None
    image = _image(words, verb + 1, _apptainer_takes_value, _is_surely_image)
    if image is None:
        return None
    sees = _has_any(words[1:image], r"--(?:nv|nvccli|rocm)(?:=true)?$|.*nvidia\.com/gpu")
    sees = sees or _has_unknown_options(words[1:image], _apptainer_takes_value)
    return ContainerCall(words[image].text, words[: image + 1], None if sees else "--nv")


def _docker_call(words: list[Word]) -> ContainerCall | None:
    verb = 2 if words[1:] and words[1].text == "container" else 1
    if verb >= len(words) or words[verb].text != "run":
        return None
    image = _image(words, verb + 1, _docker_takes_value, _REGISTRY_NAME.fullmatch)
    if image is None:
        return None
    sees = _has_any(
        words[:image], r"--gpus|(?:--runtime=)?nvidia|.*(?:nvidia\.com/gpu|/dev/nvidia)"
    )
    sees = sees or _has_unknown_options(words[verb + 1 : image], _docker_takes_value)
    option = "--device nvidia.com/gpu=..." if "podman" in words[0].text else "--gpus"
    return ContainerCall(words[image].text, words[: image + 1], None if sees else option)


def _image(
    words: list[Word],
    start: int,
    takes_value: Callable[[str], bool],
    is_image: Callable[[str], object],
) -> int | None:
    """The position of the image: the first operand, unless that is a variable that holds options.

    It does if an option or a likely image follows it, as neither would start a command.
    """
    image = candidate = _operand(words, start, takes_value)
    while candidate is not None and _is_unknown(words[candidate]):
        after = _operand(words, candidate + 1, takes_value)
        if after is None:
            break
        if image == candidate and after > candidate + 1:
            image = after
        elif is_image(words[after].text) or _NAMED_FOR_AN_IMAGE.match(words[after].text):
            return after
        elif image == candidate and _NAMED_FOR_OPTIONS.match(words[candidate].text):
            image = after
        if _NAMED_FOR_AN_IMAGE.match(words[candidate].text):
            return candidate
        candidate = after
    return image


def _is_unknown(word: Word) -> bool:
    """Whether the word is all a variable or a command's output, and so may be any words or none."""
    return bool(re.fullmatch(r"\$(?:\w+|[@*]|\{[^{}]*\}|\(.*\))", word.text))


def _has_unknown_options(words: list[Word], takes_value: Callable[[str], bool]) -> bool:
    """Whether any of these options comes from a variable whose value the script doesn't show."""
    before = ["", *(word.text for word in words)]
    return any(
        _is_unknown(word) and not (option.startswith("-") and takes_value(option))
        for option, word in zip(before, words, strict=False)
    )


def _apptainer_takes_value(option: str) -> bool:
    # The last of joined letters may take one: -eB /data.
    return option in _APPTAINER_VALUED or bool(re.fullmatch(r"-[Ccefipuw]+[BHoSW]", option))


def _docker_takes_value(option: str) -> bool:
    is_attached = "=" in option or (option[1:2] != "-" and len(option) > 2)
    return not is_attached and not _DOCKER_SWITCHES.fullmatch(option)


def _operand(words: list[Word], index: int, takes_value: Callable[[str], bool]) -> int | None:
    """The position of the first word from `index` on that is not an option or its value."""
    while index < len(words) and words[index].text.startswith("-"):
        index += 2 if takes_value(words[index].text) else 1
    return index if index < len(words) and words[index].text else None


def _is_surely_image(text: str) -> bool:
    return text.endswith((".sif", ".simg")) or text.startswith(("docker://", "oras://"))


def _has_any(words: Iterable[Word], pattern: str) -> bool:
    return any(re.match(pattern, word.text) for word in words)
