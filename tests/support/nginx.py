"""Real nginx, which ends TLS in front of a server as a Space's proxy does."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import trustme

from rollout import Endpoint
from tests.support.processes import free_port, wait_until

_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events { worker_connections 16384; }
http {
    access_log off; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    map $http_upgrade $connection_upgrade { default upgrade; "" close; }
    server {
        listen 127.0.0.1:%d ssl backlog=4096;
        ssl_certificate site.pem; ssl_certificate_key site.pem;
        location / {
            proxy_pass %s; proxy_http_version 1.1; proxy_read_timeout 600;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
        }
    }
}
"""


@contextmanager
def behind_tls(url):
    """Yields an `Endpoint` that reaches `url` through it."""
    port, authority = free_port(), trustme.CA()

    def is_up():
        assert process.poll() is None, "nginx did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        authority.cert_pem.write_to_path(ca_file := f"{folder}/ca.pem")
        site = authority.issue_cert("127.0.0.1")
        site.private_key_and_cert_chain_pem.write_to_path(f"{folder}/site.pem")
        Path(folder, "nginx.conf").write_text(_CONFIG % (port, url))
        command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as process:
            try:
                wait_until(is_up)
                yield Endpoint(f"https://127.0.0.1:{port}", ca_file=ca_file)
            finally:
                process.kill()
