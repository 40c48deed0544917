use super::*;
use crate::allocation::{AllocatedGpu, AllocationId, Cause, LocalAllocation, summary};
use crate::clock::Uptime;
use crate::gpu::{Gpu, LimitRange};
use crate::job::Job;
use crate::policy::Policy;
use crate::protocol::sync::{Generation, Grant};
use crate::request::Request;
use crate::units::{Amount, JobId};

const NOW: &NodeTime = &NodeTime {
    wall: Timestamp(1000),
    uptime: Uptime {
        boot_id: String::new(),
        uptime_ns: 5_000_000_000,
    },
};

fn gpu() -> Gpu {
    Gpu {
        uuid: "a".into(),
        range: Some(LimitRange {
            min: Watts(200),
            max: Watts(700),
        }),
        ..Gpu::default()
    }
}

fn at(watts: u32) -> Reading {
    let settings = GpuSettings {
        limit: Some(Watts(watts).into()),
        profiles: None,
        persistence: Some(false),
    };
    Reading {
        settings,
        ..Reading::default()
    }
}

fn allocation(name: &str, job: u32, cap: Option<u32>, shared: bool) -> NodeAllocation {
    NodeAllocation {
        id: AllocationId(name.into()),
        job: Job {
            id: JobId(job),
            ..Job::default()
        },
        request: Request {
            cap: cap.map(|cap| Amount::Watts(Watts(cap))),
            ..Request::NONE
        },
        gpus: vec![AllocatedGpu {
            uuid: "a".into(),
            shared,
            ..AllocatedGpu::default()
        }],
        ..NodeAllocation::default()
    }
}

fn holding(allocations: Vec<NodeAllocation>) -> Record {
    Record {
        allocations,
        ..Record::default()
    }
}

fn granted(generation: u64, allocations: &[&str], watts: u32) -> DesiredState {
    let grant = Grant {
        uuid: "a".into(),
        allocations: allocations
            .iter()
            .map(|name| AllocationId((*name).into()))
            .collect(),
        limit: Watts(watts),
        idle_limit: Some(Watts(200)),
        is_for_admin_group: false,
        profiles: Default::default(),
        cause: Cause::Target,
    };
    DesiredState {
        generation: Generation(generation),
        budgeted: true,
        grants: vec![grant],
        ..DesiredState::default()
    }
}

fn limit(record: &Record, reading: u32, freshness: GrantFreshness) -> u32 {
    record
        .target_settings(&gpu(), &at(reading), &Policy::default(), freshness)
        .settings
        .limit
        .unwrap()
        .round_up()
        .0
}

#[test]
fn outside_a_budget_a_job_that_asks_for_nothing_changes_nothing() {
    let target_settings = holding(vec![allocation("h", 1, None, false)]).target_settings(
        &gpu(),
        &at(500),
        &Policy::default(),
        GrantFreshness::Fresh,
    );
    assert_eq!(target_settings.settings, at(500).settings);
}

#[test]
fn no_job_lifts_a_gpu_above_the_site_s_limit() {
    assert_eq!(
        limit(
            &holding(vec![allocation("h", 1, Some(650), false)]),
            500,
            GrantFreshness::Fresh
        ),
        500
    );
    assert_eq!(
        limit(
            &holding(vec![allocation("h", 1, Some(400), false)]),
            500,
            GrantFreshness::Fresh
        ),
        400
    );
}

#[test]
fn a_held_setting_turns_persistence_on_and_a_release_restores_it() {
    let mut record = holding(vec![allocation("h", 1, Some(400), false)]);
    assert_eq!(
        record
            .target_settings(&gpu(), &at(500), &Policy::default(), GrantFreshness::Fresh)
            .settings
            .persistence,
        Some(true)
    );
    record.found.insert("a".into(), at(500).settings);
    record.end_allocations(EndedBy::Epilog, NOW, |_| true);
    let target_settings =
        record.target_settings(&gpu(), &at(400), &Policy::default(), GrantFreshness::Lost);
    assert_eq!(
        (target_settings.settings, target_settings.restores),
        (at(500).settings, true)
    );
}

#[test]
fn options_count_only_on_a_whole_gpu() {
    assert_eq!(
        limit(
            &holding(vec![allocation("h", 1, Some(300), true)]),
            700,
            GrantFreshness::Fresh
        ),
        700
    );
}

#[test]
fn offline_a_budgeted_gpu_is_only_lowered() {
    let mut record = holding(vec![allocation("h", 1, None, false)]);
    record.found.insert("a".into(), at(700).settings);
    record.accept(granted(1, &["h"], 600), NOW);
    assert_eq!(limit(&record, 200, GrantFreshness::Fresh), 600);
    assert_eq!(limit(&record, 200, GrantFreshness::Lost), 200);
    assert_eq!(limit(&record, 700, GrantFreshness::Lost), 600);
    record.open(allocation("next", 2, Some(650), false), NOW);
    assert_eq!(
        limit(&record, 200, GrantFreshness::Fresh),
        200,
        "the grant was for another allocation"
    );
    record.end_allocations(EndedBy::Epilog, NOW, |_| true);
    assert_eq!(limit(&record, 600, GrantFreshness::Lost), 200);
}

#[test]
fn an_older_desired_state_is_never_applied() {
    let mut record = Record::default();
    assert!(record.accept(granted(5, &[], 300), NOW));
    assert!(!record.accept(granted(4, &[], 700), NOW));
    assert_eq!(limit(&record, 300, GrantFreshness::Fresh), 300);
}

#[test]
fn a_repeated_prolog_keeps_its_allocation_and_another_job_s_ends_it() {
    let mut record = Record::default();
    record.open(allocation("first", 1, Some(400), false), NOW);
    record.open(allocation("again", 1, Some(400), false), NOW);
    assert_eq!(
        (record.allocations.len(), &*record.allocations[0].id.0),
        (1, "first")
    );
    record.open(allocation("next", 2, None, true), NOW);
    record.open(allocation("beside", 3, None, true), NOW);
    let open: Vec<&str> = record
        .open_allocations()
        .map(|allocation| allocation.id.0.as_str())
        .collect();
    assert_eq!(open, ["next", "beside"]);
}

#[test]
fn observe_and_pause_write_nothing() {
    for mode in [Mode::Observe, Mode::Pause] {
        let mut record = holding(vec![allocation("h", 1, Some(300), false)]);
        record.desired.mode = mode;
        assert_eq!(
            record
                .target_settings(&gpu(), &at(700), &Policy::default(), GrantFreshness::Fresh)
                .settings,
            at(700).settings
        );
    }
}

#[test]
fn the_record_holds_what_was_read_back() {
    let mut record = holding(vec![allocation("h", 1, Some(300), false)]);
    let target_settings =
        record.target_settings(&gpu(), &at(700), &Policy::default(), GrantFreshness::Fresh);
    record.audit(
        &gpu(),
        &target_settings,
        &at(700),
        Some("no permission"),
        NOW,
    );
    record.note_satisfied_allocations();
    let held = &record.allocations[0];
    assert_eq!(summary::enforced(held).unwrap(), "1 GPU at 700 W");
    assert_eq!(
        summary::warnings(held)[1],
        "GPU 0: NVML failed: no permission"
    );
    assert!(!held.satisfied);
}

fn started_at(second: u64, allocation: NodeAllocation) -> NodeAllocation {
    let start_uptime = Uptime {
        boot_id: String::new(),
        uptime_ns: second * 1_000_000_000,
    };
    NodeAllocation {
        start_uptime: Some(start_uptime),
        ..allocation
    }
}

#[test]
fn a_late_prolog_does_not_take_the_gpus_from_the_next_job() {
    let mut record = Record::default();
    record.open(started_at(4, allocation("next", 2, None, false)), NOW);
    record.open(started_at(1, allocation("late", 1, Some(300), false)), NOW);
    let open: Vec<&str> = record
        .open_allocations()
        .map(|allocation| allocation.id.0.as_str())
        .collect();
    assert_eq!(open, ["next"]);
}

#[test]
fn a_prolog_that_comes_after_the_adoption_completes_the_same_allocation() {
    let adopted = NodeAllocation {
        adopted: true,
        ..allocation("adopted", 1, None, false)
    };
    let mut record = holding(vec![adopted]);
    record.open(allocation("real", 1, Some(300), false), NOW);
    assert_eq!(
        (record.allocations.len(), &*record.allocations[0].id.0),
        (1, "adopted")
    );
    assert_eq!(limit(&record, 700, GrantFreshness::Fresh), 300);
}

#[test]
fn an_allocation_lasts_as_long_as_the_uptime_says() {
    let allocation = NodeAllocation {
        started: Timestamp(900_000),
        ..started_at(1, allocation("h", 1, None, false))
    };
    let mut record = holding(vec![allocation]);
    record.end_allocations(EndedBy::Epilog, NOW, |_| true);
    assert_eq!(record.allocations[0].ending.unwrap().at, Timestamp(904_000));
}

/// A budgeted job's limit, under a grant of 700 W, after another writer has changed each first limit to the second.
fn limit_after(found: u32, changes: &[(u32, u32)], has_rebooted: bool) -> u32 {
    let mut record = holding(vec![allocation("h", 1, None, false)]);
    record.found.insert("a".into(), at(found).settings);
    record.accept(granted(1, &["h"], 700), NOW);
    for (left, seen) in changes {
        record.gpus = vec![record.gpu_state("a", Some(at(*left)), None)];
        if has_rebooted {
            record.gpu_record_mut("a").is_unread_since_boot = true;
        }
        record.notice_other_writer(&gpu(), &at(*seen), &Policy::default());
    }
    limit(&record, 200, GrantFreshness::Fresh)
}

#[test]
fn the_site_limit_follows_a_hand_and_no_reset_lifts_it() {
    assert_eq!(limit_after(400, &[], false), 400);
    assert_eq!(limit_after(700, &[(700, 250)], false), 250);
    assert_eq!(
        limit_after(700, &[(200, 450)], false),
        700,
        "a raise under a job lowers nothing"
    );
    assert_eq!(limit_after(700, &[(700, 250), (250, 450)], false), 450);
    assert_eq!(limit_after(700, &[(700, 250), (250, 700)], false), 700);
    assert_eq!(limit_after(400, &[(400, 700)], false), 700);
    assert_eq!(limit_after(400, &[(200, 700)], true), 400);
    assert_eq!(
        limit_after(700, &[(200, 500)], true),
        500,
        "by a boot script"
    );
    assert_eq!(limit_after(700, &[(200, 200)], true), 700);
}

#[test]
fn local_state_follows_its_allocation_and_ends_with_it() {
    let adopted = NodeAllocation {
        adopted: true,
        ..allocation("adopted", 1, None, false)
    };
    let id = adopted.id.clone();
    let mut record = holding(vec![adopted]);
    let mut real = LocalAllocation::from(allocation("real", 1, Some(300), false));
    real.local.needs_check = true;
    record.open(real, NOW);
    assert!(record.local_state(&id).needs_check);

    let in_file = serde_json::to_string(&record.with_local_state(&record.allocations[0])).unwrap();
    let published: Vec<LocalAllocation> = vec![serde_json::from_str(&in_file).unwrap()];
    let rebuilt = crate::converge::OriginalSettings::default().rebuild(String::new(), published);
    assert_eq!(rebuilt.allocations, record.allocations);
    assert_eq!(rebuilt.local_states, record.local_states);

    record.end_allocations(EndedBy::Epilog, NOW, |_| true);
    record.drop_ended_allocations();
    assert!(record.local_states.is_empty());
}
