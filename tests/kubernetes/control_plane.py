"""Kubernetes' real etcd, API server, controllers and scheduler, on loopback."""

import json
import secrets
import ssl
import subprocess
import urllib.request
from pathlib import Path
from typing import Any

from waiting import until

HOST, PORT = "127.0.0.1", 6443
ETCD = f"http://{HOST}:2379"
NODE_GRACE_SECONDS = 10  # of silence, after which a node is unreachable; 50 by default


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        if subprocess.check_output(["ip", "-oneline", "address"]):  # a new namespace has none
            raise RuntimeError("this needs a network of its own: use scripts/check-kubernetes")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        self.folder = folder
        self.certificate = folder / "apiserver.crt"
        self.kubeconfig = folder / "kubeconfig"
        self.token = secrets.token_hex()
        self.servers: list[subprocess.Popen[bytes]] = []
        self.write_credentials()
        self.start("etcd", data_dir=folder / "etcd", unsafe_no_fsync="true")
        self.start(
            "kube-apiserver",
            etcd_servers=ETCD,
            bind_address=HOST,
            secure_port=PORT,
            advertise_address=HOST,
            endpoint_reconciler_type="none",
            tls_cert_file=self.certificate,
            tls_private_key_file=folder / "key",
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            service_cluster_ip_range="10.0.0.0/24",
        )
        self.tls = ssl.create_default_context(cafile=self.certificate)
        until("the API server", self.ready)
        client = {"kubeconfig": self.kubeconfig, "leader_elect": "false", "secure_port": 0}
        self.start(
            "kube-controller-manager", node_monitor_grace_period=f"{NODE_GRACE_SECONDS}s", **client
        )
        self.start("kube-scheduler", **client)

    def write_credentials(self) -> None:
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
            + ["-addext", f"subjectAltName=IP:{HOST}"]
            + ["-keyout", str(self.folder / "key"), "-out", str(self.certificate)],
            check=True,
            capture_output=True,
        )
        (self.folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        server = {
            "server": f"https://{HOST}:{PORT}",
            "certificate-authority": str(self.certificate),
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))

    def start(self, program: str, **flags: object) -> None:
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self.folder / f"{program}.log").open("w") as log:
            self.servers.append(subprocess.Popen([program, *words], stdout=log, stderr=log))

    def stop(self) -> None:
        for server in self.servers:
            server.kill()
            server.wait()

    def ready(self) -> bool:
        assert all(server.poll() is None for server in self.servers), f"see {self.folder}/*.log"
        try:
            return bool(self.call("GET", "/api/v1/namespaces/default"))
        except OSError:
            return False

    def call(self, method: str, path: str, body: object = None) -> Any:
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        request = urllib.request.Request(
            f"https://{HOST}:{PORT}{path}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={
                "Authorization": f"Bearer {self.token}",
                "Content-Type": f"application/{kind}",
            },
        )
        with urllib.request.urlopen(request, context=self.tls, timeout=60) as response:
            return json.load(response)

    def kubectl(self, *words: str, text: str = "") -> str:
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}"]
        done = subprocess.run(
            ["kubectl", *own, *words], input=text, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
        return done.stdout
