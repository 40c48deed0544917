"""Debian's Prometheus, its SNMP exporter and a simulated PDU, inside a private cluster."""

import json

from rig.cluster import SERVER_PORT, Cluster
from rig.daemon import Daemon

PROMETHEUS = "127.0.0.1:9090"
EXPORTER = "127.0.0.1:9116"
PDU = "127.0.0.1:1161"
# A table of an APC PDU's MIB, with each unit's power in hundredths of a kW.
POWER_OID = "1.3.6.1.4.1.318.1.1.26.4.3.1.5"


def start_pdu(cluster: Cluster, units_w: list[int]) -> Daemon:
    """It answers SNMP. Through the exporter, its units are the series of `pdu_power`."""
    folder = cluster.work / "pdu"
    (folder / "cache").mkdir(parents=True)
    (folder / "cache").chmod(0o777)
    rows = [f"{POWER_OID}.{unit}|2|{watts // 10}\n" for unit, watts in enumerate(units_w, 1)]
    (folder / "public.snmprec").write_text("".join(rows))
    places = [f"--data-dir={folder}", f"--cache-dir={folder}/cache"]
    account = ["--process-user=bob", "--process-group=bob"]
    argv = ["snmpsimd", "--v2c-arch", f"--agent-udpv4-endpoint={PDU}", *places, *account]
    pdu = cluster.daemon("snmpsimd", argv, lambda: True)
    pdu.start()

    index = {"labelname": "unit", "type": "gauge"}
    metric = {"name": "pdu_power", "oid": POWER_OID, "type": "gauge", "indexes": [index]}
    config = folder / "snmp.yml"
    config.write_text(json.dumps({"pdu": {"walk": [POWER_OID], "metrics": [metric]}}))
    flags = [f"--config.file={config}", f"--web.listen-address={EXPORTER}"]
    cluster.daemon("snmp-exporter", ["prometheus-snmp-exporter", *flags], lambda: True).start()
    return pdu


def start_prometheus(cluster: Cluster) -> Daemon:
    """It scrapes gpupowerd and the PDU each second, from about five seconds after its start."""
    of_pdu = {"metrics_path": "/snmp", "params": {"module": ["pdu"], "target": [PDU]}}
    jobs = [
        {"job_name": "gpupower", "static_configs": [{"targets": [f"127.0.0.1:{SERVER_PORT}"]}]},
        {"job_name": "pdu", "static_configs": [{"targets": [EXPORTER]}], **of_pdu},
    ]
    config = cluster.work / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    argv = [
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={cluster.work}/prometheus",
        f"--web.listen-address={PROMETHEUS}",
    ]
    prometheus = cluster.daemon("prometheus", argv, lambda: True)
    prometheus.start()
    return prometheus
