//! `gpupower simulate`, on traces written here.

use std::process::Command;

use serde_json::{Value, json};

const CSV: &str =
    "job_id,submission_time,duration,num_gpu\na,100,1800,2\nb,160,3600,8\nc,1060,900,1\n";
const SACCT: &str = "\
JobID|JobName|Submit|Start|End|AllocTRES
7|a|b|2026-03-13T10:00:00|2026-03-13T10:05:00|2026-03-13T10:35:00|cpu=4,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G
7.batch|batch|2026-03-13T10:05:00|2026-03-13T10:05:00|2026-03-13T10:35:00|cpu=4,gres/gpu=2
8_1|\"odd|2026-03-13T10:01:00|2026-03-13T23:30:00|2026-03-14T00:30:00|gres/gpu:a100=4,gres/gpu:h100=4
9|c|2026-03-13T10:16:00|2026-03-13T10:16:00|2026-03-13T10:31:00|gres/gpu=1
10|cpu|2026-03-13T10:16:00|2026-03-13T10:16:00|2026-03-13T10:31:00|cpu=1
11|pending|2026-03-13T10:16:00|None|2026-03-13T10:17:00|
12|running|2026-03-13T10:16:00|2026-03-13T10:16:00|Unknown|gres/gpu=1
13|huge|2026-03-13T10:16:00|2026-03-13T10:16:00|2026-03-13T10:31:00|gres/gpu=16
";

/// The exit status, standard output and standard error, and the file `out.svg`.
fn simulate(trace: &[u8], options: &str) -> (i32, String, String, String) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    std::fs::write(folder.path().join("trace"), trace).expect("a writable folder");
    let topology = "[[domain]]\nname='rack'\nlimit=2200\n\
        [[nodes]]\nnames='n[1-2]'\nparents=['rack']\nbase_load=300\n";
    std::fs::write(folder.path().join("site.toml"), topology).expect("a writable folder");
    let output = Command::new(env!("CARGO_BIN_EXE_gpupower"))
        .args(["simulate", "--trace", "trace"])
        .args(options.split(' '))
        .current_dir(&folder)
        .output()
        .expect("a built gpupower");
    let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
    let svg = std::fs::read_to_string(folder.path().join("out.svg")).unwrap_or_default();
    let status = output.status.code().expect("no signal");
    (status, text(output.stdout), text(output.stderr), svg)
}

fn report(trace: &[u8], options: &str) -> Value {
    let (status, out, errors, _) = simulate(trace, &format!("--json {options}"));
    assert_eq!(status, 0, "{errors}{}", String::from_utf8_lossy(trace));
    serde_json::from_str(&out).expect("JSON")
}

#[test]
fn every_form_of_a_history_gives_the_same_answer() {
    let answer = |trace: &[u8]| report(trace, "--gpus 8 --budget 70%");
    let expected = answer(CSV.as_bytes());
    assert_eq!(expected["budget_w"], 2240.0);
    for policy in [
        "uncapped",
        "fewer-gpus",
        "equal-cap",
        "fitted",
        "steered",
        "foresight",
    ] {
        assert_eq!(expected["policies"][policy]["work_done"], 9.25, "{policy}");
    }
    assert_eq!(expected["policies"]["uncapped"]["p99_slowdown"], 1.0);
    assert_eq!(expected["policies"]["fewer-gpus"]["gpus"], 5);

    let run = |start: u64, length: u64, gpus| json!({"started_ms": start * 1000, "ended_ms": (start + length) * 1000, "gpus": vec![json!({}); gpus]});
    let history = json!({"jobs": [run(1060, 900, 1), run(160, 3600, 8), run(100, 1800, 2)]});
    let utf16 = format!("\u{feff}{}", CSV.replace(',', "\t"));
    let forms: [Vec<u8>; 9] = [
        format!("{CSV}Total,1320,6300,8\n").into(),
        "JobID;Submit;Elapsed;AllocTRES\n7;46094,5;0:30:00;gres/gpu=2\n7;46094,5;0:29:00;gres/gpu=2\n7,1;46094,5;0:01:00;gres/gpu=2\n8;46094,500694;1:00:00;gres/gpu=8\n9,0;46094,511111;0:15:00;gres/gpu=1\n".into(),
        SACCT.into(),
        history.to_string().into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "\u{feff}Our jobs;;\r\n\r\nNum GPU;Duration (s);Submission Time\r\n2;1.800,00;100\r\n;;\r\n8;3,6E+03;160\r\n1;900;1.060\r\n".into(),
        "num_gpu,duration,submission_time,\r2.0,\"1,800\",100,\r8,3600,160,\r1,900,\"1,060\",".into(),
        "Submit|Elapsed|ReqTRES|\n100|30:00|gres/gpu=2|\n160|0-01:00:00|gres/gpu=8|\n1060|00:15:00|gres/gpu=1|\n".into(),
        "JobID,Submit,ElapsedRaw,AllocTRES\n1,3/13/26 1:00 PM,1800,\"cpu=1,gres/gpu=2\"\n2,3/13/2026 13:01,3600,gres/gpu=8\n3,3/13/2026 13:16:00,900,gres/gpu=1\n".into(),
    ];
    for form in forms {
        let shown = String::from_utf8_lossy(&form);
        assert_eq!(answer(&form)["policies"], expected["policies"], "{shown}");
    }
    let left_out = [
        "had no GPUs",
        "never ran",
        "had not ended",
        "needed more than --gpus 8",
    ];
    let notes = left_out.map(|why| format!("left out 1 job that {why}"));
    assert_eq!(answer(SACCT.as_bytes())["notes"], json!(notes));
}

#[test]
fn bad_input_is_named_with_its_line() {
    let header = "submission_time,duration,num_gpu\n";
    for (trace, options, message) in [
        ("", "70%", "trace: it is empty"),
        (header, "70%", "trace: it has no job to replay"),
        (
            "JobID|Submit|Elapsed\n",
            "70%",
            "trace:1: the header lacks a column; add num_gpu or AllocTRES",
        ),
        (
            &format!("{header}0,60,1\n\n5,-60,1\n"),
            "70%",
            "trace:4: duration '-60' is not a number",
        ),
        (
            &format!("{header}0,60,1.5\n"),
            "70%",
            "trace:2: num_gpu '1.5' is not a whole number",
        ),
        (
            &format!("{header}0,1,800,1\n"),
            "70%",
            "trace:2: the row has 4 cells",
        ),
        (
            &format!("{header}0,9e9,1\n"),
            "70%",
            "longer than two years",
        ),
        (
            &format!("{header}1/2/2026 10:00,60,1\n"),
            "70%",
            "the day or the month",
        ),
        (
            "submission_time;duration;num_gpu\n0;1.800;1\n",
            "70%",
            "a thousands separator",
        ),
        (
            CSV,
            "70",
            "lacks 730 W even with every GPU at its minimum of 100 W; raise the limit or take fewer GPUs (for a share, write 70%)",
        ),
    ] {
        let (status, _, errors, _) =
            simulate(trace.as_bytes(), &format!("--gpus 8 --budget {options}"));
        assert!(
            status == 2 && errors.contains(message),
            "{status}: {errors}"
        );
    }
}

#[test]
fn a_topology_bounds_every_policy_but_uncapped() {
    let report = report(
        CSV.as_bytes(),
        "--gpus 8 --topology site.toml --saturate --window 2h",
    );
    assert_eq!(report["budget_w"], 2200.0);
    assert_eq!(report["binding_domains"], json!(["rack"]));
    for (name, policy) in report["policies"].as_object().unwrap() {
        let most_w = if name == "uncapped" { 3800.0 } else { 2200.0 };
        assert_eq!(policy["peak_charge_w"], most_w, "{name}");
        assert_eq!(policy["length_s"], 7200.0, "{name}");
    }
}

#[test]
fn a_budget_in_which_no_gpu_fits_at_full_power_still_gets_its_report_and_plot() {
    let options = "--gpus 1 --budget 250W --saturate --window 1h --plot out.svg";
    let (status, out, errors, svg) = simulate(CSV.as_bytes(), options);
    assert_eq!(status, 0, "{errors}");
    assert!(out.starts_with("A model of 1 job on 1 GPU") && out.contains("Not even one GPU"));
    assert!(svg.contains("Draw against the limit") && svg.contains("Work against budget"));
    assert!(!svg.contains("NaN") && !svg.contains("inf"));
}

#[test]
fn a_quiet_and_a_busy_cluster_stand_side_by_side() {
    let trace = format!(
        "submission_time,duration,num_gpu\n{}",
        "0,1200,1\n".repeat(50)
    );
    let options = "--gpus 64 --budget 70% --saturate --window 2h";
    let both = report(trace.as_bytes(), options);
    assert_eq!(both["policies"], both["scenarios"][0]["policies"]);
    let gain = |at: usize, over: &str| {
        both["scenarios"][at][format!("steered_gain_over_{over}")]
            .as_f64()
            .unwrap()
    };
    assert!(gain(0, "equal_cap") > gain(1, "equal_cap") + 0.01 && gain(1, "equal_cap") > -0.002);
    // At 70%, the measured jobs do 18 to 33% more work than 70% of the GPUs would. Pauses add a little.
    assert!((0.18..0.36).contains(&gain(1, "fewer_gpus")), "{both}");
    let text = simulate(trace.as_bytes(), options).1;
    assert!(
        text.contains("34% busy / a busy cluster") && text.contains("100.0 / 100.0"),
        "{text}"
    );

    let own = report(trace.as_bytes(), &format!("{options} --busy 80%"));
    assert_eq!(
        (
            own["scenarios"].as_array().unwrap().len(),
            &own["busy_share"]
        ),
        (1, &json!(0.8))
    );
}

#[test]
fn each_model_of_a_mixed_cluster_keeps_its_own_range() {
    let mixed = report(
        CSV.as_bytes(),
        "--gpus H100:4,gpu:a100:4,300W:2 --budget 50% --saturate --window 1h",
    );
    assert_eq!(
        (&mixed["budget_w"], &mixed["binding_domains"]),
        (&json!(2500.0), &json!([]))
    );
    assert_eq!(
        mixed["gpu_models"][2],
        json!({"count": 4, "min_w": 200, "max_w": 700})
    );
    assert_eq!(mixed["policies"]["fewer-gpus"]["gpus"], 5);
    for name in ["fewer-gpus", "equal-cap", "fitted", "steered"] {
        assert_eq!(mixed["policies"][name]["peak_charge_w"], 2500.0, "{name}");
    }
    for (options, message) in [
        ("--gpus h10:4", "'h10' is no model"),
        ("--gpus 4:4", "'4' is no model"),
        ("--gpus 1,024", "write a number"),
        ("--gpus 8", "give --budget"),
        ("--budget 70%", "say with --gpus"),
    ] {
        let (status, _, errors, _) = simulate(CSV.as_bytes(), options);
        assert!(status == 2 && errors.contains(message), "{errors}");
    }
}

fn work_and_notes(trace: &str) -> (Value, Value) {
    let answer = report(trace.as_bytes(), "--gpus 16 --budget 100% --busy 100%");
    (
        answer["policies"]["uncapped"]["work_done"].clone(),
        answer["notes"].clone(),
    )
}

#[test]
fn a_user_s_text_drops_no_job_in_any_order_of_columns() {
    let texts = [
        "plain",
        "",
        "ls | wc",
        "|",
        "a\nb",
        "x|\n\n|y\n",
        "\"q",
        "7|8",
        "a;b",
        "a || exit 1\npython x",
        "resnet|lr=0.1|bs=32",
        "gpu|bigmem",
        "cat a |\n  wc",
        "\"a",
        "b\"",
    ];
    let mut columns = [
        "JobID",
        "JobName",
        "Start",
        "End",
        "Comment",
        "AllocTRES",
        "State",
        "SubmitLine",
        "User",
    ];
    for turn in 0..144 {
        columns.rotate_left(1);
        columns.swap(turn % 7, turn % 5);
        let separator = if turn % 8 == 0 { ";" } else { "|" };
        // `sacct -p` ends each row with the separator.
        let end = if turn % 5 == 0 {
            format!("{separator}\n")
        } else {
            "\n".to_owned()
        };
        let row = |job: usize| {
            let cells = columns.iter().enumerate().map(|(at, name)| match *name {
                "JobID" => format!("{job}"),
                "Start" => "2026-01-01T00:00:00".to_owned(),
                "End" => "2026-01-01T01:00:00".to_owned(),
                "AllocTRES" => format!("cpu=2,gres/gpu={job},mem=1G"),
                "State" => "CANCELLED by 5".to_owned(),
                "User" => "alice".to_owned(),
                _ => texts[(turn + job * at) % texts.len()].to_owned(),
            });
            Vec::from_iter(cells).join(separator) + &end
        };
        let trace = format!(
            "{}{end}{}",
            columns.join(separator),
            String::from_iter((1..=4).map(row))
        );
        assert_eq!(work_and_notes(&trace), (json!(10.0), json!([])), "{trace}");
    }
}

#[test]
fn a_row_that_is_cut_short_is_not_taken_for_the_text_of_the_one_before() {
    let trace = "JobID|Submit|Elapsed|AllocTRES|SubmitLine|User\n\
                 1|2026-01-01T00:00:00|01:00:00|gres/gpu=1|sbatch x|al\n\
                 2|2026-01-01T00:00:00";
    let (status, _, errors, _) = simulate(trace.as_bytes(), "--gpus 8 --budget 100%");
    assert!(
        status == 2 && errors.contains("trace:3: Elapsed"),
        "{errors}"
    );
}

#[test]
fn slices_of_any_spelling_and_the_older_gres_columns_are_read() {
    let trace = |header: &str, cells: &[&str]| {
        let rows = cells.iter().enumerate();
        let rows = rows.map(|(id, cell)| format!("{id}|2026-01-01T00:00:00|01:00:00|{cell}\n"));
        format!("JobID|Submit|Elapsed|{header}\n{}", String::from_iter(rows))
    };
    let kinds = ["a100_1g_10gb", "1g10gb", "a100_3g", "a100-MIG", "v100_32g"];
    let cells = kinds.map(|kind| format!("gres/gpu:{kind}=1,gres/gpu=1"));
    let (work, notes) = work_and_notes(&trace("AllocTRES", &cells.each_ref().map(|it| &**it)));
    assert_eq!(work, json!(1.0));
    assert!(notes.to_string().contains("4 jobs that had only parts"));
    let older = trace("AllocTRES|AllocGRES", &["cpu=4|gpu:2", "cpu=4|gpu:v100"]);
    assert_eq!(work_and_notes(&older), (json!(3.0), json!([])));
    let per_node = trace("ReqGRES", &["PER_NODE:gpu:2"]);
    assert!(
        simulate(per_node.as_bytes(), "--gpus 8 --budget 100%")
            .2
            .contains("export AllocTRES")
    );
}

#[test]
fn sacct_s_json_other_tools_columns_and_slices_are_read() {
    let job = |end: Value, gres: &[(&str, u32)]| {
        let allocated = Vec::from_iter(
            gres.iter()
                .map(|(name, count)| json!({"type": "gres", "name": name, "count": count})),
        );
        json!({"time": {"submission": 50, "start": 100, "end": end}, "tres": {"allocated": allocated}})
    };
    let history = json!({"meta": {}, "jobs": [
        job(json!(3700), &[("gpu", 2), ("gpu:h100", 2), ("gpumem", 80)]),
        job(json!({"set": true, "number": 3700}), &[("gpu", 2), ("gpu:1g.10gb", 1)]),
        job(json!(3700), &[("gpu", 1), ("gpu:nvidia_a100_3g.20gb", 1)]),
        job(json!(0), &[("gpu", 1)]),
    ]});
    let notes = [
        "had only parts of GPUs, such as MIG slices",
        "had not ended",
    ]
    .map(|why| format!("left out 1 job that {why}"));
    for above in ["", "[ops@login ~]$ sacct -a --json\n"] {
        let trace = format!("{above}{history:#}");
        assert_eq!(work_and_notes(&trace), (json!(3.0), json!(notes)));
    }
    for trace in [
        "gpu_num,start_time,end_time\n2,2026-02-01 00:00:00,2026-02-01 01:00:00",
        "timestamp,run_time,gpus_req\n2026-02-01 00:00:00,3600.0,2",
    ] {
        assert_eq!(work_and_notes(trace).0, 2.0);
    }
}

#[test]
fn other_forms_of_sacct_are_named_with_the_command_that_works() {
    let (header, row) = (
        "JobID|Start|Elapsed|AllocTRES\n",
        "1|2026-01-01T00:00:00|01:00:00|cpu=1,gres/gpu=2\n",
    );
    let with = |separator| format!("{header}{row}").replace('|', separator);
    for (trace, form) in [
        (with("|#"), "--delimiter"),
        (with("^"), "--delimiter"),
        (with(","), "--delimiter"),
        (row.to_owned(), "as -n prints it"),
        (
            "%YAML 1.1\n---\njobs:\n- account: lab\n".to_owned(),
            "--yaml",
        ),
        (
            "JobID    Start  AllocTRES\n------ ------- ---------\n".to_owned(),
            "without -P",
        ),
        (
            "when,how long,cards\n1,2,3\n".to_owned(),
            "only 'when, how long, cards'",
        ),
    ] {
        let (status, _, errors, _) = simulate(trace.as_bytes(), "--gpus 8 --budget 70%");
        assert!(
            status == 2 && errors.contains(form) && errors.contains("sacct -a -X -P"),
            "{errors}"
        );
    }
    let wrong = "JobID|Start|Elapsed|AllocTRES|SubmitLine\n1|soon|01:00:00|gres/gpu=2|a\n2|5|60|gres/gpu=1|b\n";
    assert!(
        simulate(wrong.as_bytes(), "--gpus 8 --budget 70%")
            .2
            .contains("trace:2: Start 'soon'")
    );
}
