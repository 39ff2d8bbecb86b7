import json
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.harness import until
from tests.targets.kubernetes import conftest as kubernetes
from tests.web.chromium import chromium_page, click, fill
from tests.web.deploying import IDLE, IMAGE, ONE_GPU, container, deployment, manifest, text
from tests.web.visitor import open_console

pytestmark = pytest.mark.pool("kubernetes")
RESOURCE = """\
apiVersion: extensions/v1beta1
kind: Deployment
metadata: {name: by-yaml}
spec:
  template:
    metadata: {labels: {app: by-yaml}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: nvidia/cuda:8.0-runtime
          command: [sh, -c, "echo from yaml; exec sleep 600"]
          resources: {limits: {nvidia.com/gpu: 1}}
"""


@pytest.fixture(scope="module")
def _browser():
    with ExitStack() as stack:
        yield stack, []


@pytest.fixture
def page(bed, _browser, tmp_path):
    """One browser serves all these tests."""
    stack, pages = _browser
    if not pages:
        pages.append(stack.enter_context(chromium_page(bed, tmp_path)))
    yield pages[0]
    pages[0].goto("about:blank")


space = kubernetes.space


def enter(page, user):
    address = open_console(user)[0]
    page.goto(address.replace("/?", "/deployments?"))
    return address


def visit(page, name):
    click(page, "link", "Deployments")
    click(page, "link", name)


def paste(page, typed):
    click(page, "link", "Deployments")
    click(page, "link", "Create resource")
    fill(page, YAML=typed)
    click(page, "button", "Create")


def reload_until(page, selector):
    """Without scripts, a page that is still asking the cluster stays so."""
    until(lambda: page.locator(selector).count() or not page.reload(), selector)


def stored(space, reference):
    return json.loads(space.kubectl("get", reference, "-o=json"))


def test_a_missing_image_is_corrected_in_the_filled_form_and_the_result_managed(user, space, page):
    enter(page, user)
    click(page, "link", "Create Deployment")
    command = "trap exit TERM; echo serving $MODE; httpd -f -p 8000 & wait"
    typed = {"Image": "No/Such:1", "Command": command, "Port": "8000", "Environment": "MODE=$(a)"}
    fill(page, Name="web", **typed)
    fill(page, GPUs="0", Replicas="1.5")
    with page.expect_navigation():
        click(page, "button", "Create")
    for label, error in {"GPUs": "0 is outside the limits", "Replicas": "not a whole"}.items():
        expect(page.get_by_label(label)).to_have_accessible_description(re.compile(error))
    fill(page, GPUs="1", Replicas="1")
    expect(page.locator("#preview")).to_contain_text("nvidia.com/gpu")
    click(page, "button", "Create")
    expect(page.locator("#trouble")).to_contain_text("No/Such:1 can't be pulled")
    expect(page.locator("main .good")).to_have_count(0)

    click(page, "link", "Correct it")
    for label, value in typed.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    fill(page, Image=IMAGE)
    expect(page.locator("#preview ins")).to_have_text(re.compile(f"image: {IMAGE}"))
    click(page, "button", "Save")
    expect(page.locator("#state")).to_have_text("available")
    expect(page.locator("#pods")).to_contain_text("A100")
    expect(page.locator("#log pre")).to_have_text("serving $(a)")

    click(page, "button", "Expose")
    expect(page.locator("#facts")).to_contain_text(re.compile(r"ClusterIP [\d.]+, port 8000"))
    fill(page, Port="80", **{"Container port": "9000"})
    click(page, "button", "Expose")
    expect(page.locator("#question del").first).to_contain_text("port: 8000")
    assert stored(space, "service/web")["spec"]["ports"][0]["port"] == 8000
    click(page, "button", "Replace")
    lost = "nothing listens on port 9000, but the Pod listens on 8000"
    expect(page.locator("#trouble")).to_contain_text(lost)

    fill(page, Replicas="-1")
    click(page, "button", "Scale")
    expect(page.get_by_label("Replicas")).to_have_accessible_description(re.compile("outside"))
    fill(page, Replicas="3")
    click(page, "button", "Scale")
    expect(page.locator("#trouble")).to_contain_text(re.compile("What holds it up.*GPU", re.S))
    click(page, "button", "Delete")
    expect(page.get_by_text("Deleted web.")).to_be_visible()
    assert space.names("deployments") == []


def test_a_deployment_that_was_deleted_is_gone(user, space, page):
    enter(page, user)
    paste(page, RESOURCE)
    expect(page.get_by_role("status").first).to_contain_text("apps/v1")
    expect(page.locator("#log pre")).to_have_text("from yaml")
    expect(page.locator("#state")).to_have_text("available")
    listing = page.context.browser.new_context(
        storage_state=page.context.storage_state(), java_script_enabled=False
    ).new_page()
    listing.goto(page.url)
    click(listing, "link", "Deployments")
    reload_until(listing, "#deployment-by-yaml")
    expect(listing.locator("#deployment-by-yaml .number")).to_have_text(["1"] * 5)

    space.kubectl("delete", "deployment", "by-yaml")
    expect(page.get_by_role("heading", name="It is gone")).to_be_visible()
    click(listing, "link", "by-yaml")
    reload_until(listing, "#gone")
    for each in (page, listing):
        expect(each.locator("#state")).to_have_text("gone")
        expect(each.locator("main .good, #counts, #pods, #changes")).to_have_count(0)
    listing.context.close()


def test_an_edit_drops_nothing_and_asks_before_it_overwrites(user, space, page):
    secret = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "k"}}}
    main = container(
        "main",
        resources=ONE_GPU,
        env=[secret, {"name": "MODE", "value": "old"}],
        livenessProbe={"exec": {"command": ["true"]}},
        volumeMounts=[{"name": "data", "mountPath": "/data"}],
    )
    rich = deployment("rich", container("proxy"), main, volumes=[{"name": "data", "emptyDir": {}}])
    rich["metadata"]["labels"] = {"team": "vision"}
    rich["spec"]["paused"] = True  # so that no Pod is needed
    space.kubectl("apply", "-f-", input=text(rich))
    enter(page, user)
    click(page, "link", "rich")
    click(page, "link", "Edit")
    expect(page.get_by_label("Environment")).to_have_value("MODE=old")
    space.kubectl("scale", "deployment/rich", "--replicas=2")
    space.kubectl("label", "deployment/rich", "late=yes")
    wanted = stored(space, "deployment/rich")
    fill(page, Environment="MODE=new")
    click(page, "button", "Save")
    expect(page.get_by_text("Saved rich.")).to_be_visible()
    wanted["spec"]["template"]["spec"]["containers"][1]["env"][1]["value"] = "new"
    now = stored(space, "deployment/rich")
    assert now["spec"] == wanted["spec"]
    assert all(now["metadata"][key] == wanted["metadata"][key] for key in ("labels", "annotations"))

    click(page, "link", "Edit")
    fill(page, Image="mine:1")
    space.kubectl("set", "image", "deployment/rich", "main=theirs:1")
    click(page, "button", "Save")
    expect(page.locator("#question")).to_contain_text("else has changed its image")
    expect(page.locator("#question del")).to_contain_text("theirs:1")
    click(page, "button", "Overwrite")
    expect(page.locator("#facts")).to_contain_text("mine:1")

    click(page, "link", "Edit")
    click(page, "link", "YAML")
    box = page.get_by_role("textbox", name="YAML")
    box.fill(box.input_value().replace("team: vision", "team: speech"))
    space.kubectl("label", "deployment/rich", "later=yes")
    click(page, "button", "Save")
    expect(page.locator("#question del").first).to_contain_text("later")
    space.kubectl("label", "deployment/rich", "later-")
    click(page, "button", "Save")
    expect(page.get_by_text("Saved rich.")).to_be_visible()
    assert stored(space, "deployment/rich")["metadata"]["labels"]["team"] == "speech"

    click(page, "link", "Edit")
    click(page, "link", "YAML")
    box.fill(box.input_value().replace("app: rich", "app: poor"))
    click(page, "button", "Save")
    expect(page.get_by_text("delete the Deployment rich and create it anew")).to_be_visible()
    visit(page, "rich")

    click(page, "link", "Delete…")
    expect(page.get_by_text("gpulane didn't apply this Deployment")).to_be_visible()
    assert space.names("deployments") == ["deployment.apps/rich"]


def test_a_failed_save_keeps_its_error_until_the_form_is_changed(user, space, page):
    space.kubectl("apply", "-f-", input=text(deployment("web", container("a", resources=ONE_GPU))))
    tab = page.context.browser.new_context().new_page()
    tab.clock.install()
    enter(tab, user)
    click(tab, "link", "web")
    click(tab, "link", "Edit")
    fill(tab, Image="late:1")
    expect(tab.locator("#preview ins")).to_contain_text("late:1")
    space.kubectl("delete", "deployment/web")
    with tab.expect_navigation():
        click(tab, "button", "Save")
    expect(tab.locator("[data-without-script]")).to_be_hidden()
    with tab.expect_request(re.compile("/preview")) as first:
        tab.clock.run_for(1000)
        expect(tab.locator("#form-notes")).to_contain_text("no deployment 'web'")
        fill(tab, Image="later:1")
    assert "later" in first.value.post_data
    tab.context.close()


def test_a_name_in_use_is_replaced_only_when_asked_to_even_without_scripts(user, space, page):
    space.kubectl("create", "secret", "generic", "key", "--from-literal=token=hunter2")
    space.kubectl("create", "deployment", "web", "--image=theirs:1", "--replicas=0")
    plain = page.context.browser.new_context(java_script_enabled=False).new_page()
    enter(plain, user)
    paste(plain, text(manifest("Secret", "key", stringData={"token": "letmein"})))
    question = plain.locator("#question")
    expect(question).to_contain_text(re.compile("key.*which gpulane didn't apply.*new value", re.S))
    assert not re.search("hunter2|aHVudGVyMg|letmein|bGV0bWVpbg", question.text_content())
    space.kubectl("label", "secret/key", "changed=meanwhile")
    click(plain, "button", "Replace")
    expect(question).to_contain_text("meanwhile")  # what it showed no longer held
    assert stored(space, "secret/key")["data"] == {"token": "aHVudGVyMg=="}
    click(plain, "button", "Replace")
    expect(plain.get_by_text("replacing Secret key")).to_be_visible()
    assert stored(space, "secret/key")["data"] == {"token": "bGV0bWVpbg=="}
    assert "bGV0bWVpbg" not in plain.content()

    click(plain, "link", "Deployments")
    click(plain, "link", "Create Deployment")
    fill(plain, Name="web", Image="mine:1", Replicas="0")
    for _ in range(2):  # Enter is no consent
        with plain.expect_navigation():
            plain.get_by_label("Image").press("Enter")
        expect(question.locator("ins", has_text="image: mine:1")).to_be_visible()
    click(plain, "button", "Replace")
    reload_until(plain, "#facts")
    expect(plain.locator("#facts")).to_contain_text("mine:1")
    expect(plain.get_by_role("button", name="Delete")).to_have_count(0)
    click(plain, "link", "Delete…")
    click(plain, "button", "Delete")
    expect(plain.get_by_text("Deleted web.")).to_be_visible()
    assert space.names("deployments") == []
    plain.context.close()


def test_pasted_objects_are_listed_and_deleted_by_a_limited_user(user, bed, page):
    user.env["KUBECONFIG"] = bed.env["TEST_LIMITED_KUBECONFIG"]
    pod = {"containers": [container("main", f"echo holding; {IDLE}", resources=ONE_GPU)]}
    service = {"selector": {"app": "nobody"}, "ports": [{"port": 80}]}
    with kubernetes.fresh_space(bed) as other:
        other.kubectl("create", "rolebinding", "s", "--clusterrole=edit", "--user=student")
        other.kubectl("create", "configmap", "not-ours")
        enter(page, user)
        paste(
            page,
            text(
                manifest("Pod", "holder", other.name, spec=pod),
                manifest("Service", "front", spec=service),
                manifest("NetworkPolicy", "wall", other.name, "networking.k8s.io/v1", spec={}),
            ),
        )
        rows = page.locator("#objects tbody tr")
        expect(rows.locator("th")).to_have_text(["front", "wall", "holder"])
        expect(rows.nth(0)).to_contain_text("No Pod has the labels that it selects: app=nobody")
        expect(rows.nth(2)).to_contain_text(re.compile(f"{other.name}.*Running.*1 GPU", re.S))
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.set_viewport_size({"width": 1280, "height": 720})
        click(page, "link", "holder")
        expect(page.locator("#log pre")).to_have_text("holding")
        expect(page.locator("#pods")).to_contain_text("A100")

        page.goto(page.url.replace("Pod/holder", "ConfigMap/not-ours/delete"))
        expect(page.locator("main")).to_contain_text("gpulane didn't apply the ConfigMap not-ours")
        expect(page.get_by_role("button", name="Delete")).to_have_count(0)
        for title in ("Pod holder", "Service front", "NetworkPolicy wall"):
            visit(page, f"Delete the {title}")
            click(page, "button", "Delete")
            expect(page.get_by_text(f"Deleted {title.replace(' ', '/')}.")).to_be_visible()
        until(lambda: not other.names("pods,networkpolicies"), "the objects to go")
        assert not bed.pool.kubectl("get", "services", "-n", "team", "-o=name")


def test_each_failure_shows_its_cause_and_its_container_s_log(user, space, page):
    eat = "echo eating; exec python3 -c \"b'x' * (400 << 20)\""
    probe = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    serve = "echo on 9000; httpd -f -p 9000"
    lacking = {"envFrom": [{"secretRef": {"name": "absent"}}]}
    once = f"mkdir /dev/shm/ran 2>&- && echo first && exit 5; echo second; {IDLE}"
    manifests = [
        deployment("exits", container("main", "echo no model; exit 3", resources=ONE_GPU)),
        deployment("init", container("main"), initContainers=[container("get", "echo 404; false")]),
        deployment(
            "side",
            container("main", f"echo fine; {IDLE}"),
            container("cache", eat, resources={"limits": {"memory": "50Mi"}}),
        ),
        deployment("port", container("main", serve, readinessProbe=probe)),
        deployment("secret", container("main", **lacking)),
        deployment("typo", container("main") | {"command": ["pyhton"]}),
    ]
    enter(page, user)
    # A restart shows for a minute, so this one goes before the others slow the node down.
    paste(page, text(deployment("again", container("main", once)), manifests.pop()))
    expect(page.get_by_text("Sent Deployment again")).to_be_visible()
    row = page.locator("#deployment-again")
    expect(row).to_contain_text(re.compile("not steady.*exit code 5"))
    expect(row.locator(".good")).to_have_count(0)
    visit(page, "again")
    expect(page.locator("#state")).to_have_text("not steady")
    expect(page.locator("#trouble")).to_contain_text("exit code 5 and was restarted")
    expect(page.locator("#log pre")).to_have_text("first")
    click(page, "link", "Latest run")
    expect(page.locator("#log pre")).to_have_text("second")
    paste(page, text(*manifests))
    for name, cause, log in [
        ("secret", "Create the Secret absent", None),
        ("typo", 'container main can\'t start: exec: "pyhton"', None),
        ("exits", "container main .*exit code 3", "no model"),
        ("init", "init container get .*exit code 1", "404"),
        ("port", "nothing listens on port 8000, but the Pod listens on 9000", "on 9000"),
        ("side", "container cache ran out of memory.*limit of 50Mi", "eating"),
    ]:
        visit(page, name)
        expect(page.locator("#trouble")).to_contain_text(re.compile(cause))
        if log:
            expect(page.locator("#log pre")).to_have_text(log)
        assert not re.search(r"nvidia-smi fails|--memory", page.locator("main").text_content())
    page.get_by_role("navigation", name="Containers").get_by_role("link", name="main").click()
    expect(page.locator("#log pre")).to_have_text("fine")
    click(page, "link", "Correct it")
    expect(page.get_by_role("textbox", name="YAML")).to_have_value(re.compile("memory: 50Mi"))
