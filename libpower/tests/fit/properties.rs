//! Random DAGs. Round figures are favoured, so that domains often fill at once and answers are often whole.

use std::collections::BTreeSet;

use libpower::topology::NodeId;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::case::Case;
use crate::exact::{Rule, whole};

/// A multiple of 50 three times in four.
fn watts(most: u32) -> impl Strategy<Value = u32> {
    prop_oneof![3 => (0..=most / 50).prop_map(|n| n * 50), 1 => 0..=most]
}

fn cases() -> impl Strategy<Value = Case> {
    let parents = || vec(any::<Index>(), 0..=3);
    let domain = (
        (
            watts(1200),
            select(&[0.0, 0.0, 0.0, 0.0, 0.25, -400.0, f64::INFINITY][..]),
        ),
        select(&[1.0, 1.0, 1.0, 0.95, 0.9, 0.8][..]),
        parents(),
        select(&[0.0, 0.0, 0.0, 120.5][..]),
        prop::bool::weighted(0.1),
        select(&[None, None, None, None, None, None, Some("A"), Some("B")][..]),
    );
    let node = (select(&[0.0, 100.0, 333.3][..]), vec(any::<Index>(), 1..=3));
    let gpu = (any::<Index>(), 0..6usize, watts(400), watts(500));
    let parts = (
        vec(domain, 1..=6),
        vec(node, 1..=5),
        vec(gpu, 0..=14),
        vec(0..3u64, 6),
    );
    parts.prop_map(|(domains, nodes, gpus, ranks)| {
        const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
        let pick = |among: usize, picks: &[Index]| -> Vec<&str> {
            let picks = picks.iter().filter(|_| among > 0);
            Vec::from_iter(BTreeSet::from_iter(
                picks.map(|pick| NAMES[pick.index(among)]),
            ))
        };
        let mut case = Case::default();
        for (index, (_, efficiency, parents, base_w, redundant, feed)) in domains.iter().enumerate()
        {
            let domain = case.domain(NAMES[index], 0.0, &pick(index, parents));
            (domain.efficiency, domain.base_w) = (*efficiency, *base_w);
            (domain.redundant, domain.feed) = (*redundant, feed.map(str::to_owned));
        }
        for (base_w, parents) in &nodes {
            case.node(*base_w, &pick(domains.len(), parents));
        }
        for (node, group, floor, gap) in gpus {
            let node = NodeId(node.index(nodes.len()) as u32);
            case.gpu(node, group as u32, ranks[group], floor, floor + gap);
        }
        // Each limit is some way above the load at the floors, and now and then below it.
        let at_floors = case.loads_at_floors();
        for (id, ((spare, odd), ..)) in (0..).map(libpower::topology::DomainId).zip(domains) {
            let needed = (-at_floors.headroom(id) / 50.0).ceil() * 50.0;
            let limit_w = (needed + f64::from(spare) + odd).max(0.0);
            case.description.domains[id.index()].limit_w = limit_w.is_finite().then_some(limit_w);
        }
        case
    })
}

/// Positions 0..len in an order that the keys choose.
fn shuffled(len: usize, keys: &[u32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..len).collect();
    order.sort_by_key(|position| keys[*position]);
    order
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_caps_are_those_of_the_exact_rule(case in cases()) {
        prop_assert_eq!(case.caps(), Rule::new(&case).rounded_caps());
    }

    #[test]
    fn only_floors_take_a_domain_over_its_limit(case in cases()) {
        let (rule, fit) = (Rule::new(&case), case.fit());
        let overloaded: BTreeSet<_> = fit.overloaded.iter().map(|e| e.domain.index()).collect();
        let caps: Vec<_> = fit.caps.iter().map(|cap| whole(cap.0)).collect();
        prop_assert_eq!(&rule.over(&rule.floors()), &overloaded);
        prop_assert_eq!(&rule.over(&caps), &overloaded);
        for (index, (gpu, cap)) in case.gpus.iter().zip(fit.caps).enumerate() {
            let is_stuck = overloaded.iter().any(|domain| rule.is_above(*domain, index));
            let most = if is_stuck { gpu.floor } else { gpu.target };
            prop_assert!((gpu.floor..=most).contains(&cap));
        }
    }

    #[test]
    fn a_gpu_is_short_only_beneath_the_full_domain_that_is_named(case in cases()) {
        let (rule, fit) = (Rule::new(&case), case.fit());
        let full = rule.full(&rule.caps());
        for (index, gpu) in case.gpus.iter().enumerate() {
            prop_assert_eq!(fit.limited_by[index].is_some(), fit.caps[index] < gpu.target);
            if let Some(domain) = fit.limited_by[index].map(|id| id.index()) {
                prop_assert!(full.contains(&domain) && rule.is_above(domain, index));
            }
        }
    }

    #[test]
    fn groups_on_one_node_get_shares_in_order_of_rank(mut case in cases()) {
        case.gpus.iter_mut().for_each(|gpu| gpu.node = NodeId(0));
        let raises = case.gpus.iter().zip(case.caps());
        let raises: Vec<_> = raises
            .map(|(gpu, cap)| (gpu.rank, cap - gpu.floor.0, gpu.target.0 - gpu.floor.0))
            .collect();
        for (rank, raise, gap) in &raises {
            for (other_rank, other_raise, other_gap) in &raises {
                if rank < other_rank {
                    prop_assert!(raise == gap || *other_raise == 0);
                } else if rank == other_rank && *other_gap > 0 {
                    // The same fraction of each gap, but for rounding down.
                    prop_assert!((raise + 1) * other_gap > other_raise * gap);
                }
            }
        }
    }

    #[test]
    fn the_order_of_the_input_does_not_matter(case in cases(), keys in vec(any::<u32>(), 14)) {
        let mut other = case.clone();
        let (domains, nodes) = (&case.description.domains, &case.description.nodes);
        let domain_order = shuffled(domains.len(), &keys[8..]);
        other.description.domains = domain_order.iter().map(|d| domains[*d].clone()).collect();
        other.description.domains.iter_mut().for_each(|domain| domain.parents.reverse());
        other.description.nodes.reverse();
        let gpu_order = shuffled(case.gpus.len(), &keys);
        other.gpus = gpu_order.iter().map(|gpu| case.gpus[*gpu]).collect();
        for gpu in &mut other.gpus {
            (gpu.node.0, gpu.group) = (nodes.len() as u32 - 1 - gpu.node.0, 9 - gpu.group);
        }
        let caps = case.caps();
        prop_assert_eq!(other.caps(), Vec::from_iter(gpu_order.iter().map(|gpu| caps[*gpu])));
    }

    #[test]
    fn the_gate_passes_the_fit_and_then_agrees_with_exact_sums(
        case in cases(),
        keys in vec(any::<u32>(), 14),
    ) {
        let (rule, caps, mut loads) = (Rule::new(&case), case.caps(), case.loads_at_floors());
        let order = shuffled(caps.len(), &keys);
        for &index in &order {
            let gpu = case.gpus[index];
            if caps[index] > gpu.floor.0 {
                prop_assert_eq!(loads.try_add(gpu.node, f64::from(caps[index] - gpu.floor.0)), Ok(()));
            }
        }
        let mut caps: Vec<_> = caps.into_iter().map(whole).collect();
        for index in order {
            caps[index] += whole(1);
            let fits = !rule.over(&caps).iter().any(|domain| rule.is_above(*domain, index));
            prop_assert_eq!(loads.try_add(case.gpus[index].node, 1.0).is_ok(), fits);
            if !fits {
                caps[index] -= whole(1);
            }
        }
    }
}
