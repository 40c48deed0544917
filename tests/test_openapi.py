"""The served OpenAPI document is valid, and true of the server's real requests and replies."""

import itertools
import json
import secrets

import pytest
from jsonschema import Draft202012Validator, ValidationError
from openapi_spec_validator import OpenAPIV31SpecValidator

from rig.budget import Budget, budget_setup

TOKEN = secrets.token_hex(32)
# Enough to go through every variant of every request.
ROUNDS = 16
# Generated clients name their classes after these.
RELEASED_SCHEMAS = """
Admission Amount AssignGpu Assigned Assignment Assignments BackupPiece BindingChange Branch Cause
ChangeGroup ChangePools CheckGres ConfLines Cut CutDomain Description Desired DetectedSlice
DomainDescription DomainView DrawPoint EndJob EndedBy Ending Entity ErrorReply Event FindGpus
ForgetNodes Gap Gpu GpuDetails GpuFilter GpuPage GpuPolicy GpuPolicyResult GpuReport GpuState
GpuStatus GpuSurvey GpuUse GpuView Gpus Grant GresCheck GresFinding GroupChange GroupSpec
GroupStatus GroupTrouble GroupUpdate GroupView Grouping Hold Interval Inventory Job JobPage JobRow
JobStart Layout LimitRange ListAccounts ListBranches ListEvents ListGpus ListGroups ListJobs
ListNodes ListPools LoginLink Loss MakeLink Meter MigChangeView MigDesired MigMode MigPhase MigPlan
MigProfile MigRecord MigRequest Mode Module NodeCharge NodeDescription NodePlan NodeResult
NodeTrouble NodeVerdict NodeView OfferedProfile Operation Outcome PartitionSize PartitionView Period
PeriodReport PlanMig PoolChange PoolUpdate PoolView PowerHistory PowerPoint ProfileName ReadBackup
Reading ReloadTopology Report Request ResetDomain Row Rules Ruling RunFilter RunReport RunState
SearchJobs SetGpuPolicy SetJob SetMig SetMode SetNodes SetSteering Settings SettingsChange Share
ShowGpu ShowJob ShowJobDraw ShowMig ShowOperation ShowPower ShowStatus ShowTopology ShowUsage
ShowViewer SlurmDevice Stage Stamp StartBackup StartJob Status StatusView SteeringState SteeringView
Step Summary Survey SyncNode Tally Terms TopologyView UnassignGpu UsageReport
Verdict Viewer Workload dps.Settings inventory.Tally mig.Outcome
"""


def closed(schema):
    """With only the documented keys allowed, so that a reply cannot outgrow its schema."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_struct = schema.get("type") == "object" and "additionalProperties" not in schema
    inner = {key: closed(value) for key, value in schema.items()}
    return {**inner, "additionalProperties": False} if is_struct else inner


class Api:
    def __init__(self, cluster):
        self.cluster = cluster
        status, text = cluster.http("/v1/openapi.json")
        assert status == 200, text
        self.document = json.loads(text)
        self.components = closed(self.document["components"])
        self.calls = {at: it["post"] for at, it in self.document["paths"].items() if "post" in it}

    def resolve(self, item):
        if "$ref" not in item:
            return item
        *_, section, name = item["$ref"].split("/")
        return self.components[section][name]

    def schema_of(self, message):
        return self.resolve(message)["content"]["application/json"]["schema"]

    def check(self, value, message):
        schema = {**closed(self.schema_of(message)), "components": self.components}
        Draft202012Validator(schema).validate(value)

    def send(self, path, request, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"}
        status, text = self.cluster.http(path, "POST", json.dumps(request).encode(), headers)
        assert str(status) in self.calls[path]["responses"], (path, status)
        self.check(reply := json.loads(text), self.calls[path]["responses"][str(status)])
        return status, reply

    def call(self, path, **request):
        self.check(request, self.calls[path]["requestBody"])
        status, reply = self.send(path, request)
        assert status == 200, reply
        return reply

    def example(self, schema, turn, whole):
        """A value of the schema. `turn` chooses among variants, and `whole` adds optional keys."""
        schema = self.resolve(schema)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return schema["enum"][turn % len(schema["enum"])]
        if choices := schema.get("oneOf") or schema.get("anyOf", [])[:1]:
            return self.example(choices[turn % len(choices)], turn // len(choices), whole)
        kinds = schema.get("type", "null")
        match kinds if isinstance(kinds, str) else kinds[0]:
            case "object" if values := schema.get("additionalProperties"):
                return {"1": self.example(values, turn, whole)}
            case "object" if patterns := schema.get("patternProperties"):
                return {"1": self.example(*patterns.values(), turn, whole)}
            case "object":
                keys = schema.get("properties" if whole else "required", [])
                value = {key: self.example(schema["properties"][key], turn, whole) for key in keys}
                # A new database would take a node with a generation for a sign that it was lost.
                return value | {"generation": 0} if "generation" in value else value
            case "array":
                items = schema.get("prefixItems") or [schema["items"]]
                return [self.example(item, turn, whole) for item in items]
            case kind:
                return {"string": "1", "integer": 1, "number": 1.5, "boolean": True}.get(kind)


def start_with_token(start_cluster):
    tokens = 'tokens = [{file = "token", user = "root"}]'
    cluster = start_cluster(**budget_setup())
    (cluster.etc / "gpupower/token").touch(0o600)
    (cluster.etc / "gpupower/token").write_text(TOKEN)
    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(config.read_text().replace("[server]\n", f"[server]\n{tokens}\n"))
    cluster.server.restart()
    return cluster


def test_the_document_is_valid_and_true(start_cluster):
    budget = Budget(cluster := start_with_token(start_cluster))
    api = Api(cluster)
    OpenAPIV31SpecValidator(api.document).validate()
    health = api.document["paths"]["/v1/health"]["get"]["responses"]["200"]
    api.check(json.loads(cluster.http("/v1/health")[1]), health)

    ended = budget.start_job("n1", "--gpu-power-profile=max-q,llm-training", "--gpu-power-cap=80%")
    cluster.end_job(ended)
    running = budget.start_job("n1", "--gpu-power-profile=max-p")
    budget.activate("team", "n2")
    budget.do("pool create lab --budget 2kW")
    budget.do("domain set rack --limit 3kW")
    check_real_replies(api, ended, running)
    check_every_request(api)
    # The examples have paused, cut and set whatever they could name.
    cluster.expect_clean = False


def test_schemas_keep_their_released_names_and_say_what_fields_mean(start_cluster):
    schemas = Api(start_cluster(**budget_setup())).components["schemas"]
    assert set(RELEASED_SCHEMAS.split()) - set(schemas) == set()
    assert "from 0 to 1" in schemas["PowerPoint"]["properties"]["assigned"]["description"]
    assert schemas["Mode"]["enum"] == ["enforce", "observe", "pause", "restore"]
    assert '"pause": Leave every GPU' in schemas["Mode"]["description"]


def check_real_replies(api, ended, running):
    for job in (ended, running):
        assert api.call("/v1/jobs/show", job=str(job))["gpus"][0]["timeline"]
    assert len(api.call("/v1/jobs/list", filter={"profiles": []}, limit=9)) == 2
    assert api.call("/v1/report", by="user", window={"from": 0, "until": 2**50})
    assert api.call("/v1/status")["cuts"]
    assert api.call("/v1/topology/show")["topology"]["nodes"]
    assert api.call("/v1/nodes")[0]["inventory"]["gpus"][0]["profiles"]
    assert len(api.call("/v1/groups/list", only_active=True)) == 2
    assert len(api.call("/v1/pools/list")) == 2
    assert api.call("/v1/events", limit=9)
    policies = [{"node": "n2", "limits": [500, "50%"]}]
    assert api.call("/v1/gpu-policy", policies=policies, dry_run=True)["results"]
    record = json.loads((api.cluster.state / "n1/record.json").read_text())["content"]
    stamp = {"boot_id": record["boot_id"], "uptime_ns": 1}
    report = {"node": "n1", "version": "", "from_agent": False, "stamp": stamp, "generation": 0}
    report |= {key: record[key] for key in ("inventory", "gpus", "holds")}
    assert api.call("/v1/nodes/sync", report=report, wait_ms=0)["grants"]

    gpu = api.call("/v1/gpus")[0]
    for wrong in ({**gpu, "limit_w": "high"}, {**gpu, "new": 1}, {"node": "n1"}):
        with pytest.raises(ValidationError):
            api.check([wrong], api.calls["/v1/gpus"]["responses"]["200"])
    assert api.send("/v1/gpus", {}, token="unknown")[0] == 401
    assert api.send("/v1/gpus", {"nodes": ["n9"]})[0] == 409


def check_every_request(api):
    """Each call is served, reads all that its schema allows, and needs what that requires."""
    for path, operation in api.calls.items():
        schema = api.resolve(api.schema_of(operation["requestBody"]))
        choices = itertools.product(range(ROUNDS), (False, True))
        for text in sorted({json.dumps(api.example(schema, *choice)) for choice in choices}):
            api.check(request := json.loads(text), operation["requestBody"])
            _, reply = api.send(path, request)
            assert "cannot understand" not in str(reply), (path, request, reply)
        for key in schema.get("required", []):
            status, reply = api.send(path, {k: v for k, v in request.items() if k != key})
            assert (status, f"missing field `{key}`" in reply["error"]) == (400, True)
