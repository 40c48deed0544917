"""A certificate authority of a test's own."""

import subprocess
from pathlib import Path


def make_certificate(path: Path, *options: str | Path) -> None:
    """Writes a new key beside it. Without options it is an authority's."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    files: list[str | Path] = [
        "-keyout",
        path.with_suffix(".key"),
        "-out",
        path,
        "-subj",
        f"/CN={path.stem}",
    ]
    subprocess.run(
        ["openssl", "req", "-x509", *key, *files, *options], check=True, capture_output=True
    )


def make_server_certificate(ca: Path, certificate: Path) -> None:
    """Makes a new authority, and a certificate of it for the host `ctl`."""
    make_certificate(ca)
    signed = ["-CA", str(ca), "-CAkey", str(ca.with_suffix(".key"))]
    uses = ["-addext", "subjectAltName=DNS:ctl", "-addext", "basicConstraints=CA:FALSE"]
    make_certificate(certificate, *signed, *uses)
