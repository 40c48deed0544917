//! The server's config and topology files, and the slips that an admin makes in them.

use std::collections::BTreeMap;

use ledger::{ConfiguredTopology, views};
use libpower::policy::{BundleSpec, Policy, Priorities};
use libpower::units::{Amount, Priority, Watts};

use crate::dice::Dice;
use crate::site::{self, DOMAINS, NODES, OUTSIDER, PARTITIONS, PerDomain, RANGE, RATED_W};
use crate::tally::Event;
use crate::world::World;

/// Both have their GPUs' maximum as the target.
pub const BUNDLES: [&str; 2] = ["MaxP", "MaxLPS"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    pub default_bundle: &'static str,
    floor_percent: u32,
    /// The place in `PARTITIONS` of the one with priority 0. The others follow in turn.
    first_partition: usize,
}

impl Config {
    pub fn new(default_bundle: &'static str) -> Config {
        Config {
            default_bundle,
            floor_percent: 50,
            first_partition: 0,
        }
    }

    pub fn edit(&mut self, dice: &mut Dice) {
        self.floor_percent = dice.pick(&[40, 50, 60]);
        self.first_partition = dice.below(PARTITIONS.len());
    }

    pub fn floor(&self) -> Watts {
        Watts(RANGE.max.0 * self.floor_percent / 100)
    }

    pub fn priority(&self, partition: &str) -> u32 {
        let place = PARTITIONS.iter().position(|it| *it == partition).unwrap();
        ((place + PARTITIONS.len() - self.first_partition) % PARTITIONS.len()) as u32
    }

    pub fn policy(&self) -> Policy {
        let ranked = PARTITIONS.map(|name| (name.to_owned(), Priority(self.priority(name))));
        let priorities = Priorities {
            partition: ranked.into(),
            ..Priorities::default()
        };
        let spec = BundleSpec {
            floor: Some(Amount::percent(self.floor_percent)),
            ..BundleSpec::default()
        };
        let bundles = BTreeMap::from(BUNDLES.map(|name| (name.to_owned(), spec.clone())));
        Policy::new(bundles, Some(self.default_bundle), None, priorities).unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum TopologyFile {
    /// With these limits.
    Sound(PerDomain),
    NotSet,
    Unreadable,
    LacksNode,
    MisspellsCutDomain,
}

impl TopologyFile {
    pub fn sound(dice: &mut Dice) -> TopologyFile {
        TopologyFile::Sound(dice.pick(&[RATED_W, RATED_W, [3000.0, 3600.0, 5600.0]]))
    }

    pub fn slip(dice: &mut Dice) -> TopologyFile {
        use TopologyFile::*;
        dice.pick(&[NotSet, Unreadable, LacksNode, MisspellsCutDomain])
    }

    /// Where a slip would lift no limit and so is allowed, the file is unreadable in its place.
    fn read(self, world: &World) -> Option<ConfiguredTopology> {
        let (mut domains, mut nodes) = (DOMAINS, Vec::from_iter(0..OUTSIDER));
        let mut rated = world.orders.rated;
        match self {
            TopologyFile::Sound(limits) => rated = limits,
            TopologyFile::NotSet => return Some(ConfiguredTopology::NotSet),
            TopologyFile::Unreadable => return None,
            TopologyFile::LacksNode => {
                let known = views::nodes(&world.server.ledger, None, world.wall()).unwrap();
                let reported = known
                    .iter()
                    .find(|it| it.budgeted && it.inventory.is_some())?;
                nodes.retain(|node| NODES[*node] != reported.node);
            }
            TopologyFile::MisspellsCutDomain => domains[world.orders.cuts.lasting_domain()?] = "x",
        }
        Some(ConfiguredTopology::File {
            topology: site::topology(domains, rated, &nodes),
            without_base_load: String::new(),
        })
    }
}

impl World {
    /// Only a sound file changes what admins have ordered.
    pub fn load_topology(&mut self, file: TopologyFile, reload: ledger::Reload) {
        let unreadable = ConfiguredTopology::Unreadable("line 1 is broken".to_owned());
        let (configured, actor) = (file.read(self).unwrap_or(unreadable), self.admin());
        let result = self.server.ledger.load_topology(configured, reload, actor);
        self.server.has_commands = true;
        if let TopologyFile::Sound(rated) = file {
            result.unwrap();
            self.orders.rated = rated;
        } else {
            assert!(result.is_err(), "rule 8: the topology is taken: {file:?}");
            self.tally.note(Event::TopologySlip);
        }
    }
}
