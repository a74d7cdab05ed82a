"""The manifests, on a real kube-apiserver on loopback. `make test-kubernetes` installs it and runs this."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import boxaudit
from boxaudit.cli.main import main
from conftest import background, free_ports, wait_until

K8S = Path(__file__).parents[2] / "k8s"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    etcd, peer, api = free_ports(3)
    subprocess.run(["openssl", "genrsa", "-out", "key.pem", "2048"], cwd=folder, check=True, timeout=60)
    (folder / "tokens.csv").write_text("test,test,1,system:masters\n")
    store = f"http://127.0.0.1:{etcd}"
    commands = [
        f"etcd --listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers {store} --secure-port {api}"
        " --bind-address 127.0.0.1 --advertise-address 127.0.0.1"
        " --endpoint-reconciler-type none --cert-dir . --token-auth-file tokens.csv --service-account-issuer test"
        " --service-account-key-file key.pem --service-account-signing-key-file key.pem",
    ]

    def run(*arguments):
        access = [
            f"--server=https://127.0.0.1:{api}",
            "--token=test",
            f"--certificate-authority={folder}/apiserver.crt",
        ]
        command = ["kubectl", *access, f"--cache-dir={folder}", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    with (folder / "log").open("w") as log, ExitStack() as servers:
        for command in commands:
            servers.enter_context(background(command.split(), cwd=folder, stdout=log, stderr=log))
        wait_until(lambda: run("get", "--raw=/readyz").returncode == 0, interval=0.5)
        yield run


@pytest.mark.parametrize("part", ["service", "gpu", "audit"])
def test_it_is_accepted_under_the_restricted_pod_security_standard(kubectl, part):
    kubectl("create", "namespace", part).check_returncode()
    kubectl("label", "namespace", part, "pod-security.kubernetes.io/warn=restricted").check_returncode()
    applied = kubectl(
        "apply", "--namespace", part, "--kustomize", K8S / part, "--validate=strict", "--warnings-as-errors"
    )
    assert applied.returncode == 0 and "created" in applied.stdout, applied.stderr


def test_the_jobs_commands_give_the_whole_audit(shapes, model, tmp_path):
    def run(job, index=0):
        words = job["template"]["spec"]["containers"][0]["args"]
        places = {"/data/dataset": str(shapes[0]), "/model": str(model)}
        return main(
            [places.get(word, word.replace("/data", str(tmp_path)).replace("$(INDEX)", str(index))) for word in words]
        )

    shards, merge = (yaml.safe_load((K8S / f"audit/{name}.yaml").read_text())["spec"] for name in ("shards", "merge"))
    assert [run(shards, index) for index in range(shards["completions"])] == [0] * shards["completions"]
    assert run(merge) == 0 and boxaudit.read_report(tmp_path / "audit") == shapes[1].report
