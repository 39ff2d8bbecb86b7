"""Every page and action of Deployments, before an API server that refuses, hangs or is dead."""

import json
import re
from pathlib import Path

import pytest

from tests.harness import until
from tests.targets.kubernetes.conftest import fresh_space
from tests.web.deploying import IMAGE, ONE_GPU, container, deployment, manifest, text
from tests.web.visitor import Visitor, open_console

pytestmark = pytest.mark.pool("kubernetes")
ADMISSION = "admissionregistration.k8s.io/v1"
PASTED = text(manifest("ConfigMap", "typed", data={"a": "b"}))
SETTINGS = {"replicas": "0", "image": "typed:1", "command": "echo typed", "gpus": "1"}
PAGES = ["/deployments", "/deployment/web", "/object/ConfigMap/notes"]
RECOVERED = dict(zip(PAGES, ("notes ConfigMap", "scaled to zero", "a: b"), strict=True))
ASKING_PAGES = [f"{page}/{step}" for page in PAGES[1:] for step in ("edit", "delete")]


@pytest.fixture
def space(bed, user):
    """A namespace with a Deployment and a ConfigMap, in a kubeconfig that a test may rewrite."""
    with fresh_space(bed) as space:
        web = deployment("web", container("main", resources=ONE_GPU))
        web["spec"]["replicas"] = 0
        notes = manifest("ConfigMap", "notes", data={"a": "b"})
        user.gpulane("deploy", "-", "-n", space.name, input=text(web, notes))
        user.env["KUBECONFIG"] = str(log_in(user, space, "KUBECONFIG"))
        yield space


def log_in(user, space, variable, token=None):
    config = json.loads(user.bed.admin(["cat", user.bed.env[variable]]))
    config["contexts"][0]["context"]["namespace"] = space.name
    if token:
        config["users"][0]["user"]["token"] = token
    return Path(user.write("kubeconfig", json.dumps(config)))


def forms_of(console):
    """Each form's address, with what is typed into it."""
    opened = console.get("/deployment/web/edit").typed("opened")
    notes = console.get("/object/ConfigMap/notes/edit")
    version = re.search(r"version=(\w+)", notes.html)[1]
    return {
        "/deployments/new": {"name": "typed", **SETTINGS},
        "/deployments/new?from=yaml": {"YAML": PASTED},
        "/deployment/web/edit": {"opened": opened, **SETTINGS},
        f"/object/ConfigMap/notes/edit?version={version}": {"YAML": notes.typed("YAML") + "#"},
        "/deployment/web/scale": {"replicas": "2"},
        "/deployment/web/expose": {"port": "81", "target_port": "82"},
    }


def check_actions(console, forms, words):
    for path, typed in forms.items():
        answer = console.post(path, typed)
        assert words in answer.text and answer.status == 422, (path, answer.text)
        assert {name: answer.typed(name) for name in typed} == typed, path
    for path in PAGES[1:]:
        assert words in console.post(f"{path}/delete").text, path


def check_previews(console, forms, words):
    for path, typed in list(forms.items())[:4]:
        page, _, query = path.partition("?")
        until(lambda: words in console.post(f"{page}/preview?{query}", typed).text, path)  # noqa: B023


def check_pages(console, words):
    console.post("/deployments/again")
    for path in PAGES:
        page = console.until(path, words)
        assert "Try again" in page.text, path
        assert not re.search(r'badge |id="counts"|id="objects"|id="manifest"', page.html), path
    for path in ASKING_PAGES:
        assert words in console.get(path).text, path


def check_recovery(console):
    console.post("/deployments/again")
    for path, words in RECOVERED.items():
        console.until(path, words)


def test_a_refusing_or_dead_server_is_named_and_nothing_stale_or_typed_is_lost(user, bed, space):
    with Visitor(*open_console(user)) as console:
        check_recovery(console)
        forms = forms_of(console)
        bed.pool.stop_controller()
        try:
            for check in (check_actions, check_previews):
                check(console, forms, "doesn't answer")
            check_pages(console, "doesn't answer")
        finally:
            bed.pool.start_controller()

        log_in(user, space, "KUBECONFIG", token="expired")
        for check in (check_actions, check_previews):
            check(console, forms, "doesn't accept your credentials")
        check_pages(console, "doesn't accept your credentials")

        log_in(user, space, "TEST_LIMITED_KUBECONFIG")
        for check in (check_actions, check_previews):
            check(console, forms, "doesn't let student")
        check_pages(console, "doesn't let student")

        log_in(user, space, "KUBECONFIG")
        check_recovery(console)
        assert space.names("deployments,services") == ["deployment.apps/web"]
        assert "Sent ConfigMap typed" in console.post(*[*forms.items()][1]).text


def test_a_hanging_server_shows_nothing_stale_and_holds_up_no_other_page(user, bed, space):
    def is_slow(path):
        return "slow to answer" in console.get(path).text

    with Visitor(*open_console(user)) as console:
        check_recovery(console)
        with bed.pool.hanging_controller():
            until(lambda: sum(map(is_slow, PAGES)) == len(PAGES), "each page to say so")
            for path in PAGES:
                assert not re.search(r'badge |id="counts"|id="manifest"', console.get(path).html)
            assert console.get("/deployments/new").status == 200
        for path, words in RECOVERED.items():
            console.until(path, words)


def test_an_admission_policy_s_refusal_is_given_in_its_own_words(user, bed, space):
    rule = {"apiGroups": ["", "apps"], "apiVersions": ["v1"], "operations": ["*"]}
    rule["resources"] = ["deployments", "deployments/scale", "services", "configmaps"]
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "message": "frozen for the audit"}],
    }
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}}}
    binding = {"policyName": space.name, "validationActions": ["Deny"], "matchResources": here}
    trial = ["-n", space.name, "create", "deployment", "a", f"--image={IMAGE}", "--dry-run=server"]
    with Visitor(*open_console(user)) as console:
        forms = forms_of(console)
        space.create(ADMISSION, "ValidatingAdmissionPolicy", space.name, spec=policy)
        space.create(ADMISSION, "ValidatingAdmissionPolicyBinding", space.name, spec=binding)
        try:
            until(lambda: not bed.pool.tries(*trial), "the policy to be in force")
            for check in (check_actions, check_previews):
                check(console, forms, "frozen for the audit")
        finally:
            kinds = "validatingadmissionpolicy,validatingadmissionpolicybinding"
            space.kubectl("delete", kinds, space.name)
            until(lambda: bed.pool.tries(*trial), "the policy to lapse")
        assert "Saved web" in console.post(*[*forms.items()][2]).text
