"""`results`: whose file it is, how rows rank, and what is printed."""

import csv
import io
import json
import shutil
import time

import pytest

import gpulane
from gpulane.cli.dispatch import run_command
from gpulane.client.results.rows import ranked
from tests.harness import until
from tests.release import released

pytestmark = pytest.mark.usefixtures("client")
MESSY = r"""case $GPULANE_TASK in
    0) echo '{"loss": 10, "acc": -0.5, "lr": 7, "state": "=1+1", "-x": "@a\u001b"}' ;;
    1) echo '{"loss": NaN, "acc": 0.99}' ;;
    2) echo '{"loss": 9.5, "acc": 0.25}' ;;
    3) echo '{"loss": 0.' ;;
    4) echo '{"loss": 0.001, "acc": 1}' >metrics.json; exit 3 ;;
    5) exit ;;
    6) echo '{"loss": -Infinity}' ;;
esac >metrics.json; echo '{"seed": 1}' >config.json"""


@pytest.fixture
def printed(capsys):
    def run(*words, code=0):
        assert run_command(["results", *words]) == code
        return capsys.readouterr().err if code == 2 else capsys.readouterr().out

    return run


def brief(rows):
    return [(row.metrics, *row.problems) for row in rows]


def test_a_messy_sweep_is_ranked_and_printed(client, user, printed):
    user.write("metrics.json", '{"loss": 0}')  # an input, which task 5 empties
    rates = ["10", "9", "1e-3", "-1", "0.5", "=cmd", "2"]
    client.run(command=MESSY, sweep={"lr": rates}, inputs=["metrics.json"], gpus=0)
    problems = [row.problems for row in client.results(1)]
    assert problems == [(), ("not_finite",), (), ("broken",), ("failed",), ("broken",), problems[1]]

    def order(*flags):
        return [row["task"] for row in json.loads(printed("1", "--json", *flags))]

    assert order("--sort", "loss") == [2, 0, 4, 1, 6, 3, 5]
    assert order("--sort", "-loss") == order("--desc", "--sort=loss") == [0, 2, 4, 1, 6, 3, 5]
    assert order("--sort", "-acc")[:4] == [2, 0, 1, 4]
    assert order("--sort", "lr") == [3, 2, 4, 6, 1, 0, 5]
    assert "metrics.lr, metrics.state" in printed("1", "--sort", "los", code=2)
    assert "no value named 'rate'" in printed("1", "--from", "{{rate}}.json", code=2)

    rows = json.loads(printed("1", "--json"), parse_constant=pytest.fail)
    assert (rows[1]["metrics"]["loss"], rows[6]["metrics"]["loss"]) == ("NaN", "-Infinity")
    assert rows[0]["params"] == {"lr": "10"} and rows[0]["metrics"]["lr"] == 7
    header, *cells = csv.reader(io.StringIO(printed("1", "--csv")))
    assert ",".join(header) == "task,state,lr,loss,acc,metrics.lr,metrics.state,'-x,note"
    assert cells[0] == ["0", "succeeded", "10", "10", "-0.5", "7", "'=1+1", "'@a\\x1b", ""]
    assert (cells[3][2], cells[5][2]) == ("-1", "'=cmd") and "exit code 3" in cells[4][-1]
    table = printed("1", "--metrics", "a*", "--sort", "loss").splitlines()
    assert table[0].split() == ["TASK", "STATE", "lr", "loss", "acc", "NOTE"]
    assert table[3].split()[:5] == ["4", "failed", "0.5", "0.001*", "1*"]


def row(task, problems=(), params=None, **metrics):
    fields = {"state": "succeeded", "params": params or {}, "file": None, "note": None}
    return gpulane.TaskResult(task=task, metrics=metrics, problems=problems, **fields)


def test_text_and_gaps_never_rank_above_numbers():
    rows = [row(0, x="n/a"), row(1, x=None), row(2, x="10"), row(3, x=9), row(4, x="nan")]
    assert [each.task for each in ranked(rows, "x", descending=False)] == [3, 2, 4, 0, 1]
    assert [each.task for each in ranked(rows, "-x", descending=False)] == [2, 3, 4, 0, 1]


def test_numbers_in_text_rank_as_numbers():
    for texts in (["9.5%", "85%", "nan%"], ["tensor(9.)", "tensor(10.)", "tensor(nan)"]):
        rows = [row(task, x=text) for task, text in enumerate(texts)]
        assert [each.task for each in ranked(rows, "-x", descending=False)] == [1, 0, 2]


def test_another_metric_spoils_a_row_if_it_is_nan_but_not_if_it_is_infinite():
    rows = [row(n, ("not_finite",), loss=n, norm=float(x)) for n, x in enumerate(["nan", "inf"])]
    rows.append(row(2, loss=2))
    assert [each.task for each in ranked(rows, "loss", descending=False)] == [1, 2, 0]


def test_lines_of_commands_are_shown_and_a_loss_that_stops_is_not_best(client):
    lines = [rf"printf 'n,loss\n1,{end}\n' >out{{{{task}}}}.csv" for end in (r"0.1\n2,", "0.5")]
    client.run(commands=lines, gpus=0)
    found = [(row.params["command"], row.problems) for row in client.results(1, sort="loss")]
    assert found == [(lines[1], ()), (lines[0], ("stopped",))]


def test_a_value_that_is_text_yields_to_the_metric_of_its_name():
    rows = [row(0, params={"loss": "l1"}, loss=2), row(1, params={"loss": "mse"}, loss=1)]
    assert ranked(rows, "loss", descending=False)[0].task == 1
    assert ranked(rows, "params.loss", descending=False)[0].task == 0


@pytest.mark.long
def test_the_obvious_file_is_found_or_the_choices_are_named(client, printed, monkeypatch):
    script = """mkdir -p logs/v$$; printf 'loss\\n%s\\n' $lr >logs/v$$/metrics.csv
        echo '{"n": 1}' | tee hparams.json samples.jsonl a_$lr.txt"""
    client.run(command=script, sweep={"lr": [0.1, 0.2]}, outputs=["samples.jsonl"], gpus=0)
    assert brief(client.results(1)) == [({"loss": 0.1},), ({"loss": 0.2},)]
    assert "samples.jsonl" in client.notices[-1]
    assert client.results(1, file="metrics.csv") == client.results(1)
    assert brief(client.results(1, file="a_{{lr}}.*")) == [({"n": 1},)] * 2
    assert brief(client.results(1, file="absent")) == [({}, "no_file")] * 2
    wide = json.dumps({f"metric_{n}": n for n in range(50)})
    client.run(command=f"echo '{wide}' | tee a.json b.json", outputs=["*.json"], gpus=0)
    assert "could be in a.json, b.json" in printed("2", code=2)
    monkeypatch.setenv("COLUMNS", "80")
    lines = printed("2", "--from", "a.json").splitlines()
    assert max(map(len, lines)) <= 80 and "metric_39" in lines[-2]


def test_an_input_is_no_result_and_an_earlier_attempt_s_file_is_marked(client, user):
    user.write("metrics.json", '{"loss": 0}')
    script = """case $GPULANE_TASK$GPULANE_ATTEMPT in
        11) echo '{"loss": 1}' >metrics.json; exit 1 ;; 21) echo '{"loss": 2}' >metrics.json ;;
    esac"""
    client.run(command=script, array=3, retries=1, inputs=["."], outputs=["metrics.json"], gpus=0)
    expected = [({"loss": 2},), ({"loss": 1}, "earlier_attempt"), ({}, "no_file")]
    assert brief(client.results(1, sort="loss")) == expected
    # The copies here stand in for files that the target has lost, unless they were edited.
    shutil.rmtree(next(user.home.glob("jobs/1-*/work")))
    user.write("gpulane-out/1/1/metrics.json", '{"loss": -1}')
    assert brief(client.results(1)) == [({}, "no_file"), ({}, "no_file"), ({"loss": 2},)]


def test_in_place_a_file_is_a_task_s_own_only_by_name_and_time(client, user):
    user.write("runs/2/m.json", '{"loss": 0}')
    time.sleep(0.03)  # files are dated by a coarse clock
    script = """echo '{"loss": 0}' >shared.csv; [ "$n" != 2 ] || exit 0
        mkdir -p "runs/$n"; ln -s m.json "runs/$n/l"
        echo "{\\"n\\": \\"$n\\"}" >"runs/$n/m.json" """
    client.run(command=script, sweep={"n": ["1", "10", "2", "*"]}, gpus=0)
    own = [({"n": "1"},), ({"n": "10"},), ({}, "not_its_own"), ({"n": "*"},)]
    for pattern in ("runs/{{n}}/m.json", "runs/{{n}}*/*.json", f"{user.folder}/**/{{{{n}}}}/m.*"):
        assert brief(client.results(1, file=pattern)) == own
    assert client.results(1, file="runs/{{n}}/l")[0].metrics == {"n": "1"}
    for pattern in ("shared.csv", "runs/*/m.json"):
        assert brief(client.results(1, file=pattern)) == [({}, "shared")] * 4
    until(lambda: time.time() > client.status(1).ended + 0.3)
    user.write("runs/1/m.json", '{"n": "a later job"}')
    assert "has changed since" in client.results(1, file="runs/{{n}}/m.json")[0].note


def test_an_sbatch_array_s_files_are_found_by_its_own_indices(client, user):
    command = "echo $SLURM_ARRAY_TASK_ID >score_$SLURM_ARRAY_TASK_ID.csv"
    status = client.run(user.write("job.sbatch", f"#!/bin/sh\n#SBATCH --array=1,2,10\n{command}\n"))
    assert [task.params for task in status.tasks] == [{"index": n} for n in ("1", "2", "10")]
    rows = client.results(1, file="score_{{index}}.csv")
    assert brief(rows) == [({"value": n},) for n in (1, 2, 10)]


@pytest.mark.long
def test_in_place_a_name_is_guessed_only_where_it_can_t_be_chance(client):
    client.run(command="echo $GPULANE_TASK >out_$GPULANE_TASK.csv", array=2, gpus=0)
    assert brief(client.results(1)) == [({"value": 0},), ({"value": 1},)]
    client.run(command="echo 1 >result_$((1 - GPULANE_TASK)).csv", array=2, gpus=0)
    with pytest.raises(gpulane.BadInput, match=r"could be in result_\{\{task\}\}.csv"):
        client.results(2)
    grid = {"a": [0.1, 0.2], "b": [0.1, 0.2]}
    client.run(command="echo 1 >score_${b}_$a.csv", sweep=grid, gpus=0)
    with pytest.raises(gpulane.BadInput) as unclear:
        client.results(3)
    assert "score_{{a}}_{{b}}" in str(unclear.value) and "score_{{b}}_{{a}}" in str(unclear.value)


@pytest.mark.long
def test_running_tasks_have_rows_and_a_job_beside_them_is_named(client, user):
    script = "printf 'step,loss\\n1,0.5\\n2,0.4' >metrics.csv; sleep 600"
    client.submit(command=script, array=2, max_parallel=1, outputs=["model"])
    [first, second] = until(lambda: (rows := client.results(1))[0].metrics and rows)
    assert (first.state, first.metrics) == ("running", {"step": 1, "loss": 0.5})
    assert (second.state, second.problems) == ("pending", ("no_file",))
    client.submit(command="echo 1 >score.csv; sleep 600")
    until(lambda: client.results(2)[0].metrics)
    client.run(command="echo 2 >score.csv")
    assert client.results(2)[0].note == "job 3 may have written score.csv too"
    client.cancel(1, 2)


@pytest.mark.long
def test_the_first_release_s_jobs_have_results_and_can_be_shown(client, user):
    old = released(user)
    old("run", "--sweep", "lr=2,1", "--output", "m.csv", "-c", 'printf "loss\\n$lr\\n" >m.csv')
    old("run", "--sweep", "lr=0.5", "-c", 'printf "loss\\n$lr\\n" >"m$lr.csv"')
    ranks = [(row.params, row.metrics) for row in client.results(1, sort="loss")]
    assert ranks == [({"lr": "1"}, {"loss": 1}), ({"lr": "2"}, {"loss": 2})]
    assert brief(client.results(2, file="m{{lr}}.csv")) == [({"loss": 0.5},)]
    assert client.show(1).git is None
    assert client.run(user.write("again.yaml", client.show(1).text)).counts == {"succeeded": 2}


def test_long_texts_are_cut_to_where_they_differ(client, printed):
    path = "/scratch/projects/vision/checkpoints/of/all/runs/$pet/and/then/some/more/final.ckpt"
    script = f"""echo "{{\\"best\\": \\"{path}\\"}}" >metrics.json"""
    client.run(command=script, sweep={"pet": ["cats", "dogs"]}, outputs=["metrics.json"], gpus=0)
    cells = [line.split()[-1] for line in printed("1").splitlines()[1:]]
    assert cells == ["…/cats/…/final.ckpt", "…/dogs/…/final.ckpt"]
