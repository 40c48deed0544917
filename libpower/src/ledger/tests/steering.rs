//! Steering, from the agents' reports to the limits on the GPUs.

use super::node::{GPUS, RANGE};
use super::world::{NODES, World};
use super::{Disorder, SEEDS, STEPS};
use crate::job::Job;
use crate::ledger::{Admission, Gpus, JobStart};
use crate::request::Request;
use crate::units::{JobId, SlurmIndex, Watts};

/// What the fit alone gives each GPU of n2 and n3 when both are full: their rack has 3,300 W.
const SHARE: Watts = Watts(458);
const ALL_GPUS: [SlurmIndex; GPUS] = [SlurmIndex(0), SlurmIndex(1), SlurmIndex(2)];

/// One steering step, in which every agent reports and every message arrives.
fn step(world: &mut World) {
    (0..NODES.len()).for_each(|node| world.send_report(node));
    for _ in 0..10 {
        for message in std::mem::take(&mut world.network) {
            world.deliver(message);
        }
        world.pass(100);
    }
}

fn steps(world: &mut World, count: usize) {
    (0..count).for_each(|_| step(world));
}

fn job(id: usize) -> Job {
    Job {
        id: JobId(id as u32),
        ..Job::default()
    }
}

/// A hungry job on n2, beside one on n3 that has gone quiet and lent it watts.
fn after_a_loan() -> World {
    let mut world = World::new("MaxLPS");
    world.calm_down();
    for node in [2, 3] {
        world.nodes[node].demands = [Some(RANGE.max); GPUS];
        let now = world.now;
        world.nodes[node].prolog(&job(node), Request::NONE, &ALL_GPUS, now);
    }
    steps(&mut world, 5);
    assert_eq!(limits(&world), [[SHARE; GPUS]; 2]);
    world.nodes[3].demands = [Some(Watts(80)); GPUS];
    steps(&mut world, 10);
    assert_eq!(limits(&world), [[RANGE.max; GPUS], [Watts(210); GPUS]]);
    world
}

fn limits(world: &World) -> [[Watts; GPUS]; 2] {
    [2, 3].map(|node| world.nodes[node].limits())
}

#[test]
fn one_gpu_that_wakes_brings_its_whole_job_back_in_one_step() {
    let mut world = after_a_loan();
    world.nodes[3].demands[1] = Some(RANGE.max);
    step(&mut world);
    assert_eq!(limits(&world), [[SHARE; GPUS]; 2]);
}

#[test]
fn a_job_with_one_gpu_of_stale_telemetry_gets_its_share_back() {
    let mut world = after_a_loan();
    world.nodes[3].demands[0] = None;
    steps(&mut world, 5);
    assert_eq!(limits(&world), [[SHARE; GPUS]; 2]);
}

#[test]
fn a_strict_job_is_not_let_in_on_lent_watts() {
    let mut world = after_a_loan();
    world.ledger.end_job(&job(2), world.now);
    let start = JobStart {
        job: job(9),
        request: Request {
            strict: true,
            ..Request::NONE
        },
        nodes: vec![NODES[2].to_owned()],
        gpus: Gpus::At(vec![(NODES[2].to_owned(), ALL_GPUS.into())]),
        ..JobStart::default()
    };
    let admission = world.ledger.admit(start, world.now);
    assert!(
        matches!(admission, Admission::Refused { .. }),
        "{admission:?}"
    );
}

#[test]
fn in_any_disorder_steering_breaks_no_limit_and_returns_every_loan() {
    let mut steps_with_loans = 0;
    for seed in SEEDS {
        let mut disorder = Disorder::new(seed, "MaxLPS");
        for turn in 0..STEPS {
            let Disorder { dice, world, .. } = &mut disorder;
            if turn < NODES.len() || dice.one_in(30) {
                let demand = Watts([80, 80, 300, 700][dice.below(4)]);
                world.nodes[turn % NODES.len()].demands = [Some(demand); GPUS];
            }
            if dice.one_in(40) {
                steps(world, 4);
            }
            disorder.step();
            steps_with_loans += usize::from(disorder.world.ledger.steering_view().lowered_gpus > 0);
        }
        let admin = disorder.world.admin();
        disorder.world.ledger.set_steering(false, admin).unwrap();
        disorder.calm_down();
        disorder.check_at_rest();
    }
    assert!(
        steps_with_loans > 500,
        "only {steps_with_loans} steps had a loan"
    );
}
