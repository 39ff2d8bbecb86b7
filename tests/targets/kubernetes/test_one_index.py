"""Cancelling one index of a Job that gpulane's launcher doesn't rule alone."""

import pytest

from tests.harness import until

pytestmark = pytest.mark.pool("kubernetes")

MANIFEST = """\
apiVersion: batch/v1
kind: Job
metadata: {name: strict}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 1
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: %s
          command: [sh, -c, 'i=$JOB_COMPLETION_INDEX; echo "index $i"; [ $i = 2 ] || sleep 600']
"""


def test_a_manifest_that_allows_no_failure_goes_on(user, space):
    user.write("job.yaml", MANIFEST % user.bed.env["TEST_IMAGE"])
    job = user.submit("job.yaml")
    user.until_output(job, "index 0")
    user.gpulane("cancel", job, "--task", "0-1")
    tasks = user.json("wait", job, code=130)["tasks"]
    assert [task["state"] for task in tasks] == ["cancelled", "cancelled", "succeeded"]
    assert user.gpulane("logs", job).stdout == "index 0\nindex 2\n"


def test_an_image_s_own_command_is_cancelled_once_it_has_a_pod(user, space):
    job = user.submit("--image", "localhost/pause:1", "--array", "3", "--max-parallel", "2")
    until(lambda: user.status(job)["counts"].get("running") == 2)
    assert "yet to make" in user.gpulane("cancel", job, "--task", "2", code=2).stderr
    user.gpulane("cancel", job, "--task", "0")
    first, second, _ = user.status(job)["tasks"]
    assert (first["reason_code"], second["state"]) == ("cancelled", "running")
