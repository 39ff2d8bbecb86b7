import pytest

from gpulane.cli import output


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_json_that_is_printed_bit_by_bit_reads_as_if_printed_whole(capsys, monkeypatch, count):
    def printed(kind):
        def job():
            tasks = [{"index": n, "gpus": ["a\nb"]} for n in range(count)]
            return {"counts": {"failed": 1}, "tasks": kind(tasks), "hints": []}

        output.print_json(job())
        output.print_json([job(), job()])
        return capsys.readouterr().out

    monkeypatch.setattr(output, "_PAGE", 2)
    assert printed(iter) == printed(list)


def test_a_long_table_is_aligned_throughout(capsys, monkeypatch):
    monkeypatch.setattr(output, "_PAGE", 2)
    output.print_table(["A", "B", "C"], iter([[1, None, ""], [2, None, ""], [333, None, "x"]]))
    assert capsys.readouterr().out == "A    C\n1\n2\n333  x\n"


def test_every_task_of_a_large_job_is_listed(user):
    holder = user.submit("--gpus", "4", "--", "sleep", "600")
    job = user.submit("--array", "6001", "--", "true")
    user.gpulane("cancel", job)
    assert user.json("retry", job)["counts"] == {"pending": 6001}
    user.gpulane("cancel", job, holder)
    expected = [(index, 2, "cancelled") for index in range(6001)]
    for status in (user.status(job), user.json("wait", job, holder, code=130)[0]):
        assert [(t["index"], t["attempt"], t["state"]) for t in status["tasks"]] == expected
    assert user.gpulane("status", "--all", job).stdout.count("  cancelled  2\n") == 6001
