use libpower::allocation::{AllocatedGpu, AllocationId, Cause, NodeAllocation, Period};
use libpower::counters::{CounterTotals, Counters};
use libpower::gpu::{Inventory, Reading};
use libpower::profile::ProfileSet;
use libpower::protocol::sync::{GpuState, Grant, Mode};
use libpower::units::{Milliwatts, Timestamp, Watts};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const START: Timestamp = Timestamp(1_800_000_000_000);

fn connect() -> (AgentEnd, ServerEnd) {
    let (handshake, request) = Handshake::start().unwrap();
    let (cipher, reply) = Handshake::answer(request.as_bytes()).unwrap();
    let agent = AgentEnd::new(handshake.finish(reply.as_bytes()).unwrap());
    (agent, ServerEnd::new(cipher))
}

fn uuid(gpu: usize) -> String {
    format!("GPU-5fd4a3f2-0000-0000-0000-{gpu:012x}")
}

fn throttled(rack: u64) -> Cause {
    let domain = format!("rack{rack}");
    Cause::Throttled { domain }
}

/// A node of 8 GPUs, all in one job.
fn busy_node() -> NodeReport {
    let mut report = NodeReport::default();
    let mut allocation = NodeAllocation::default();
    let counters = Counters {
        energy_mj: Some(0),
        throttled_ns: Some(0),
    };
    for gpu in 0..8 {
        report.gpus.push(GpuState {
            uuid: uuid(gpu),
            reading: Some(Reading::default()),
            ..GpuState::default()
        });
        allocation.gpus.push(AllocatedGpu {
            uuid: uuid(gpu),
            totals: CounterTotals::start(counters, START),
            ..AllocatedGpu::default()
        });
    }
    report.allocations.push(allocation);
    set_limits(&mut report, 1000, Cause::Target);
    sample(&mut report, 1);
    report
}

/// The telemetry after this many intervals of 5 s.
fn sample(report: &mut NodeReport, round: u64) {
    let counters = Counters {
        energy_mj: Some(round * 4_500_000),
        throttled_ns: Some(round * 5_000_000_000),
    };
    report.uptime.uptime_ns = round * 5_000_000_000;
    for gpu in &mut report.gpus {
        gpu.energy_mj = counters.energy_mj;
        gpu.utilization_pct = Some((round % 101) as u8);
        if let Some(reading) = &mut gpu.reading {
            reading.draw = Some(Milliwatts(700_000 + (round % 2) as u32 * 250_000));
        }
    }
    for gpu in report.allocations.iter_mut().flat_map(|it| &mut it.gpus) {
        gpu.totals
            .advance(counters, Timestamp(START.0 + round * 5000));
    }
}

fn set_limits(report: &mut NodeReport, watts: u32, cause: Cause) {
    report.generation.0 += 1;
    for gpu in &mut report.gpus {
        gpu.max_pending_limit = Watts(watts);
        if let Some(reading) = &mut gpu.reading {
            reading.settings.limit = Some(Watts(watts).into());
            reading.enforced_limit = reading.settings.limit;
        }
    }
    for gpu in report.allocations.iter_mut().flat_map(|it| &mut it.gpus) {
        gpu.warnings = vec![format!("{watts} W: {cause}")];
        gpu.timeline.push(Period {
            from: Timestamp(gpu.latest().map_or(START.0, |last| last.from.0 + 60_000)),
            limit: Some(Watts(watts)),
            profiles: ProfileSet::default(),
            cause: cause.clone(),
            step: None,
            joules_before: gpu.totals.joules().ok(),
        });
    }
}

fn drop_stored_periods(report: &mut NodeReport) {
    for gpu in report.allocations.iter_mut().flat_map(|it| &mut it.gpus) {
        gpu.timeline.drain(..gpu.timeline.len().saturating_sub(1));
    }
}

fn change_report(report: &mut NodeReport, kind: u8, number: u64) {
    let at = number as usize % 8;
    report.inventory = None;
    match kind {
        0 | 1 => sample(report, number % 1000),
        2 | 3 => set_limits(report, number as u32 % 1000, throttled(number % 3)),
        4 => drop_stored_periods(report),
        5 => report.gpus[at].reading = None,
        6 => report.gpus[at].reading = Some(Reading::default()),
        7 => report.gpus[at].energy_mj = [None, Some(u64::MAX), Some(number)][at % 3],
        8 => report.gpus[at].fault = Some(number.to_string()),
        9 => report.gpus.swap(0, at),
        10 => report.allocations.append(&mut busy_node().allocations),
        11 => drop(report.allocations.pop()),
        12 => report.inventory = Some(Inventory::default()),
        _ => {
            let mut gpus = report.allocations.iter_mut().flat_map(|it| &mut it.gpus);
            let Some(gpu) = gpus.nth(at) else { return };
            match (kind, gpu.timeline.last_mut()) {
                (13, Some(period)) => period.joules_before = Some(1.0 / 16.0),
                (14, Some(period)) => period.cause = Cause::WriteFailed,
                _ => gpu.timeline.clear(),
            }
        }
    }
}

fn budgeted_node() -> DesiredState {
    let grants = (0..8).map(|gpu| Grant {
        uuid: uuid(gpu),
        allocations: vec![AllocationId("a".to_owned())],
        limit: Watts(1000),
        idle_limit: Some(Watts(200)),
        is_for_admin_group: false,
        profiles: ProfileSet::default(),
        cause: Cause::Target,
    });
    DesiredState {
        grants: grants.collect(),
        ..DesiredState::default()
    }
}

fn change_desired(desired: &mut DesiredState, kind: u8, number: u64) {
    let grant = desired.grants.get_mut(number as usize % 8);
    match (kind, grant) {
        (0, _) => desired.generation.0 = number,
        (1, _) => desired.is_beneath_excess ^= true,
        (2, _) => desired.mode = Mode::Pause,
        (3, _) => drop(desired.grants.pop()),
        (4, _) => *desired = budgeted_node(),
        (5, Some(grant)) => grant.limit = Watts(number as u32 % 3),
        (6, Some(grant)) => grant.idle_limit = None,
        (7, Some(grant)) => grant.cause = throttled(number % 2),
        (8, Some(grant)) => grant.allocations.clear(),
        _ => {}
    }
}

/// Checks that the report arrives as it was, and gives its size on the way.
fn carry_report((agent, server): &mut (AgentEnd, ServerEnd), report: &NodeReport) -> usize {
    let envelope = Envelope {
        id: 70_000,
        wait: Duration::from_micros(4_999_999),
        ..Envelope::default()
    };
    let mut bytes = agent.send(&envelope, report.clone()).unwrap();
    let size = bytes.len();
    let arrival = server.receive(&mut bytes).unwrap().unwrap();
    assert_eq!((&arrival.envelope, bytes.len()), (&envelope, 0));
    assert_eq!(server.unpack(arrival).unwrap(), *report);
    size
}

fn carry_answer((agent, server): &mut (AgentEnd, ServerEnd), desired: &DesiredState) -> usize {
    let packed = server.pack(desired.clone()).unwrap();
    let mut bytes = server.send(&ServerMessage::Answer(7, packed)).unwrap();
    let size = bytes.len();
    let answer = ServerMessage::Answer(7, desired.clone());
    assert_eq!(agent.receive(&mut bytes).unwrap(), Some(answer));
    size
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn every_report_arrives_as_it_was(rounds in vec(vec((0..16u8, any::<u64>()), 0..3), 0..20)) {
        let (mut ends, mut report) = (connect(), busy_node());
        for changes in rounds {
            for (kind, number) in changes {
                change_report(&mut report, kind, number);
            }
            carry_report(&mut ends, &report);
        }
    }

    #[test]
    fn every_answer_arrives_as_it_was(changes in vec((0..10u8, any::<u64>()), 0..30)) {
        let (mut ends, mut desired) = (connect(), budgeted_node());
        for (kind, number) in changes {
            change_desired(&mut desired, kind, number);
            carry_answer(&mut ends, &desired);
        }
    }

    #[test]
    fn a_changed_bit_never_gives_a_message(at in any::<usize>(), bit in 0..8_u8) {
        let (mut agent, mut server) = connect();
        let mut bytes = agent.send(&Envelope::default(), NodeReport::default()).unwrap();
        let at = at % bytes.len();
        bytes[at] ^= 1 << bit;
        prop_assert!(!matches!(server.receive(&mut bytes), Ok(Some(_))));
    }
}

#[test]
fn the_routine_is_small() {
    let (mut ends, mut report, mut desired) = (connect(), busy_node(), budgeted_node());
    assert!(carry_report(&mut ends, &report) > 4000);
    assert!(carry_answer(&mut ends, &desired) > 1000);

    sample(&mut report, 2);
    let at_rest = carry_report(&mut ends, &report) + carry_answer(&mut ends, &desired);
    assert!(at_rest < 420, "{at_rest}");

    desired.generation.0 = START.0;
    for grant in &mut desired.grants {
        (grant.limit, grant.cause) = (Watts(750), throttled(1));
    }
    let lowering = carry_answer(&mut ends, &desired);
    assert!(lowering < 200, "{lowering}");
    set_limits(&mut report, 750, throttled(1));
    let acknowledgement = carry_report(&mut ends, &report);
    assert!(acknowledgement < 500, "{acknowledgement}");
    drop_stored_periods(&mut report);
    assert!(carry_report(&mut ends, &report) < 250);
}

#[test]
fn a_message_counts_once_in_its_place_and_on_its_own_connection() {
    for case in ["repeated", "skipped", "elsewhere"] {
        let (mut agent, mut server) = connect();
        let first = agent.send(&Envelope::default(), busy_node()).unwrap();
        let second = agent.send(&Envelope::default(), busy_node()).unwrap();
        let mut wrong = match case {
            "repeated" => {
                assert!(server.receive(&mut first.clone()).unwrap().is_some());
                first
            }
            "skipped" => second,
            _ => {
                server = connect().1;
                first
            }
        };
        let refused = matches!(server.receive(&mut wrong), Err(ChannelError::Noise(_)));
        assert!(refused, "{case}");
    }
}

#[test]
fn a_message_of_any_size_arrives_however_it_is_cut_up() {
    let (mut agent, mut server) = connect();
    let piece = usize::from(u16::MAX) - 16;
    for length in [0, 1, piece - 1, piece, piece + 1, 3 * piece] {
        let message = Vec::from_iter((0..length).map(|at| at as u8));
        let (mut read, mut opened) = (Vec::new(), Vec::new());
        for part in agent.cipher.seal(&message).unwrap().chunks(997) {
            read.extend_from_slice(part);
            opened.extend(server.cipher.open(&mut read).unwrap());
        }
        assert!(opened == [message] && read.is_empty(), "{length}");
    }
}
