//! Steering, from the agents' reports to the limits on the GPUs.

use ledger::Observation;
use libpower::job::Job;
use libpower::protocol::admission::Admission;
use libpower::request::Request;
use libpower::units::{JobId, Watts};

use crate::site::{GPUS, RANGE};
use crate::slurm::{Allocation, admit};
use crate::world::World;

/// What the fit alone gives each GPU of n2 and n3 when both are full: their rack has 3,300 W.
const SHARE: Watts = Watts(458);
const ALL_GPUS: [usize; GPUS] = [0, 1, 2];
const STEP_MS: u64 = 1000;

fn job(id: usize) -> Job {
    Job {
        id: JobId(id as u32),
        ..Job::default()
    }
}

/// A hungry job on n2, beside one on n3 that has gone quiet and lent it watts.
fn after_a_loan() -> World {
    let mut world = World::new("MaxLPS");
    world.run_smoothly(5 * STEP_MS);
    for node in [2, 3] {
        world.nodes[node].machine.demands = [Some(RANGE.max); GPUS];
        world.prolog(node, &job(node), Request::NONE, &ALL_GPUS);
    }
    world.run_smoothly(5 * STEP_MS);
    assert_eq!(limits(&world), [[SHARE; GPUS]; 2]);
    world.nodes[3].machine.demands = [Some(Watts(80)); GPUS];
    world.run_smoothly(10 * STEP_MS);
    assert_eq!(limits(&world), [[RANGE.max; GPUS], [Watts(210); GPUS]]);
    world
}

fn limits(world: &World) -> [[Watts; GPUS]; 2] {
    [2, 3].map(|node| world.nodes[node].machine.limits())
}

#[test]
fn one_gpu_that_wakes_brings_its_whole_job_back_one_step_after_its_report() {
    let mut world = after_a_loan();
    world.nodes[3].machine.demands[1] = Some(RANGE.max);
    world.run_smoothly(2 * STEP_MS);
    assert_eq!(limits(&world), [[SHARE; GPUS]; 2]);
}

#[test]
fn a_job_with_one_gpu_of_stale_telemetry_gets_its_share_back() {
    let mut world = after_a_loan();
    world.nodes[3].machine.demands[0] = None;
    world.run_smoothly(6 * STEP_MS);
    assert_eq!(limits(&world), [[SHARE; GPUS]; 2]);
}

#[test]
fn a_strict_job_is_not_let_in_on_lent_watts() {
    let mut world = after_a_loan();
    world.observe(Observation::JobEnded(job(2)));
    let strict = Allocation {
        job: job(9),
        request: Request {
            strict: true,
            ..Request::NONE
        },
        slots: [(2, ALL_GPUS.into())].into(),
        is_suspended: false,
    };
    let admission = admit(&strict, &mut world);
    assert!(
        matches!(admission, Admission::Refused { .. }),
        "{admission:?}"
    );
}
