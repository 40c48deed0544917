//! The fitting rule as it is written, slowly and in exact fractions. It shares no code with the library.

use std::collections::{BTreeMap, BTreeSet};

use libpower::topology::DomainDescription;
use num_rational::BigRational as Exact;
use num_traits::{One, Signed, ToPrimitive, Zero};

use crate::case::Case;

pub fn whole(number: u32) -> Exact {
    Exact::from_integer(number.into())
}

/// The decimal number, of up to six places, that a float was written as.
fn decimal(number: f64) -> Exact {
    Exact::new(((number * 1e6).round() as i64).into(), 1_000_000.into())
}

/// One domain's limit, in normal operation or during one loss.
struct Limit {
    domain: usize,
    /// What the base loads leave of it.
    watts: Exact,
    /// By GPU.
    weights: Vec<Exact>,
}

impl Limit {
    fn load(&self, watts: &[Exact]) -> Exact {
        let terms = self.weights.iter().zip(watts);
        terms
            .filter(|(a, b)| !a.is_zero() && !b.is_zero())
            .map(|(a, b)| a * b)
            .sum()
    }

    fn room(&self, caps: &[Exact]) -> Exact {
        &self.watts - self.load(caps)
    }
}

struct Supply<'a> {
    domains: &'a [DomainDescription],
    lost: Vec<&'a str>,
}

impl Supply<'_> {
    fn domain(&self, name: &str) -> &DomainDescription {
        self.domains
            .iter()
            .find(|d| d.name == name)
            .expect("a known parent")
    }

    fn is_live(&self, name: &str) -> bool {
        let parents = &self.domain(name).parents;
        !self.lost.contains(&name)
            && (parents.is_empty() || parents.iter().any(|p| self.is_live(p)))
    }

    /// How much of one watt that is drawn from `parents` arrives at `goal`.
    fn share(&self, parents: &[String], goal: &str) -> Exact {
        let live: Vec<_> = parents
            .iter()
            .filter(|parent| self.is_live(parent))
            .collect();
        let through = |name: &&String| match self.domain(name) {
            domain if domain.name == goal => Exact::one(),
            domain => self.share(&domain.parents, goal) / decimal(domain.efficiency),
        };
        live.iter().map(through).sum::<Exact>() / whole(live.len().max(1) as u32)
    }
}

pub struct Rule<'a> {
    case: &'a Case,
    limits: Vec<Limit>,
}

impl<'a> Rule<'a> {
    pub fn new(case: &'a Case) -> Rule<'a> {
        let (domains, nodes) = (&case.description.domains, &case.description.nodes);
        let feeds: BTreeSet<_> = domains.iter().filter_map(|d| d.feed.as_ref()).collect();
        let mut limits = Vec::new();
        for (index, domain) in domains.iter().enumerate() {
            let Some(limit_w) = domain.limit_w else {
                continue;
            };
            let mut losses = vec![Vec::new()];
            for &feed in &feeds {
                let members = domains.iter().filter(|d| d.feed.as_ref() == Some(feed));
                losses.push(members.map(|d| d.name.as_str()).collect());
            }
            if domain.redundant {
                losses.extend(domains.iter().map(|d| vec![d.name.as_str()]));
            }
            for lost in losses {
                let supplies = [Vec::new(), lost].map(|lost| Supply { domains, lost });
                let weight = |parents: &[String]| {
                    let [normal, during] =
                        supplies.each_ref().map(|s| s.share(parents, &domain.name));
                    normal.max(during)
                };
                let by_node: Vec<Exact> = nodes.iter().map(|node| weight(&node.parents)).collect();
                let mut watts = decimal(limit_w);
                for (node, weight) in nodes.iter().zip(&by_node) {
                    watts -= weight * decimal(node.base_w);
                }
                for loaded in domains.iter().filter(|d| d.base_w > 0.0) {
                    watts -= weight(std::slice::from_ref(&loaded.name)) * decimal(loaded.base_w);
                }
                let weights = case
                    .gpus
                    .iter()
                    .map(|gpu| by_node[gpu.node.index()].clone());
                limits.push(Limit {
                    domain: index,
                    watts,
                    weights: weights.collect(),
                });
            }
        }
        Rule { case, limits }
    }

    pub fn floors(&self) -> Vec<Exact> {
        self.case
            .gpus
            .iter()
            .map(|gpu| whole(gpu.floor.0))
            .collect()
    }

    /// The domains that these caps take over their limits.
    pub fn over(&self, caps: &[Exact]) -> BTreeSet<usize> {
        let over = self
            .limits
            .iter()
            .filter(|limit| limit.room(caps).is_negative());
        over.map(|limit| limit.domain).collect()
    }

    pub fn is_above(&self, domain: usize, gpu: usize) -> bool {
        (self.limits.iter()).any(|limit| limit.domain == domain && limit.weights[gpu].is_positive())
    }

    /// The full domains.
    pub fn full(&self, caps: &[Exact]) -> BTreeSet<usize> {
        let full = self
            .limits
            .iter()
            .filter(|limit| !limit.room(caps).is_positive());
        full.map(|limit| limit.domain).collect()
    }

    /// The caps before rounding.
    pub fn caps(&self) -> Vec<Exact> {
        let mut caps = self.floors();
        for by_group in [true, false] {
            let mut ranks = BTreeMap::<u64, BTreeMap<usize, Vec<usize>>>::new();
            for (index, gpu) in self.case.gpus.iter().enumerate() {
                let unit = if by_group { gpu.group as usize } else { index };
                ranks
                    .entry(gpu.rank)
                    .or_default()
                    .entry(unit)
                    .or_default()
                    .push(index);
            }
            for units in ranks.into_values() {
                self.rise(units.into_values().collect(), &mut caps);
            }
        }
        caps
    }

    pub fn rounded_caps(&self) -> Vec<u32> {
        let round = |cap: Exact| cap.floor().to_integer().to_u32().expect("a cap in range");
        self.caps().into_iter().map(round).collect()
    }

    fn rise(&self, mut units: Vec<Vec<usize>>, caps: &mut [Exact]) {
        let gpus = self.case.gpus.iter().zip(&*caps);
        let gaps: Vec<Exact> = gpus.map(|(gpu, cap)| whole(gpu.target.0) - cap).collect();
        let mut to_go = Exact::one();
        while to_go.is_positive() {
            let full = self.full(caps);
            units.retain(|unit| {
                !unit
                    .iter()
                    .any(|gpu| full.iter().any(|d| self.is_above(*d, *gpu)))
            });
            let mut speeds = vec![Exact::zero(); caps.len()];
            for &gpu in units.iter().flatten() {
                speeds[gpu] = gaps[gpu].clone();
            }
            let until_full = self.limits.iter().filter_map(|limit| {
                let speed = limit.load(&speeds);
                speed.is_positive().then(|| limit.room(caps) / speed)
            });
            let step = until_full.fold(to_go.clone(), Exact::min);
            for (cap, speed) in caps.iter_mut().zip(speeds) {
                *cap += speed * &step;
            }
            to_go -= step;
        }
    }
}
