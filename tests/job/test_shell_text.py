"""Placeholders in shell text, against real shells."""

import os
import random
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.client.describing import describe
from gpulane.errors import BadInput
from gpulane.job.description import checked
from gpulane.job.shell_text import expanded, holes_in

SHELLS = {"dash": ["dash"], "bash": ["bash"], "busybox": ["busybox", "sh"]}
HOSTILE = [
    "a  b\t'c' \"d\" $(touch ran) `touch ran` $HOME \\ \\n * ; & | > ran # é ) } {{v}} %s\nEOF\nx",
    "*",
    "a[$(touch ran)]",
    "",
]
# Each prints <VALUE>, where p prints each of its arguments between < and >.
AS_DATA = [
    "p {{v}}",
    'p "{{v}}"',
    "p '{{v}}'",
    "p {{ v }}",
    "p ''{{v}}\"\"",
    "p $unset{{v}}",
    'p "$unset{{v}}"',
    'x={{v}}; p "$x"',
    'export x={{v}}; p "$x"',
    'f() { local x={{v}}; p "$x"; }; f',
    'p "$(printf %s {{v}})"',
    'p "$(printf %s "{{v}}")"',
    "p \"$(printf %s '{{v}}')\"",
    'p "`printf %s {{v}}`"',
    "p \"`printf %s '{{v}}'`\"",
    'p "$(case a in a) printf %s {{v}};; esac)"',
    'p "$(case a in (b) ;; (a) printf %s {{v}};; esac)"',
    ': "$(case a in a) :;; esac)"; p {{v}}',
    'p "$( (printf %s {{v}}) )"',
    "p ${unset:-{{v}}}",
    'p "${unset:-{{v}}}"',
    'p "${unset:-"{{v}}"}"',
    "p ${unset:-'{{v}}'}",
    'x={{v}}{{v}}; p "${x#{{v}}}"',
    "x={{v}}{{v}}; p \"${x%'{{v}}'}\"",
    "# it's {{v}}\np {{v}} # \"{{v}}",
    ": a#b ${#PWD} $# \\' \\\"; p {{v}}",
    "p \\\n  {{v}}",
    ": $((1 << 2)) $(( (1) )); p {{v}}",
    'for x in {{v}}; do p "$x"; done',
    "case {{v}} in {{v}}) p {{v}};; esac",
    "if [ {{v}} = {{v}} ]; then p {{v}}; fi",
    "cat <<EOF\n<{{v}}>\nEOF",
    "cat <<-EOF\n\t<{{v}}>\n\tEOF",
    "cat <<EOF\n<${unset:-{{v}}}>\nEOF",
    "cat <<EOF\n$(p {{v}})\nEOF",
    "cat <<'EOF'\n<{{v}}>\nEOF",
    "cat <<\\EOF | cat\n<{{v}}>\nEOF",
    ": <<A <<'B'\nit's\nA\n\"$(\nB\np {{v}}",
    'p "$(cat <<EOF\n{{v}}\nEOF\n)"',
    'sh -c \'printf "<%s>" "$1"\' sh {{v}}',
    'x={{v}} sh -c \'printf "<%s>" "$x"\'',
    'x={{v}}; : $((${#x} + y)); eval : "$y"; p "$x"',
    'n=1; f() { p "$1"; : $((n + 1)); }; f {{v}}',
    'printf %s {{v}} >note; p "$(cat note)"',
    'eval :; set -- eval {{v}}; p "$2"',
]
ONLY_BASH = [
    "p $'{{v}}'",
    ": $'\\''; p {{v}}",
    'x=({{v}} b); p "${x[0]}"',
    "[[ {{v}} == {{v}} && 1 -eq 1 ]] && p {{v}}",
    "read -rd '' x < <(printf %s {{v}}); p \"$x\"",
    'x=a; p "${x/a/{{v}}}"',
    "function f { p {{v}}; }; f",
    'p "$(cat <<<{{v}})"',
]
# Each is safe with the value 3, and then prints <3>.
AS_CODE = [
    "p $(({{v}}))",
    'p "$((6 - {{v}}))"',
    "p $(( $(echo {{v}}) ))",
    "p $[{{v}}]",
    "((x = {{v}})); p $x",
    "for ((x = {{v}}; x < 4; x++)); do p $x; done",
    "let x={{v}}; p $x",
    "declare -i x={{v}}; p $x",
    "[[ 1 -eq 1 && {{v}} -eq 3 ]] && p 3",
    "x=0123; p ${x:{{v}}}",
    "x=(0 1 2 3); p ${x[{{v}}]}",
    "x[{{v}}]=a; p ${!x[@]}",
    "x=([{{v}}]=a); p ${!x[@]}",
    "export x{{v}}=3; p $x3",
    "read x{{v}} <<<3; p $x3",
    "printf -v x{{v}} 3; p $x3",
    "printf '<{{v}}>'",
    "eval p {{v}}",
    'x="p {{v}}"; export y=$x; eval "${y}"',
    "for x in {{v}}; do p $((x * 1)); done",
    'x=(p {{v}}); eval "${x[@]}"',
    'x={{v}}; y=${x%.*}; eval "p ${y:-a}"',
    "x={{v}}; [[ x -gt 1 ]] && p 3",
    "x={{v}}; let y=x; p $y",
    "declare -i x; x={{v}}; p $x",
    "x={{v}}; a=(0 1 2 3); p ${a[x]}",
    "x={{v}}; set a b 3; p ${!x}",
    'x=$(echo {{v}}); eval "p $x"',
    'set -- {{v}}; eval "p $1"',
    'f() { eval "p $*"; }; f {{v}}',
    'echo {{v}} | while read x; do eval "p $x"; done',
    'while read x; do eval "p $x"; done <<EOF\n{{v}}\nEOF',
    'printf -v x %s {{v}}; eval "p $x"',
    ': ${x:={{v}}}; eval "p $x"',
    "echo {{v}} | xargs -I@ sh -c 'echo \"<@>\"'",
    "cat >job <<EOF\necho '<{{v}}>'\nEOF\nsh -e ./job",
    "echo p {{v}} | tee x.sh >/dev/null; . x.sh",
    "bash --rcfile /dev/null -c \"echo '<{{v}}>'\"",
    "if true; then x=1 eval 'p {{v}}'; fi",
    "f() { eval p {{v}}; }; f",
    "case a in (a) eval p {{v}};; esac",
    'eval "$(echo p {{v}})"',
    "trap 'p {{v}}' EXIT",
    "sh -c 'echo \"<{{v}}>\"'",
    "timeout 9 /bin/bash -o pipefail -ec \"echo '<{{v}}>'\"",
    '"$BASH" -c "echo \'<{{v}}>\'"',
    "echo \"echo '<{{v}}>'\" | sh",
    "for x in a; do echo \"echo '<{{v}}>'\"; done | cat |\n sh",
    ". <(echo p {{v}})",
    "sh <<EOF\necho '<{{v}}>'\nEOF",
    "cat <<'EOF' | sh\necho '<{{v}}>'\nEOF",
    "cat >x.sh <<EOF\np {{v}}\nEOF\n. ./x.sh",
    "sh <<<\"echo '<{{v}}>'\"",
    "awk 'BEGIN {print \"<{{v}}>\"}'",
    "echo '<x>' | sed 's/x/{{v}}/'",
    "perl -e 'print \"<{{v}}>\"'",
]
NEVER = [
    "p ${{v}}",
    'p "${{ v }}"',
    "p ${x{{v}}}",
    "p {1..{{v}}}",
    "x{{v}}=1",
    "p `echo \\`echo {{v}}\\``",
    "cat <<{{v}}\nx\n",
    "cat <<'THE END'\n{{v}}\nTHE END",
    "$(" * 400 + "{{v}}",
]


def job_of(text, *values):
    return checked(describe(None, {"command": text, "sweep": {"v": values}})).job


def printed(shell, texts, value, folder):
    """What each text prints, all from one shell."""
    if not shutil.which(SHELLS[shell][0]):
        pytest.skip(f"there is no {shell}")
    scripts = [expanded(text, {"v"}, lambda _: "value") for text in texts]
    script = "p() { printf '<%s>' \"$@\"; }\n" + "".join(f"(\n{s}\n); echo @@\n" for s in scripts)
    done = subprocess.run(
        [*SHELLS[shell], "-c", script],
        env={"PATH": os.environ["PATH"], "value": value},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert not done.stderr and not (folder / "ran").exists()
    return dict(zip(texts, (x.rstrip("\n") for x in done.stdout.split("@@\n")[:-1]), strict=True))


@pytest.mark.parametrize("shell", SHELLS)
def test_a_value_is_data_in_each_place(shell, tmp_path):
    texts = AS_DATA + (ONLY_BASH if shell == "bash" else [])
    (tmp_path / "a file").touch()
    for value in HOSTILE:
        assert printed(shell, texts, value, tmp_path) == dict.fromkeys(texts, f"<{value}>")


def test_none_of_those_places_is_refused():
    for text in AS_DATA + ONLY_BASH:
        assert job_of(text, *HOSTILE).expands == ("command",)


def nested(chance, depth):
    """A random word, and what it must give, with \\0 for the value."""
    kind = chance.randrange(10 if depth else 6)
    if kind < 6:
        return [
            ("{{v}}", "\0"),
            ("'a \"{{v}}$x\\{{v}}'", 'a "\0$x\\\0'),
            ('"\'{{v}}\\"\\{{v}}#"', "'\0\"\\\0#"),
            ("\\'\\ ", "' "),
            ("'{{.Id}} {{other}})'", "{{.Id}} {{other}})"),
            ("$((1 + (2)))", "3"),
        ][kind]
    words, results = zip(*(nested(chance, depth - 1) for _ in range(2)), strict=True)
    word, result = "".join(words), "".join(results)
    return [
        (word, result),
        (f'"$(printf %s. {word})"', f"{result}."),
        (f'"$(case a in a) printf %s. {word};; esac # it\'s\n)"', f"{result}."),
        (f'"${{unset:-$(printf %s. {word})}}"', f"{result}."),
    ][kind - 6]


@pytest.mark.parametrize("shell", SHELLS)
def test_random_values_in_randomly_nested_quotes(shell, tmp_path):
    chance = random.Random(shell)
    for _ in range(3):
        value = "".join(chance.choices([*" \t\n'\"\\$`*?[]{}();&|<>#~!é", "$(touch ran)"], k=30))
        cases = {f"p {word}": result for word, result in (nested(chance, 3) for _ in range(15))}
        for text in cases:
            job_of(text, value)
        wanted = {text: f"<{result}>".replace("\0", value) for text, result in cases.items()}
        assert printed(shell, list(cases), value, tmp_path) == wanted


def test_a_quoted_here_document_keeps_all_else_as_it_is(tmp_path):
    text = "cat <<'EOF'\n$x `y` \\$ \\\n\"{{v}}' \\{{v}} {{ item }}\nEOF"
    for shell in SHELLS:
        [result] = printed(shell, [text], "$1", tmp_path).values()
        assert result == "$x `y` \\$ \\\n\"$1' \\$1 {{ item }}"


def test_code_takes_only_values_that_are_safe_in_it(tmp_path):
    for text in AS_CODE:
        job_of(text, "3")
        with pytest.raises(BadInput, match=r"\{\{v\}\} can't be "):
            job_of(text, "3", "a[$(touch ran)]%")
            pytest.fail(text)
    assert printed("bash", AS_CODE, "3", tmp_path) == dict.fromkeys(AS_CODE, "<3>")


@pytest.mark.parametrize("value", ["0.1", "010", "1e3", "x", "", "1+1"])
def test_arithmetic_takes_only_whole_numbers(value):
    with pytest.raises(BadInput, match="arithmetic"):
        job_of("echo $(({{v}} * 2))", "-1", value)


def test_a_negative_number_may_be_subtracted(tmp_path):
    assert [*printed("bash", ["x=1; p $((x-{{v}}))"], "-2", tmp_path).values()] == ["<3>"]


def test_some_places_take_no_value():
    for text in NEVER:
        with pytest.raises(BadInput, match=r"\{\{v\}\} can't stand "):
            job_of(text, "3")
            pytest.fail(text)


@pytest.mark.parametrize(
    "command",
    [
        "python3 -u -c 'print({{v}})'",
        "uv run python - <<EOF\nprint({{v}})\nEOF",
        "ssh host echo {{v}}",
        "srun -p gpu ssh host echo {{v}}",
        'sbatch --wrap="echo {{v}}"',
        'flock lock -c "echo {{v}}"',
        "#!/usr/bin/env python3\nprint({{v}})",
        ["docker", "run", "image", "sh", "-c", "echo {{v}}"],
    ],
)
def test_other_programs_code_takes_only_plain_words(command):
    job_of(command, "1e-3", "runs/a_b", "64,64", "a=5%", "")
    with pytest.raises(BadInput, match="can't be 'a b' in text that") as refusal:
        job_of(command, "a b")
    assert "read the variable $v" in refusal.value.fix


@pytest.mark.parametrize(
    "command",
    [
        "python train.py eval -c {{v}} <<EOF\n{{v}}\nEOF",
        "python -m train -c {{v}}",
        "python -c 'import sys' {{v}}",
        "bash run.sh -c {{v}}",
        "echo {{v}} | grep python",
        "awk -v x={{v}} '{print x}' {{v}}",
        "#!/bin/bash -eu\necho {{v}}",
    ],
)
def test_an_argument_of_an_interpreter_is_data(command):
    assert job_of(command, *HOSTILE).expands == ("command",)


def test_a_list_command_s_shell_reads_any_value_as_data(tmp_path):
    command = ["sh", "-ec", 'v=1; printf "<%s>" {{v}} "$1"', "sh", "{{v}}"]
    assert job_of(command, "0.1", "64,64").command == tuple(command)
    for value in HOSTILE:
        words = [word.replace("{{v}}", value) for word in job_of(command, *HOSTILE).command]
        assert subprocess.check_output(words, cwd=tmp_path, text=True) == f"<{value}>" * 2
    for text in ("eval {{v}}", "echo {{v}} # {{v}}"):
        with pytest.raises(BadInput, match="runs as code"):
            job_of(["sh", "-c", text], *HOSTILE)


PIECES = [
    *"'\"`\\$(){}[]<>|&;#=\n !-",
    *(
        "{{v}}",
        "{{v}}",
        "<<",
        "EOF",
        "$((",
        "${",
        "$(",
        "case ",
        "esac",
        "[[ ",
        " ]]",
        "-eq",
        "sh ",
    ),
    *("-c ", "printf ", "-v ", "eval ", "sed ", "for ", "export ", "function "),
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_is_read_and_only_its_placeholders_change(text):
    assert expanded(text, {"other"}, str) == text
    result = expanded(text, {"v"}, lambda _: "VALUE")
    assert result.count("${VALUE}") == len(holes_in(text, {"v"})) <= text.count("{{v}}")
