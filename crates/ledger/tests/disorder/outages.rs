//! What idle GPUs rest at, and what a node does with its watts while the server is away.

use libpower::converge::SyncStage;
use libpower::job::Job;
use libpower::request::Request;
use libpower::units::{Amount, JobId, Watts};

use crate::machine::{Reboot, Trouble};
use crate::world::World;

/// n2's rack has 3,300 W for n2, n3 and half of n1, which makes 406 W for each of their GPUs.
const NODE: usize = 2;
const SHARE: u32 = 406;

fn job(id: u32) -> Job {
    Job {
        id: JobId(id),
        ..Job::default()
    }
}

fn limits(world: &World) -> [u32; 3] {
    world.nodes[NODE].machine.limits().map(|limit| limit.0)
}

fn cut_off_at_rest() -> World {
    let mut world = World::new("MaxP");
    world.run_smoothly(10_000);
    assert_eq!(limits(&world), [SHARE; 3]);
    world.nodes[NODE].is_cut_off = true;
    world
}

fn start(world: &mut World, id: u32, request: Request, slots: &[usize]) {
    world.prolog(NODE, &job(id), request, slots);
    for message in std::mem::take(&mut world.network) {
        world.deliver(message);
    }
}

#[test]
fn offline_a_job_takes_watts_from_its_idle_neighbours_and_shares_them_with_the_next() {
    let mut world = cut_off_at_rest();
    start(&mut world, 1, Request::NONE, &[0]);
    assert_eq!(limits(&world), [700, 318, 200]);
    start(&mut world, 2, Request::NONE, &[1]);
    assert_eq!(limits(&world), [509, 509, 200]);
}

#[test]
fn offline_a_capped_job_costs_the_next_one_nothing() {
    let mut world = cut_off_at_rest();
    let capped = Request {
        cap: Some(Amount::Watts(Watts(250))),
        ..Request::NONE
    };
    start(&mut world, 1, capped, &[0, 1, 2]);
    assert_eq!(limits(&world), [250; 3]);
    world.epilog(NODE, &job(1));
    start(&mut world, 2, Request::NONE, &[0, 1, 2]);
    assert_eq!(limits(&world), [SHARE; 3]);
}

#[test]
fn offline_nothing_rises_on_watts_that_were_not_read_back_as_free() {
    let mut world = cut_off_at_rest();
    world.nodes[NODE].machine.trouble = Trouble::LostGpu(2);
    start(&mut world, 1, Request::NONE, &[0]);
    assert_eq!(limits(&world), [2 * SHARE - 200, 200, SHARE]);
}

#[test]
fn the_server_takes_up_a_move_without_lowering_the_job() {
    let mut world = cut_off_at_rest();
    start(&mut world, 1, Request::NONE, &[0]);
    world.mend();
    let raises = world.judge.raises;
    world.run_smoothly(2000);
    assert_eq!(limits(&world), [700, 318, 200]);
    assert_eq!(world.judge.raises, raises);
}

#[test]
fn a_node_that_boots_in_an_outage_stays_at_its_minimum() {
    let mut world = cut_off_at_rest();
    world.reboot(NODE, Reboot::Orderly);
    world.wake_agent(NODE, SyncStage::Down);
    start(&mut world, 1, Request::NONE, &[0]);
    assert_eq!(limits(&world), [200; 3]);
    world.mend();
    world.run_smoothly(2000);
    assert_eq!(limits(&world)[0], 700);
}
