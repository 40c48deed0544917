use super::*;
use crate::testing::*;

const RUN: GroupId = GroupId(1);
const N1: NodeIndex = NodeIndex(0);
const N2: NodeIndex = NodeIndex(1);

/// Job 7 has started on n1, and still has a GPU reserved on n2.
fn half_started() -> Jobs {
    let mut jobs = Jobs::default();
    jobs.start(Run {
        id: RUN,
        job: job(7),
        ..Run::default()
    });
    jobs.reserve(RUN, N1, vec!["a".to_owned()], NOW);
    jobs.reserve(RUN, N2, vec!["b".to_owned()], NOW);
    jobs.add(RUN, N1, allocation(7, "a"), NOW);
    jobs.take_changes();
    jobs.take_history();
    jobs
}

#[test]
fn the_controller_s_epilog_drops_reservations_and_the_node_s_ends_the_group() {
    let mut jobs = half_started();
    jobs.end_run(RUN, &Pools::default(), later(1));
    assert_eq!(jobs.get(RUN).unwrap().nodes, BTreeSet::from([N1]));
    assert!(jobs.take_changes().contains(&Change::Demands(N2)));

    let ending = Some(Ending {
        at: later(2),
        by: EndedBy::Epilog,
    });
    jobs.update(
        N1,
        NodeAllocation {
            ending,
            ..allocation(7, "a")
        },
        later(3),
    );
    assert!(jobs.get(RUN).is_none());
    let last = jobs.take_history().pop();
    assert!(
        matches!(&last, Some(HistoryEntry::Run(run)) if run.ended == Some(later(2))),
        "{last:?}"
    );
}

#[test]
fn an_unchanged_allocation_is_not_stored_again() {
    let mut jobs = half_started();
    jobs.update(N1, allocation(7, "a"), later(1));
    assert_eq!((jobs.take_changes(), jobs.take_history()), (vec![], vec![]));
}

#[test]
fn the_node_is_told_to_end_what_slurm_shows_gone_but_not_what_it_has_lost() {
    for (by, released) in [(EndedBy::Slurm, 1), (EndedBy::LostRecord, 0)] {
        let mut jobs = half_started();
        assert!(jobs.end_unseen(N1, by, NOW, |_| true));
        assert_eq!(jobs.on(N1).released.len(), released);
    }
}

#[test]
fn a_second_run_of_a_job_gets_a_name_of_its_own() {
    let mut jobs = half_started();
    jobs.start(Run {
        id: GroupId(2),
        job: job(7),
        ..Run::default()
    });
    assert_eq!(
        Vec::from_iter(jobs.runs_of(JobId(7)).map(|run| &run.name)),
        ["slurm-7-2", "slurm-7"]
    );
}
