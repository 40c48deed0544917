//! Plays the admins. Many of their changes are refused, as they should be.

use ledger::AdminCommand;
use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{GpuPolicy, GroupChange, GroupSpec, Terms};
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::Mode;
use libpower::units::{Amount, Priority};

use crate::dice::Dice;
use crate::site::{DOMAINS, GPUS, NODES, OUTSIDER, RATED_W};
use crate::trace;
use crate::world::World;

const GROUPS: [&str; 2] = ["red", "blue"];

pub fn change_group(dice: &mut Dice, world: &mut World) {
    let node = NODES[dice.below(OUTSIDER)];
    trace!(world, "an admin changes a group on {node}");
    let entities = Entity::parse_list(node).unwrap();
    let spec = GroupSpec {
        priority: Priority(dice.below(3) as u32),
        shared_gpu: dice.one_in(2),
        dpm_enable: !dice.one_in(5),
        ..GroupSpec::default()
    };
    let changes = match dice.below(6) {
        0 => vec![GroupChange::Delete],
        1 => vec![GroupChange::Remove(entities)],
        2 | 3 => {
            let policy = GpuPolicy {
                node: node.to_owned(),
                limits: (0..GPUS).map(|_| dice.limit()).collect(),
            };
            return drop(world.apply(AdminCommand::SetGpuPolicy {
                policies: vec![policy],
                dry_run: false,
            }));
        }
        _ => vec![
            GroupChange::Create(spec),
            GroupChange::Add(entities),
            GroupChange::Activate,
        ],
    };
    let name = dice.pick(&GROUPS);
    for change in changes {
        let mut terms = Terms::default();
        (terms.strict, terms.dry_run) = (dice.one_in(4), dice.one_in(8));
        terms.allow_reprovision = !dice.one_in(4);
        change_one(world, name, change, terms);
    }
}

fn change_one(world: &mut World, name: &str, change: GroupChange, terms: Terms) {
    let name = name.to_owned();
    world
        .apply(AdminCommand::ChangeGroup {
            name,
            change,
            terms,
        })
        .ok();
}

pub fn delete_groups(world: &mut World) {
    for name in GROUPS {
        change_one(world, name, GroupChange::Delete, Terms::default());
    }
}

pub fn set_mode(world: &mut World, node: usize, mode: Mode) {
    trace!(world, "an admin sets n{node} to {mode}");
    let nodes = Some(vec![NODES[node].to_owned()]);
    world.apply(AdminCommand::SetMode { mode, nodes }).ok();
}

pub fn cut(dice: &mut Dice, world: &mut World) {
    let (domain, percent) = (
        dice.below(DOMAINS.len()),
        dice.pick(&[100, 100, 85, 70, 55]),
    );
    trace!(world, "an admin cuts {} to {percent}%", DOMAINS[domain]);
    let reset = AdminCommand::ResetDomain {
        domain: DOMAINS[domain].to_owned(),
        cut: None,
        dry_run: false,
    };
    world.apply(reset).unwrap();
    let cut = Cut::new(DOMAINS[domain], Amount::percent(percent));
    world
        .apply(AdminCommand::CutDomain {
            cut,
            dry_run: false,
        })
        .unwrap();
    let mut limits = world.judge.limits();
    limits[domain] = RATED_W[domain] * f64::from(percent) / 100.0;
    world.judge.set_limits(limits);
    world.server.database.note_limits(limits);
}
