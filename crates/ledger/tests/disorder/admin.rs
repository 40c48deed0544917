//! Plays the admins, none of whom waits for another's change to end. Many changes are refused, as they should be.

use std::collections::BTreeMap;
use std::time::Duration;

use ledger::{AdminCommand, Reload};
use libpower::job::{Job, JobName};
use libpower::pool::Edit;
use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{GpuPolicy, GroupChange, GroupSpec, GroupUpdate, Terms};
use libpower::protocol::operation::Operation;
use libpower::protocol::settings::{Cut, CutId, Recurrence, SettingsChange};
use libpower::protocol::sync::Mode;
use libpower::units::{Amount, Priority, Timestamp};

use crate::config::{BUNDLES, TopologyFile};
use crate::database::Loss;
use crate::dice::Dice;
use crate::orders::GroupOrder;
use crate::server::TIMING;
use crate::site::{DOMAINS, GPUS, NODES, OUTSIDER};
use crate::tally::Event;
use crate::trace;
use crate::world::World;

const GROUPS: [&str; 2] = ["red", "blue"];

/// Absent if the change is not to be made. The ledger must then be as it was.
fn command(world: &mut World, command: AdminCommand) -> Option<Operation> {
    if world.server.is_down() {
        return None;
    }
    trace!(world, "an admin orders {command:?}");
    let admin = world.admin();
    let answer = world.server.ledger.apply(command, admin);
    trace!(world, "and is told {answer:?}");
    let operation = answer.ok().filter(|operation| !operation.dry_run);
    match &operation {
        Some(operation) => {
            world.server.has_commands = true;
            world.liveness.note_operation(operation, world.now);
            world.tally.note(Event::AcknowledgedChange);
        }
        None => {
            world.check_orders("rule 7: a refusal or a dry run has changed something");
            world.tally.note(Event::RefusedChange);
        }
    }
    operation
}

pub fn change_group(dice: &mut Dice, world: &mut World) {
    let node = dice.below(OUTSIDER);
    let entities = Entity::parse_list(NODES[node]).unwrap();
    let (priority, bundle) = (Priority(dice.below(3) as u32), dice.pick(&BUNDLES));
    let spec = GroupSpec {
        priority,
        bundle: Some(bundle.to_owned()),
        shared_gpu: dice.one_in(2),
        dpm_enable: !dice.one_in(5),
        ..GroupSpec::default()
    };
    let update = GroupUpdate {
        priority: Some(priority),
        bundle: dice.one_in(3).then(|| bundle.to_owned()),
        ..GroupUpdate::default()
    };
    let (add, update) = (
        GroupChange::Add(entities.clone()),
        GroupChange::Update(update),
    );
    let changes = match dice.below(8) {
        0 => vec![GroupChange::Delete],
        1 => vec![GroupChange::Remove(entities)],
        2 | 3 => return set_gpu_policy(dice, world, node),
        4 => vec![update, add],
        5 => vec![add, update],
        _ => vec![GroupChange::Create(spec), add, GroupChange::Activate],
    };
    let name = dice.pick(&GROUPS);
    for change in changes {
        let mut terms = Terms::default();
        (terms.strict, terms.dry_run) = (dice.one_in(2), dice.one_in(8));
        terms.allow_reprovision = !dice.one_in(6);
        change_one(world, name, change, terms);
    }
    if world.orders.groups.has_open_undo() && !dice.one_in(4) {
        let_strict_change_fail(dice, world, node);
    }
}

/// Left to chance, its node nearly always confirms it in time.
fn let_strict_change_fail(dice: &mut Dice, world: &mut World, node: usize) {
    let was_cut_off = std::mem::replace(&mut world.nodes[node].is_cut_off, true);
    if world.commit() && !dice.one_in(4) {
        world.stop_server(Loss::Killed, 100);
        world.pass(100);
    }
    world.pass(11_000);
    world.nodes[node].is_cut_off = was_cut_off;
}

fn change_one(world: &mut World, name: &'static str, change: GroupChange, terms: Terms) {
    let order = GroupOrder::Change(change.clone());
    let change = AdminCommand::ChangeGroup {
        name: name.to_owned(),
        change,
        terms,
    };
    if let Some(answer) = command(world, change) {
        world.orders.groups.add(name, order, terms, &answer);
    }
}

fn set_gpu_policy(dice: &mut Dice, world: &mut World, node: usize) {
    let policies = vec![GpuPolicy {
        node: NODES[node].to_owned(),
        limits: (0..GPUS).map(|_| dice.limit()).collect(),
    }];
    let dry_run = dice.one_in(8);
    if let Some(answer) = command(world, AdminCommand::SetGpuPolicy { policies, dry_run }) {
        let limits = answer.results.iter().map(|it| it.set_limit).collect();
        let groups = &mut world.orders.groups;
        let (name, _) = groups.active_on(node).unwrap();
        let order = GroupOrder::Pin(NODES[node].to_owned(), limits);
        groups.add(name, order, Terms::default(), &answer);
    }
}

pub fn set_mode(world: &mut World, node: usize, mode: Mode) {
    let nodes = Some(vec![NODES[node].to_owned()]);
    if command(world, AdminCommand::SetMode { mode, nodes }).is_some() {
        world.orders.modes[node] = mode;
    }
}

pub fn start_maintenance(dice: &mut Dice, world: &mut World, node: usize) {
    let start = AdminCommand::StartMaintenance {
        nodes: vec![NODES[node].to_owned()],
        length: dice.one_in(2).then_some(Duration::from_secs(15)),
        dry_run: dice.one_in(8),
    };
    command(world, start);
}

pub fn end_maintenance(world: &mut World, node: usize) {
    let nodes = vec![NODES[node].to_owned()];
    command(world, AdminCommand::EndMaintenance { nodes });
}

pub fn set_steering(world: &mut World, on: bool) {
    if command(world, AdminCommand::SetSteering { on }).is_some() {
        world.orders.is_steering = on;
    }
}

fn new_cap(cap: Amount) -> SettingsChange {
    SettingsChange {
        cap: Edit::Set(cap),
        ..SettingsChange::default()
    }
}

pub fn cap_node(world: &mut World, node: usize, cap: Option<Amount>) {
    let (nodes, change) = (vec![NODES[node].to_owned()], cap.map(new_cap));
    if command(world, AdminCommand::SetNodes { nodes, change }).is_some() {
        world.orders.node_caps[node] = cap;
    }
}

pub fn cap_job(world: &mut World, job: &Job, cap: Amount) {
    let change = AdminCommand::SetJob {
        job: JobName::Plain(job.id),
        change: Some(new_cap(cap)),
        owner: None,
    };
    if command(world, change).is_some() {
        world.orders.job_caps.push((job.clone(), cap));
    }
}

pub fn cut_or_reset(dice: &mut Dice, world: &mut World) {
    let (domain, dry_run) = (dice.below(DOMAINS.len()), dice.one_in(8));
    if dice.one_in(3) {
        let only = dice.take(&mut world.orders.cuts.ids(domain));
        return reset(world, domain, only.filter(|_| dice.one_in(2)), dry_run);
    }
    let percent = dice.pick(&[110, 85, 85, 70, 55]);
    let mut cut = Cut::new(DOMAINS[domain], Amount::percent(percent));
    cut.from_ms = world.wall();
    let length = dice.pick(&[2000, 10_000, 45_000]);
    match dice.below(7) {
        0 => {}
        6 => {
            let second = cut.from_ms.0 / 1000 + dice.pick(&[1, 4, 20]);
            cut.from_ms = Timestamp(second * 1000);
            let [hour, minute] = [second / 3600 % 24, second / 60 % 60];
            cut.every = Some(Recurrence {
                days: "day".parse().unwrap(),
                at: format!("{hour:02}:{minute:02}:{:02}", second % 60),
                length_ms: length,
                time_zone: None,
            });
        }
        1 | 2 => cut.length_ms = Some(length),
        _ => {
            cut.from_ms.0 += dice.pick(&[0, 3000, 20_000]);
            cut.until_ms = (!dice.one_in(6)).then_some(Timestamp(cut.from_ms.0 + length));
        }
    }
    let change = AdminCommand::CutDomain {
        cut: cut.clone(),
        dry_run,
    };
    if let Some(answer) = command(world, change) {
        let (cuts, clock) = (&mut world.orders.cuts, &world.server.clock);
        cuts.add(answer.cut_id.unwrap(), domain, percent, &cut, clock);
        cuts.follow(clock, world.now);
    }
}

fn reset(world: &mut World, domain: usize, only: Option<CutId>, dry_run: bool) {
    let change = AdminCommand::ResetDomain {
        domain: DOMAINS[domain].to_owned(),
        cut: only,
        dry_run,
    };
    if command(world, change).is_some() {
        world.orders.cuts.reset(domain, only);
    }
}

pub fn reload_config(dice: &mut Dice, world: &mut World) {
    world.server.config_file.edit(dice);
    let config = world.server.config_file;
    let reload = AdminCommand::ReloadConfig {
        policy: Box::new(config.policy()),
        timing: TIMING,
        qos: BTreeMap::new(),
        message: "reloaded the config".to_owned(),
    };
    if command(world, reload).is_some() {
        world.orders.config = config;
    }
}

/// By a command, or as a start does.
pub fn reload_topology(dice: &mut Dice, world: &mut World) {
    let file = if dice.one_in(2) {
        TopologyFile::sound(dice)
    } else {
        TopologyFile::slip(dice)
    };
    trace!(world, "an admin reloads the topology: {file:?}");
    world.server.topology_file = file;
    if !world.server.is_down() {
        world.load_topology(file, dice.pick(&[Reload::Asked, Reload::Unattended]));
    }
}

/// Leaves nothing that holds a job back but the topology.
pub fn take_all_back(world: &mut World) {
    for name in GROUPS {
        change_one(world, name, GroupChange::Delete, Terms::default());
    }
    (0..DOMAINS.len()).for_each(|domain| reset(world, domain, None, false));
    (0..OUTSIDER).for_each(|node| cap_node(world, node, None));
}
