use libpower::protocol::settings::Cut;
use libpower::units::Amount;

use super::*;
use crate::testing::*;

fn site_with(cuts: &[(u32, u64, Option<u64>)]) -> Site {
    let mut settings = SiteSettings {
        topology: rack(1000),
        ..SiteSettings::default()
    };
    for (percent, from, until) in cuts {
        settings.cuts.add(Cut {
            from_ms: later(*from),
            until_ms: until.map(later),
            ..Cut::new("rack", Amount::percent(*percent))
        });
    }
    let mut site = Site::new(settings, NOW);
    site.take_changes();
    site
}

#[test]
fn the_lowest_cut_in_force_holds_and_an_ended_one_is_dropped() {
    let mut site = site_with(&[(80, 0, None), (50, 10, Some(20))]);
    site.follow_schedule(NOW);
    site.take_changes();
    assert!(site.follow_schedule(later(9)).is_empty());
    assert_eq!((site.take_changes(), site.limits()), (vec![], &[800.0][..]));

    assert_eq!(
        site.follow_schedule(later(10)),
        ["the limit of rack is now 500 W, as scheduled"]
    );
    assert_eq!(
        site.take_changes(),
        [Change::Constraints, Change::SiteRow, Change::NeedsFsync]
    );

    site.follow_schedule(later(20));
    assert_eq!(
        site.take_changes(),
        [Change::Constraints, Change::SiteRow, Change::NeedsFsync]
    );
    assert_eq!(
        (site.cut_views(NOW).len(), site.limits()),
        (1, &[800.0][..])
    );
}

#[test]
fn a_new_topology_keeps_only_the_cuts_of_its_domains() {
    let mut site = site_with(&[(50, 0, None)]);
    assert_eq!(site.set_topology(rack(2000), NOW), []);
    assert_eq!(site.limits(), [1000.0]);
    assert_eq!(site.set_topology(Topology::default(), NOW).len(), 1);
}

#[test]
fn the_start_of_a_cut_and_a_step_of_the_clock_outlast_a_power_cut() {
    let mut site = site_with(&[(50, 0, None), (80, 10, Some(20))]);
    let mut time = NodeTime {
        wall: NOW,
        ..NodeTime::default()
    };
    site.follow_clock(&time);
    site.follow_schedule(NOW);
    site.take_changes();

    site.follow_schedule(later(10));
    assert_eq!(site.take_changes(), [Change::SiteRow, Change::NeedsFsync]);
    time.wall = later(15);
    site.follow_clock(&time);
    assert_eq!(site.take_changes(), [Change::SiteRow, Change::NeedsFsync]);
}
