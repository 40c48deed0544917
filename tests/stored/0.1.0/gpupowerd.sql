BEGIN TRANSACTION;
CREATE TABLE events (id INTEGER PRIMARY KEY, at_ms INTEGER NOT NULL, who TEXT NOT NULL, what TEXT NOT NULL);
INSERT INTO "events" VALUES(1,1798222029368,'gpupowerd','loaded a topology of 1 domain and 2 nodes');
INSERT INTO "events" VALUES(2,1798222030185,'root','created pool research');
INSERT INTO "events" VALUES(3,1798222030261,'root','bound pool research to physics');
INSERT INTO "events" VALUES(4,1798222030302,'root','created resource group lab with bundle MaxQ and priority 0');
INSERT INTO "events" VALUES(5,1798222030355,'root','assigned GPU n2:0 to resource group lab, which gets its power once it is activated');
CREATE TABLE groups (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "groups" VALUES(4,'{"id":4,"name":"lab","admitted":false,"owner":{"admin":{"spec":{"external_id":1,"bundle":"MaxQ","priority":0,"profiles":[],"shared_gpu":true,"prs_enabled":true,"dpm_enable":true},"phase":"inactive","members":{"n2":{"gpus":[0],"pinned":{},"yielding":false,"assigned":[0],"partitions":[]}}}}}');
CREATE TABLE holds (
        id TEXT PRIMARY KEY,
        run_id INTEGER NOT NULL,
        node TEXT NOT NULL,
        label INTEGER,
        started_ms INTEGER,
        ended_ms INTEGER,
        gpus INTEGER,
        metered INTEGER,
        joules REAL,
        partial_joules REAL,
        timed INTEGER,
        throttled_s REAL,
        shares TEXT,
        json TEXT NOT NULL
    );
INSERT INTO "holds" VALUES('01a2ae62a325-0c5f8375fdb2360f',1,'n1',1,1798222029605,1798222030050,1,1,378.184,0.0,1,0.444926,NULL,'{"id":"01a2ae62a325-0c5f8375fdb2360f","node":"n1","job":{"id":1,"restart_count":0,"uid":2001,"user":"alice","account":null,"partition":"gpu","qos":null,"pool":null},"request":{"profiles":[1],"cap":null,"strict":false},"has_asked":true,"started":1798222029605,"ending":{"at":1798222030050,"by":"epilog"},"gpus":[{"uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","index":1,"slurm_indices":[0],"model":"NVIDIA B200","shared":false,"target":850,"starved":false,"warnings":[],"meter":{"from":1798222029605,"until":1798222030050,"energy":{"last":5000792858,"sum":378184,"gap":null},"throttled":{"last":617210000,"sum":444926000,"gap":null}},"timeline":[{"from":1798222029648,"limit":850,"profiles":[1],"cause":{"kind":"target"},"step":null,"joules_before":0.0}]}],"has_unknown_gpus":false,"notices":[],"satisfied":true,"settings_withdrawn":false,"ruling":{"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":null,"min_cap":null,"max_cap":null},"replacement":null,"refusal":null},"awaits_ruling":false,"steps":[]}');
CREATE TABLE idle (
        until_ms INTEGER PRIMARY KEY,
        from_ms INTEGER NOT NULL,
        gpus INTEGER NOT NULL,
        metered_s REAL NOT NULL,
        joules REAL NOT NULL
    );
CREATE TABLE labels (id INTEGER PRIMARY KEY, json TEXT NOT NULL UNIQUE);
INSERT INTO "labels" VALUES(1,'{"uid":2001,"user":"alice","account":null,"pool":"default","profiles":[1]}');
CREATE TABLE ledger (key TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "ledger" VALUES('last_group_id','6');
INSERT INTO "ledger" VALUES('mark','{"inode":10044040,"created_s":1798222029,"commits":5}');
INSERT INTO "ledger" VALUES('newest_generation','1798222030069');
INSERT INTO "ledger" VALUES('site','{"topology":{"domains":[{"name":"rack","limit_w":3400.0,"efficiency":1.0,"parents":[],"base_w":0.0,"redundant":false,"feed":null}],"nodes":[{"name":"n1","parents":["rack"],"base_w":100.0,"max_w":null,"entry":0},{"name":"n2","parents":["rack"],"base_w":100.0,"max_w":null,"entry":0}]},"cuts":[],"mode":"enforce","pools":{"pools":{"default":{"id":0,"budget":null,"nodes":null,"priority":null,"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":null,"min_cap":null,"max_cap":null},"accounts":[]},"research":{"id":1,"budget":2000,"nodes":null,"priority":null,"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":[1],"min_cap":null,"max_cap":null},"accounts":["physics"]}},"defaults":{},"account_tree":{},"last_id":1},"steering_is_off":false,"mig":null}');
CREATE TABLE nodes (name TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "nodes" VALUES('n1','{"name":"n1","generation":1798222030069,"mode":null,"preset":{"profiles":[],"cap":null,"strict":false},"absent":false,"has_agent":true,"version":"0.1.0","driver":"595.71.05","unreadable":[],"slurm_order":[{"gpu_uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","slice_uuid":null},{"gpu_uuid":"GPU-77f9710e-d486-5519-92b3-4a4936750384","slice_uuid":null}],"gpus":[{"info":{"index":0,"uuid":"GPU-77f9710e-d486-5519-92b3-4a4936750384","model":"NVIDIA B200","minor":1,"pci_bus_id":"00000000:18:00.0","range":{"min":200,"max":1000},"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-77f9710e-d486-5519-92b3-4a4936750384","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":200000},"found_limit":1000,"reach":200,"energy_mj":5000485355,"utilization_pct":100,"fault":null},"charge":200,"grant":200,"granted_in":1798222029411,"reserved":null},{"info":{"index":1,"uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","model":"NVIDIA B200","minor":0,"pci_bus_id":"00000000:24:00.0","range":{"min":200,"max":1000},"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":200000},"found_limit":1000,"reach":200,"energy_mj":5000800449,"utilization_pct":100,"fault":null},"charge":200,"grant":200,"granted_in":1798222030069,"reserved":null}],"holds":[],"released":[],"problem":null,"last_report":1798222030093,"mig":{"standing":null,"part":null}}');
INSERT INTO "nodes" VALUES('n2','{"name":"n2","generation":1798222029438,"mode":null,"preset":{"profiles":[],"cap":null,"strict":false},"absent":false,"has_agent":true,"version":"0.1.0","driver":"595.71.05","unreadable":[],"slurm_order":[{"gpu_uuid":"GPU-9505b039-37eb-5c0a-bb3c-14948576e9c9","slice_uuid":null},{"gpu_uuid":"GPU-ea8a0bcf-03a0-5a96-9cf1-7fe838cde1f2","slice_uuid":null}],"gpus":[{"info":{"index":0,"uuid":"GPU-ea8a0bcf-03a0-5a96-9cf1-7fe838cde1f2","model":"NVIDIA B200","minor":1,"pci_bus_id":"00000000:18:00.0","range":{"min":200,"max":1000},"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-ea8a0bcf-03a0-5a96-9cf1-7fe838cde1f2","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":200000},"found_limit":1000,"reach":200,"energy_mj":5000365148,"utilization_pct":100,"fault":null},"charge":200,"grant":200,"granted_in":1798222029437,"reserved":null},{"info":{"index":1,"uuid":"GPU-9505b039-37eb-5c0a-bb3c-14948576e9c9","model":"NVIDIA B200","minor":0,"pci_bus_id":"00000000:24:00.0","range":{"min":200,"max":1000},"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-9505b039-37eb-5c0a-bb3c-14948576e9c9","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":200000},"found_limit":1000,"reach":200,"energy_mj":5000365262,"utilization_pct":100,"fault":null},"charge":200,"grant":200,"granted_in":1798222029438,"reserved":null}],"holds":[],"released":[],"problem":null,"last_report":1798222029455,"mig":{"standing":null,"part":null}}');
CREATE TABLE periods (
        hold_id TEXT NOT NULL,
        uuid TEXT NOT NULL,
        from_ms INTEGER NOT NULL,
        json TEXT NOT NULL,
        PRIMARY KEY (hold_id, uuid, from_ms)
    ) WITHOUT ROWID;
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        job_id INTEGER NOT NULL,
        alias TEXT,
        label INTEGER NOT NULL,
        started_ms INTEGER NOT NULL,
        ended_ms INTEGER,
        refused INTEGER NOT NULL,
        has_holds INTEGER NOT NULL,
        json TEXT NOT NULL
    );
INSERT INTO "runs" VALUES(1,1,NULL,1,1798222029553,1798222030050,0,1,'{"id":1,"job":{"id":1,"restart_count":0,"uid":2001,"user":"alice","account":null,"partition":"gpu","qos":null,"pool":null},"title":"d451c5f3a78a4c36bc7069c43165c6ca","alias":null,"request":{"profiles":[1],"cap":null,"strict":false},"pool":"default","ruling":{"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":null,"min_cap":null,"max_cap":null},"replacement":null,"refusal":null},"node_count":1,"without_gpus":false,"bundle":"MaxQ","priority":10,"started":1798222029553,"ended":1798222030050,"refusal":null}');
CREATE INDEX runs_by_job ON runs (job_id);
CREATE INDEX runs_by_alias ON runs (alias) WHERE alias IS NOT NULL;
CREATE INDEX runs_by_start ON runs (started_ms, id, ended_ms, label, refused, has_holds);
CREATE INDEX runs_without_gpus ON runs (ended_ms, started_ms, label, refused, has_holds)
        WHERE ended_ms IS NOT NULL AND refused = 0 AND has_holds = 0;
CREATE INDEX holds_by_run ON holds (run_id, node);
CREATE INDEX holds_by_end
        ON holds (ended_ms, started_ms, label, run_id, node, gpus, metered, joules, partial_joules, timed, throttled_s)
        WHERE ended_ms IS NOT NULL;
CREATE INDEX holds_with_shares ON holds (ended_ms, started_ms, label, node, shares) WHERE shares IS NOT NULL;
CREATE INDEX events_by_time ON events (at_ms);
COMMIT;
PRAGMA user_version = 1;
