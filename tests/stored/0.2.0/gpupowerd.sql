BEGIN TRANSACTION;
CREATE TABLE comments (job_id INTEGER PRIMARY KEY, since_ms INTEGER NOT NULL, due_ms INTEGER NOT NULL);
CREATE TABLE events (id INTEGER PRIMARY KEY, at_ms INTEGER NOT NULL, who TEXT NOT NULL, what TEXT NOT NULL);
INSERT INTO "events" VALUES(1,1798752938985,'gpupowerd','loaded a topology of 1 domain and 2 nodes');
INSERT INTO "events" VALUES(2,1798752940337,'root','created pool research');
INSERT INTO "events" VALUES(3,1798752940426,'root','bound pool research to physics');
INSERT INTO "events" VALUES(4,1798752940473,'root','created resource group lab with bundle MaxQ and priority 0');
INSERT INTO "events" VALUES(5,1798752940537,'root','assigned GPU n2:0 to resource group lab, which gets its power once it is activated');
INSERT INTO "events" VALUES(6,1798752940593,'root','limited rack to 3000 W (cut 1)');
INSERT INTO "events" VALUES(7,1798752940654,'root','set n2:1 to cap 700W');
CREATE TABLE findings (
        hold_id TEXT PRIMARY KEY,
        run_id INTEGER NOT NULL,
        node TEXT NOT NULL,
        label INTEGER NOT NULL,
        started_ms INTEGER NOT NULL,
        ended_ms INTEGER NOT NULL,
        wasted_s REAL NOT NULL,
        observed_s REAL NOT NULL,
        beneath_s REAL NOT NULL,
        over_s REAL NOT NULL,
        over_j REAL NOT NULL
    ) WITHOUT ROWID;
CREATE TABLE grants (name TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "grants" VALUES('n1','{"name":"n1","generation":1798752940593,"gpus":[[200,200,1798752939495],[200,200,1798752940243]]}');
INSERT INTO "grants" VALUES('n2','{"name":"n2","generation":1798752940656,"gpus":[[200,200,1798752939505],[200,200,1798752939506]]}');
CREATE TABLE groups (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "groups" VALUES(2,'{"id":2,"name":"lab","admitted":false,"owner":{"admin":{"spec":{"external_id":1,"bundle":"MaxQ","priority":0,"profiles":[],"shared_gpu":true,"prs_enabled":true,"dpm_enable":true},"phase":"inactive","members":{"n2":{"gpus":[0],"pinned":{},"yielding":false,"assigned":[0],"partitions":[]}}}}}');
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
INSERT INTO "holds" VALUES('01a2ce07af22-43bddb02bc3e9e09',1,'n1',2,1798752939804,1798752940218,1,1,330.968,0.0,1,0.364568186,NULL,'{"id":"01a2ce07af22-43bddb02bc3e9e09","node":"n1","job":{"id":1,"restart_count":0,"cluster":"lab","uid":2001,"user":"alice","account":null,"partition":"gpu","qos":null,"pool":null},"request":{"profiles":[1],"cap":null,"strict":false},"has_asked":true,"started":1798752939804,"start_stamp":{"boot_id":"89279d7b-7a00-4dc7-82c8-f0af6198b9f1","uptime_ns":2925715126816},"ending":{"at":1798752940218,"by":"epilog"},"gpus":[{"uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","index":1,"slurm_indices":[0],"model":"NVIDIA B200","shared":false,"target":850,"starved":false,"warnings":[],"meter":{"from":1798752939819,"until":1798752940220,"energy":{"last":5001310021,"sum":330968,"gap":null},"throttled":{"last":364568186,"sum":364568186,"gap":null}},"default_limit":1000,"shortfall":{},"activity":{"last_ms":400,"idle_ms":0,"unsampled_ms":0},"timeline":[{"from":1798752939855,"limit":850,"profiles":[1],"cause":{"kind":"target"},"step":null,"joules_before":0.0}]}],"has_unknown_gpus":false,"notices":[],"satisfied":true,"settings_withdrawn":false,"ruling":{"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":null,"min_cap":null,"max_cap":null},"replacement":null,"refusal":null},"awaits_ruling":false,"steps":[],"base_load_share":50000}');
CREATE TABLE idle (
        until_ms INTEGER PRIMARY KEY,
        from_ms INTEGER NOT NULL,
        gpus INTEGER NOT NULL,
        metered_s REAL NOT NULL,
        joules REAL NOT NULL
    );
CREATE TABLE labels (id INTEGER PRIMARY KEY, json TEXT NOT NULL UNIQUE);
INSERT INTO "labels" VALUES(1,'{"uid":2001,"user":"alice","account":null,"pool":"default","profiles":[1],"qos":null,"partition":"gpu","cap":null,"slowdown":null,"bundle":"MaxQ","model":null,"base_load_share":null}');
INSERT INTO "labels" VALUES(2,'{"uid":2001,"user":"alice","account":null,"pool":"default","profiles":[1],"qos":null,"partition":"gpu","cap":null,"slowdown":null,"bundle":"MaxQ","model":"NVIDIA B200","base_load_share":50000}');
CREATE TABLE ledger (key TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "ledger" VALUES('last_group_id','2');
INSERT INTO "ledger" VALUES('mark','{"inode":10021658,"created_s":1798752938,"commits":10}');
INSERT INTO "ledger" VALUES('newest_generation','1798752940656');
INSERT INTO "ledger" VALUES('operation 00000000000000000001','{"number":1,"operation":{"operation_id":"1a2ce07b131-1","operation_type":"pool","completed":true,"dry_run":false,"status":{"ok":true,"diag_msg":"created pool research"},"node_statuses":{},"losses":[]},"group":null,"group_name":"","awaited":[],"undo":null}');
INSERT INTO "ledger" VALUES('operation 00000000000000000002','{"number":2,"operation":{"operation_id":"1a2ce07b18a-2","operation_type":"pool","completed":true,"dry_run":false,"status":{"ok":true,"diag_msg":"bound pool research to physics"},"node_statuses":{},"losses":[]},"group":null,"group_name":"","awaited":[],"undo":null}');
INSERT INTO "ledger" VALUES('operation 00000000000000000003','{"number":3,"operation":{"operation_id":"1a2ce07b1b9-3","operation_type":"create","completed":true,"dry_run":false,"status":{"ok":true,"diag_msg":"created resource group lab with bundle MaxQ and priority 0"},"node_statuses":{},"losses":[]},"group":2,"group_name":"lab","awaited":[],"undo":null}');
INSERT INTO "ledger" VALUES('operation 00000000000000000004','{"number":4,"operation":{"operation_id":"1a2ce07b1f9-4","operation_type":"assign","completed":true,"dry_run":false,"status":{"ok":true,"diag_msg":"assigned GPU n2:0 to resource group lab, which gets its power once it is activated"},"node_statuses":{"n2":{"ok":true,"diag_msg":"recorded; the group is inactive"}},"losses":[]},"group":2,"group_name":"lab","awaited":[],"undo":null}');
INSERT INTO "ledger" VALUES('operation 00000000000000000005','{"number":5,"operation":{"operation_id":"1a2ce07b231-5","operation_type":"domain-set","completed":true,"dry_run":false,"status":{"ok":true,"diag_msg":"limited rack to 3000 W (cut 1)"},"node_statuses":{"n1":{"ok":true,"diag_msg":"applied, and read back from the GPUs"},"n2":{"ok":true,"diag_msg":"applied, and read back from the GPUs"}},"losses":[],"cut_id":1},"group":null,"group_name":"","awaited":[],"undo":null}');
INSERT INTO "ledger" VALUES('operation 00000000000000000006','{"number":6,"operation":{"operation_id":"1a2ce07b26e-6","operation_type":"set","completed":true,"dry_run":false,"status":{"ok":true,"diag_msg":"set n2:1 to cap 700W"},"node_statuses":{"n2":{"ok":true,"diag_msg":"applied, and read back from the GPUs"}},"losses":[]},"group":null,"group_name":"","awaited":[],"undo":null}');
INSERT INTO "ledger" VALUES('origin','"first_start"');
INSERT INTO "ledger" VALUES('site','{"topology":{"domains":[{"name":"rack","limit_w":3400.0,"efficiency":1.0,"parents":[],"base_w":0.0,"redundant":false,"feed":null}],"nodes":[{"name":"n1","parents":["rack"],"base_w":100.0,"max_w":null,"entry":0},{"name":"n2","parents":["rack"],"base_w":100.0,"max_w":null,"entry":0}]},"cuts":[{"id":1,"domain":"rack","limit":"3000W","from_ms":1798752940593,"until_ms":null,"stepped":0,"utc_offset_s":0}],"last_cut_id":1,"clock":{"wall":1798752940789,"uptime":{"boot_id":"89279d7b-7a00-4dc7-82c8-f0af6198b9f1","uptime_ns":2926701069118}},"mode":"enforce","pools":{"pools":{"default":{"id":0,"budget":null,"nodes":null,"priority":null,"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":null,"min_cap":null,"max_cap":null},"accounts":[]},"research":{"id":1,"budget":2000,"nodes":null,"priority":null,"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":[1],"min_cap":null,"max_cap":null},"accounts":["physics"]}},"defaults":{},"account_tree":{},"last_id":1},"steering_is_off":false,"file_notes":{"refusal":null,"without_base_load":""},"mig":null}');
INSERT INTO "ledger" VALUES('tariffs','[[1798752939000,{"price_per_kwh":0.25,"currency":null,"co2_g_per_kwh":null,"pue":1.0,"includes_base_load":false}]]');
CREATE TABLE nodes (name TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "nodes" VALUES('n1','{"name":"n1","generation":1798752940593,"mode":null,"preset":{"profiles":[],"cap":null,"strict":false},"gpu_presets":[],"absent":false,"slurm_boot":null,"has_rebooted":false,"has_agent":true,"version":"0.2.0","driver":"595.71.05","unreadable":[],"unseen":0,"slurm_order":[{"gpu_uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","slice_uuid":null},{"gpu_uuid":"GPU-77f9710e-d486-5519-92b3-4a4936750384","slice_uuid":null}],"gpus":[{"info":{"index":0,"uuid":"GPU-77f9710e-d486-5519-92b3-4a4936750384","model":"NVIDIA B200","minor":1,"pci_bus_id":"00000000:18:00.0","range":{"min":200,"max":1000},"default_limit":1000,"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-77f9710e-d486-5519-92b3-4a4936750384","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":473924},"found_limit":1000,"has_old_draw":true,"reach":200,"energy_mj":null,"utilization_pct":100,"signals":{"mean_draw":429734,"is_held_back":false,"clock":null,"memory_pct":null,"pipes":null,"dram":null,"ceiling":null,"is_unsettled":false,"has_other_clocks":false},"fault":null},"charge":200,"grant":200,"granted_in":1798752939495,"reserved":null},{"info":{"index":1,"uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","model":"NVIDIA B200","minor":0,"pci_bus_id":"00000000:24:00.0","range":{"min":200,"max":1000},"default_limit":1000,"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-6fed4012-7d7e-541b-81d1-a57524f4050f","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":741770},"found_limit":1000,"has_old_draw":true,"reach":200,"energy_mj":null,"utilization_pct":100,"signals":{"mean_draw":719334,"is_held_back":true,"clock":null,"memory_pct":null,"pipes":null,"dram":null,"ceiling":null,"is_unsettled":false,"has_other_clocks":false},"fault":null},"charge":200,"grant":200,"granted_in":1798752940243,"reserved":null}],"holds":[],"released":[],"problem":null,"last_report":1798752940618,"mig":{"standing":null,"part":null}}');
INSERT INTO "nodes" VALUES('n2','{"name":"n2","generation":1798752940656,"mode":null,"preset":{"profiles":[],"cap":null,"strict":false},"gpu_presets":[[1,{"profiles":[],"cap":"700W","strict":false}]],"absent":false,"slurm_boot":null,"has_rebooted":false,"has_agent":true,"version":"0.2.0","driver":"595.71.05","unreadable":[],"unseen":0,"slurm_order":[{"gpu_uuid":"GPU-9505b039-37eb-5c0a-bb3c-14948576e9c9","slice_uuid":null},{"gpu_uuid":"GPU-ea8a0bcf-03a0-5a96-9cf1-7fe838cde1f2","slice_uuid":null}],"gpus":[{"info":{"index":0,"uuid":"GPU-ea8a0bcf-03a0-5a96-9cf1-7fe838cde1f2","model":"NVIDIA B200","minor":1,"pci_bus_id":"00000000:18:00.0","range":{"min":200,"max":1000},"default_limit":1000,"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-ea8a0bcf-03a0-5a96-9cf1-7fe838cde1f2","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":401172},"found_limit":1000,"has_old_draw":true,"reach":200,"energy_mj":null,"utilization_pct":100,"signals":{"mean_draw":415496,"is_held_back":false,"clock":null,"memory_pct":null,"pipes":null,"dram":null,"ceiling":null,"is_unsettled":false,"has_other_clocks":false},"fault":null},"charge":200,"grant":200,"granted_in":1798752939505,"reserved":null},{"info":{"index":1,"uuid":"GPU-9505b039-37eb-5c0a-bb3c-14948576e9c9","model":"NVIDIA B200","minor":0,"pci_bus_id":"00000000:24:00.0","range":{"min":200,"max":1000},"default_limit":1000,"profiles":[{"id":0,"priority":5,"conflicts":[1,13]},{"id":1,"priority":6,"conflicts":[0,4,5,13]},{"id":4,"priority":4,"conflicts":[1,5,13]},{"id":5,"priority":3,"conflicts":[1,4,13]},{"id":6,"priority":2,"conflicts":[7,13]},{"id":7,"priority":1,"conflicts":[6,13]},{"id":13,"priority":0,"conflicts":[0,1,4,5,6,7]}],"slices":[]},"state":{"uuid":"GPU-9505b039-37eb-5c0a-bb3c-14948576e9c9","reading":{"settings":{"limit":200000,"profiles":[],"persistence":true},"enforced_limit":200000,"enforced_profiles":[],"draw":402548},"found_limit":1000,"has_old_draw":true,"reach":200,"energy_mj":null,"utilization_pct":100,"signals":{"mean_draw":423898,"is_held_back":false,"clock":null,"memory_pct":null,"pipes":null,"dram":null,"ceiling":null,"is_unsettled":false,"has_other_clocks":false},"fault":null},"charge":200,"grant":200,"granted_in":1798752939506,"reserved":null}],"holds":[],"released":[],"problem":null,"last_report":1798752940618,"mig":{"standing":null,"part":null}}');
CREATE TABLE peaks (
        from_ms INTEGER NOT NULL,
        domain TEXT NOT NULL,
        json TEXT NOT NULL,
        PRIMARY KEY (from_ms, domain)
    ) WITHOUT ROWID;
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
INSERT INTO "runs" VALUES(1,1,NULL,1,1798752939750,1798752940218,0,1,'{"id":1,"job":{"id":1,"restart_count":0,"cluster":"lab","uid":2001,"user":"alice","account":null,"partition":"gpu","qos":null,"pool":null},"title":"e841561342ab429db126158d7b5628d4","alias":null,"request":{"profiles":[1],"cap":null,"strict":false},"pool":"default","ruling":{"rules":{"default_bundle":null,"default_profiles":[],"allowed_profiles":null,"min_cap":null,"max_cap":null},"replacement":null,"refusal":null},"node_count":1,"without_gpus":false,"bundle":"MaxQ","priority":10,"started":1798752939750,"ended":1798752940218,"refusal":null}');
CREATE TABLE steps (
        hold_id TEXT NOT NULL,
        step INTEGER NOT NULL,
        json TEXT NOT NULL,
        PRIMARY KEY (hold_id, step)
    ) WITHOUT ROWID;
INSERT INTO "steps" VALUES('01a2ce07af22-43bddb02bc3e9e09',0,'{"id":0,"from_ms":235,"until_ms":320,"gpus":[{"index":1,"before_mj":181739,"after_mj":250977}],"is_estimate":false,"has_overlap":false}');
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
CREATE INDEX findings_by_end ON findings (ended_ms);
COMMIT;
PRAGMA user_version = 2;
