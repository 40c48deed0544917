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
    assert!(site.follow_schedule(later(9)).is_empty());
    assert_eq!((site.take_changes(), site.limits()), (vec![], &[800.0][..]));

    assert_eq!(
        site.follow_schedule(later(10)),
        ["the limit of rack is now 500 W, as scheduled"]
    );
    assert_eq!(site.take_changes(), [Change::Constraints, Change::SiteRow]);

    site.follow_schedule(later(20));
    assert_eq!(site.take_changes(), [Change::Constraints, Change::SiteRow]);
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
