import re

import pytest
from playwright.sync_api import expect

from tests.web.chromium import chromium_page
from tests.web.visitor import open_console

pytestmark = pytest.mark.testbed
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


@pytest.fixture
def page(user, tmp_path):
    with chromium_page(user.bed, tmp_path) as page:
        yield page


def click(page, role, name):
    page.get_by_role(role, name=name, exact=True).first.click()


def fill(page, **fields):
    for label, text in fields.items():
        page.get_by_label(label, exact=True).fill(text)


@pytest.mark.pool("kubernetes")
def test_deployments_are_created_by_form_and_by_yaml(user, bed, page):
    page.goto(open_console(user)[0])
    try:
        create_by_form(page)
        create_by_yaml(page)
        click(page, "link", "Deployments")
        expect(page.locator("thead")).to_contain_text(re.compile("DESIRED.*AVAILABLE", re.S))
        for name in ("by-form", "by-yaml"):
            expect(page.locator(f"#deployment-{name} .number")).to_have_text(["1"] * 5)
        expose_scale_and_delete(page, bed)
    finally:
        bed.pool.kubectl("delete", "deployment", "by-form", "by-yaml", "--ignore-not-found")
        bed.wait_for("the Pods to go", lambda: "by-" not in bed.pool.kubectl("get", "pods"))


def create_by_form(page):
    click(page, "link", "Deployments")
    click(page, "link", "Create Deployment")
    command = "trap exit TERM; echo serving; httpd -f -p 8000 & wait"
    fill(page, Name="by-form", Image="nvidia/cuda:8.0-runtime", Command=command, Port="8000")
    for wrong, error in {"0": "0 is outside the limits", "1.5": "not a whole number"}.items():
        fill(page, GPUs=wrong)
        click(page, "button", "Create")
        expect(page.get_by_label("GPUs")).to_have_accessible_description(re.compile(error))
    fill(page, GPUs="1")
    expect(page.locator("#preview")).to_contain_text("nvidia.com/gpu")
    click(page, "button", "Create")
    expect(page.locator("#state")).to_have_text("available")
    expect(page.locator("#pods")).to_contain_text("A100")
    expect(page.locator("#log pre")).to_have_text("serving")


def create_by_yaml(page):
    click(page, "link", "Deployments")
    click(page, "link", "Create resource")
    fill(page, YAML=RESOURCE)
    click(page, "button", "Create")
    expect(page.get_by_role("status").first).to_contain_text("apps/v1")
    expect(page.locator("#log pre")).to_have_text("from yaml")


def expose_scale_and_delete(page, bed):
    click(page, "link", "by-form")
    click(page, "button", "Expose")
    expect(page.locator("#facts")).to_contain_text(re.compile(r"ClusterIP [\d.]+, port 8000"))
    fill(page, Replicas="-1")
    click(page, "button", "Scale")
    expect(page.get_by_label("Replicas")).to_have_accessible_description(re.compile("outside"))
    fill(page, Replicas="2")
    click(page, "button", "Scale")
    expect(page.locator("#trouble")).to_contain_text(re.compile("What holds it up.*GPU", re.S))
    click(page, "button", "Delete")
    expect(page.get_by_text("Deleted by-form.")).to_be_visible()
    assert "by-form" not in bed.pool.kubectl("get", "deployments")


@pytest.mark.pool("kubernetes")
def test_a_refusal_by_kubernetes_is_shown_plainly(user, bed, page):
    user.env["KUBECONFIG"] = bed.env["TEST_LIMITED_KUBECONFIG"]
    page.goto(open_console(user)[0])
    click(page, "link", "Deployments")
    expect(page.get_by_text("No Deployments in this namespace")).to_be_visible()
    fill(page, Namespace="default")
    click(page, "button", "Show")
    expect(page.locator("#live")).to_contain_text("list deployments in the namespace default")
    click(page, "link", "Create resource")
    fill(page, YAML=RESOURCE)
    click(page, "button", "Create")
    box = page.get_by_label("YAML", exact=True)
    expect(box).to_have_accessible_description(re.compile("Kubernetes doesn't let"))
    expect(box).to_have_value(RESOURCE)
