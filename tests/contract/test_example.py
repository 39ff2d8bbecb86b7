import json
import shutil
from pathlib import Path


def test_the_readme_s_example_runs_unchanged(site):
    shutil.copytree(Path(__file__).parents[2] / "examples/sweep", site.folder, dirs_exist_ok=True)
    assert site.gpulane("run", "job.yaml").stdout.count("loss") == 6
    results = [json.loads(site.read(f"gpulane-out/1/{task}/result.json")) for task in range(6)]
    assert [result["lr"] for result in results] == [0.01, 0.03, 0.1, 0.3, 0.6, 0.8]
    assert results[-1]["loss"] < results[0]["loss"] / 10
    ranked = site.json("results", "fit", "--sort", "loss")
    assert [(row["params"]["lr"], row["metrics"]["loss"]) for row in ranked] == [
        (str(result["lr"]), result["loss"]) for result in reversed(results)
    ]
