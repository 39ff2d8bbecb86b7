import json


def test_a_hostile_value_is_data_in_env_setup_and_shell_text(site):
    value = "a,  'b' $(exit 9) `c` \\ * $HOME"
    flags = ["--sweep", f'optimizer.lr="{value}"', "--env", "RUN={{task}}:{{optimizer.lr}}"]
    flags += ["--setup", "early={{optimizer.lr}}"]
    script = """printf '%s\\n' "$RUN" "$early" '{{optimizer.lr}}' "$optimizer_lr" """
    done = site.gpulane("run", "--json", *flags, "-c", script)
    assert f"0:{value}\n{value}\n{value}\n{value}\n" in done.stderr
    assert json.loads(done.stdout)["tasks"][0]["params"] == {"optimizer.lr": value}
