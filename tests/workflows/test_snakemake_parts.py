"""The parts of Snakemake's executor that need no running Snakemake."""

import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulane
from gpulane.gpu.failure import find_failure
from gpulane.job.model import PLACEHOLDER

pytest.importorskip("snakemake_interface_executor_plugins", reason="needs Python 3.11")

from snakemake_executor_plugin_gpulane import command, tracker
from snakemake_executor_plugin_gpulane.command import shell_word
from snakemake_executor_plugin_gpulane.reading import is_guess
from snakemake_executor_plugin_gpulane.resources import Needs, in_rule_s_terms, job_keys


def keys_for(values, scheduler="slurm", defaults=None, threads=1, **origins):
    needs = Needs(threads, values, **origins)
    target = SimpleNamespace(name="hpc", scheduler=scheduler, defaults=defaults or {})
    return job_keys(needs, target, has_folder=False), needs.warnings


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives the job that gpulane makes of some resources."""
    with gpulane.Client(tmp_path_factory.mktemp("home")) as client:
        yield lambda *given, **more: client.show(command="true", **keys_for(*given, **more)[0]).job


@pytest.mark.parametrize(
    ("values", "count", "models"),
    [
        ({}, 0, ()),
        ({"gpu": 0, "gpu_model": "a100"}, 0, ()),
        ({"gpu": 2, "gpu_manufacturer": "NVIDIA"}, 2, ()),
        ({"gpus": "2"}, 2, ()),
        ({"gpu": True}, 1, ()),
        ({"gpu": 0, "nvidia_gpu": 3}, 3, ()),
        ({"gpu": "A100:2"}, 2, ("A100",)),
        ({"gpu": 2, "gpu_model": "A100,H100"}, 2, ("A100", "H100")),
        ({"gpu_model": 4090}, 1, ("4090",)),
        ({"gres": "gpu"}, 1, ()),
        ({"gres": "scratch:10G,gpu:t4:2"}, 2, ("t4",)),
        ({"gres": "gpumem:10G"}, 0, ()),
        ({"slurm_extra": "'--qos=long --gres=gpu:2'"}, 2, ()),
        ({"slurm_extra": "-G a100:3"}, 3, ("a100",)),
        ({"gpulane_gpu_memory": "40GB"}, 1, ()),
        ({"gpu": 1, "gpulane_gpus": "T4:2"}, 2, ("T4",)),
        ({"gpu": 2, "gpulane_gpus": "{model: [T4, L4]}"}, 2, ("T4", "L4")),
    ],
)
@pytest.mark.parametrize("scheduler", ["local", "slurm"])
def test_gpus_are_read_as_people_write_them(read, scheduler, values, count, models):
    gpus = read(values, scheduler).gpus
    assert (gpus.count, gpus.models) == (count, models)


def test_a_default_that_describes_cards_gives_no_rule_a_gpu(read):
    values = {"gpu_model": "a100", "gpulane_gpu_memory": "40GB"}
    assert read(values, defaulted=values).gpus.count == 0
    assert read(values | {"gpu": 1}, defaulted=values).gpus.memory_mib == 40 * 1024


@pytest.mark.parametrize(
    ("values", "threads", "cpus", "memory_mib", "time_s"),
    [
        ({}, 1, None, None, None),
        ({"mem_mb": 0, "runtime": 0}, 0, None, None, None),
        ({"mem_mb": 1000, "runtime": 90}, 4, 4, 954, 5400),
        ({"mem_mb": 17179}, 1, None, 16384, None),  # what Snakemake makes of mem_mib=16384
        ({"cpus_per_task": 6, "mem_mb_per_cpu": 1000, "mem_mb": 5}, 2, 6, 5723, None),
        ({"cpus_per_task": -1}, 4, None, None, None),
        ({"gpu": 2, "cpus_per_gpu": 3}, 1, 6, None, None),
        ({"runtime": 5, "gpulane_time": "90s"}, 1, None, None, 90),
    ],
)
def test_amounts(read, values, threads, cpus, memory_mib, time_s):
    job = read(values, "local", threads=threads)
    assert (job.cpus, job.memory_mib, job.time_s) == (cpus, memory_mib, time_s)


def test_snakemake_s_guesses_give_way():
    values = {"mem_mb": 1000, "disk_mb": 50000}
    assert keys_for(values)[0] == {"gpus.count": 0, "memory": "954MiB", "disk": "47684MiB"}
    assert keys_for(values, guessed=values)[0] == {"gpus.count": 0, "memory": "954MiB"}
    assert keys_for(values, "local", guessed=values)[0] == {"gpus.count": 0}
    assert keys_for(values, defaults={"memory": "8GB"}, guessed=values)[0] == {"gpus.count": 0}


@pytest.mark.long
@pytest.mark.parametrize(
    "given", ["mem=1000*attempt", "mem_mb=1000*attempt", "mem=4GB", "mem=1000"]
)
def test_a_user_s_default_is_no_guess(given):
    from snakemake.resources import Resources

    for own, other in ("mem", "disk"), ("disk", "mem"):
        words = [given.replace("mem", own)]
        defaults = Resources.parse(words, allow_expressions=True, defaults="full")
        assert not is_guess(defaults[f"{own}_mb"]) and is_guess(defaults[f"{other}_mb"])
    assert not is_guess(object())


@pytest.mark.parametrize("name", ["format_cli_value", "format_cli_arg", None])
def test_a_snakemake_that_quotes_otherwise_is_refused(monkeypatch, name):
    if name:
        monkeypatch.delattr(command.utils, name)
    else:
        monkeypatch.setattr(command.utils, "format_cli_pos_arg", lambda words, **_: repr(words[0]))
    with pytest.raises(gpulane.Refused, match="Update gpulane"), command.shell_quoting():
        pass


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ({"slurm_partition": "a,b", "slurm_account": "x, y"}, ["--partition=a,b", "--account=x"]),
        ({"slurm_account": 123, "qos": "", "tasks_per_gpu": 2}, ["--account=123"]),
        ({"slurm_extra": "'--qos=long --nice'"}, ["--qos=long", "--nice"]),
        ({"slurm_extra": "--comment='a -b' -w gpu1"}, ["--comment=a -b", "-w gpu1"]),
        ({"gpu": 1, "tasks": 2}, ["--ntasks-per-gpu=2"]),
        ({"gpu": 1, "tasks": 2, "tasks_per_gpu": 0, "nodes": 1}, ["--nodes=1"]),
        (
            {"gpu": 4, "nodes": 2, "mpi": "srun", "tasks": 4},
            ["--gpus=4", "--nodes=2", "--ntasks=4"],
        ),
        ({"qos": "a", "gpulane_native": "slurm=--hold"}, ["--qos=a", "--hold"]),
    ],
)
def test_the_slurm_plug_in_s_resources_become_its_options(values, options):
    keys, warnings = keys_for(values)
    assert (keys["native"], warnings) == ({"slurm": options}, [])


def test_what_has_no_effect_is_named():
    values = {"slurm_account": "a", "gres": "gpu:1", "mem_gb": 4, "calls": 1, "_cores": 1}
    keys, warnings = keys_for(values, "htcondor", limited=["calls"])
    assert keys == {"gpus.count": 1}
    assert [warning.split()[2] for warning in warnings] == ["slurm_account", "mem_gb"]


@pytest.mark.parametrize("text", ["A=1, 2", "{A: '1, 2'}", "['A=1, 2']"])
def test_a_mapping_is_written_as_in_a_flag_or_in_a_file(text):
    keys, _ = keys_for({"gpulane_env": text, "gpulane_setup": "[ -e x ]"})
    assert (keys["env"], keys["setup"]) == ({"A": "1, 2"}, "[ -e x ]")


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"gpu": 1, "gpu_manufacturer": "amd"}, "gpu_manufacturer=amd"),
        ({"amd_gpu": 1}, "amd_gpu"),
        ({"gpu": -1}, "gpu=-1"),
        ({"gpu": "a100:two"}, "gpu=a100:two"),
        ({"cpus_per_task": "many"}, "cpus_per_task=many"),
        ({"slurm_extra": "--comment='a"}, "slurm_extra"),
        ({"gpulane_array": 3}, "gpulane_array"),
        ({"gpulane_input": "."}, "gpulane_input"),
        ({"gpulane_env": "{A: "}, "gpulane_env"),
        ({"gpulane_env": "A"}, "gpulane_env"),
        ({"gpulane_steup": "x"}, "Did you mean 'setup'"),
    ],
)
def test_what_can_t_be_honoured_is_refused_by_name(read, values, said):
    with pytest.raises(gpulane.GpulaneError, match=said):
        read(values)


def test_advice_names_resources_and_they_work():
    advice = "Raise --time, add --force or leave --time-min."
    assert in_rule_s_terms(advice) == "Raise runtime, add gpulane_force=1 or leave --time-min."
    advice = "add --simulate T4:2, or --gpus 0"
    assert in_rule_s_terms(advice) == "set GPULANE_SIMULATE=T4:2, or gpu=0"
    assert [keys_for({"gpulane_force": each})[0]["force"] for each in (1, "no")] == [True, False]


@given(st.lists(st.sampled_from([*"{}'\"\\$` \n;é", "{{task}}", "$(id)"])).map("".join))
def test_a_word_stays_text(text):
    word = shell_word(text)
    assert not PLACEHOLDER.search(word)
    assert subprocess.check_output(["sh", "-c", f"printf %s {word}"]).decode() == text


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ("KeyError: 'lr'\nRuleException:\nCalledProcessError in file \"S\", line 2:\n"
         "Command 'a\nValueError: b' returned non-zero exit status 1.\n", "KeyError: 'lr'"),
        ("RuleException:\nValueError in file \"S\", line 2:\nbad\n  File S\n", "ValueError: bad"),
        ("RuleException:\nCalledProcessError in file \"S\", line 2:\nCommand 'false'\n", None),
        ("MissingOutputException in rule a in file \"S\", line 2:\nNo b\n"
         "Exiting because a job execution failed.\nWorkflowError:\n",
         "MissingOutputException: No b"),
    ],
)  # fmt: skip
def test_a_rule_s_error_is_blamed_and_not_snakemake_s_report(before, said):
    report = (
        "Error in rule a:\n    jobid: 0\nExiting because a job execution failed.\n"
        "WorkflowError:\nAt least one job did not complete successfully.\n"
    )
    assert find_failure("", before + report, []).message == said


def test_a_node_without_snakemake_says_so():
    error = "/usr/bin/python3: No module named snakemake"
    assert find_failure("", error, []).message == error


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_request_without_an_answer_makes_one_job(user, monkeypatch, has_arrived):
    class Deaf(gpulane.Client):
        tries = 0

        def submit(self, **keys):
            self.tries += 1
            id = super().submit(**keys) if has_arrived or self.tries > 1 else None
            if self.tries == 1:
                raise gpulane.Unreachable("no answer")
            return id

    monkeypatch.setattr(tracker, "_LONGEST_PAUSE_S", 0)
    notices, keys = [], {"name": "a", "command": "true", "gpus": 0, "workdir": user.folder}
    with Deaf(user.home, simulate="T4:1", on_notice=notices.append) as client:
        job = tracker.JobTracker(client).submit("local", keys)
        assert [each.id for each in client.jobs()] == [job.id]
    assert notices == ["no answer; trying again"]
