use libpower::clock::Uptime;
use libpower::protocol::settings::Recurrence;
use libpower::units::Amount;

use super::*;
use crate::testing::rack;

const MINUTE: u64 = 60_000;
const START: u64 = 1_000_000;

fn minute(minute: u64) -> Timestamp {
    Timestamp((START + minute) * MINUTE)
}

/// A server with one cut of its 1000 W rack to 500 W, and clocks that count in minutes.
struct Server {
    cuts: Cuts,
    wall: Timestamp,
    uptime: Uptime,
}

impl Server {
    fn with(from: u64, until: Option<u64>, length: Option<u64>) -> Server {
        let mut server = Server {
            cuts: Cuts::default(),
            wall: minute(0),
            uptime: Uptime::default(),
        };
        server.is_cut();
        server.cuts.add(Cut {
            from_ms: minute(from),
            until_ms: until.map(minute),
            length_ms: length.map(|length| length * MINUTE),
            ..Cut::new("rack", Amount::percent(50))
        });
        server
    }

    /// The clocks start on a Friday at 10:40.
    fn recurring(days: &str, at: &str, minutes: u64) -> Server {
        let mut server = Server::with(0, None, None);
        server.cuts.cuts[0].cut.every = Some(Recurrence {
            days: days.parse().unwrap(),
            at: at.to_owned(),
            length_ms: minutes * MINUTE,
            time_zone: None,
        });
        server
    }

    fn is_cut(&mut self) -> bool {
        let (wall, uptime) = (self.wall, self.uptime.clone());
        self.cuts.follow_clock(&NodeTime { wall, uptime });
        self.cuts.pass_time(wall);
        self.cuts.limits(&rack(1000), wall) == [500.0]
    }

    /// Lets these minutes pass, and gives those of them in which the cut was in force.
    fn run(&mut self, minutes: u64) -> Vec<u64> {
        let mut cut = Vec::new();
        for minute in 0..minutes {
            if self.is_cut() {
                cut.push(minute);
            }
            self.wall.0 += MINUTE;
            self.uptime.uptime_ns += MINUTE * 1_000_000;
        }
        cut
    }

    fn step(&mut self, minutes: i64) {
        self.wall += ClockStep(minutes * MINUTE as i64);
    }

    fn restart(&mut self) {
        let stored = serde_json::to_string(&self.cuts).unwrap();
        self.cuts = serde_json::from_str(&stored).unwrap();
    }

    fn reboot(&mut self) {
        self.restart();
        self.uptime.boot_id.push('x');
        self.uptime.uptime_ns = 0;
    }
}

fn minutes(ranges: &[(u64, u64)]) -> Vec<u64> {
    ranges.iter().flat_map(|(from, to)| *from..*to).collect()
}

#[test]
fn a_cut_for_an_hour_lasts_an_hour_whatever_the_clock_does() {
    for step in [-600, -30, 30, 120, 600] {
        for restarts in [false, true] {
            let mut server = Server::with(0, Some(60), Some(60));
            assert_eq!(server.run(10).len(), 10);
            server.step(step);
            if restarts {
                server.restart();
            }
            assert_eq!(server.run(700), minutes(&[(0, 50)]), "{step}");
            assert!(server.cuts.is_empty());
        }
    }
}

#[test]
fn an_open_ended_cut_outlasts_a_clock_that_is_set_back_before_its_start() {
    for reboots in [false, true] {
        let mut server = Server::with(0, None, None);
        server.run(1);
        server.step(-100);
        if reboots {
            server.reboot();
        }
        assert_eq!(server.run(200).len(), 200);
    }
}

#[test]
fn a_short_leap_over_a_scheduled_cut_does_not_lose_it() {
    let mut server = Server::with(30, Some(90), None);
    server.step(120);
    server.run(1);
    server.step(-120);
    assert_eq!(server.run(200), minutes(&[(29, 89)]));
    assert!(server.cuts.is_empty());
}

#[test]
fn after_a_lasting_step_a_scheduled_cut_holds_by_both_clocks() {
    let mut server = Server::with(30, Some(90), None);
    server.step(-120);
    assert_eq!(server.run(300), minutes(&[(30, 90), (150, 210)]));
    assert!(server.cuts.is_empty());
}

#[test]
fn a_cut_that_a_wrong_clock_has_begun_runs_its_course_and_comes_again_at_its_time() {
    let mut server = Server::with(100, Some(160), None);
    server.step(120);
    assert!(server.is_cut());
    server.step(-120);
    assert_eq!(server.run(300), minutes(&[(0, 40), (100, 160)]));
}

#[test]
fn a_boot_with_a_fast_clock_keeps_the_cut_until_the_clock_is_set() {
    let mut server = Server::with(0, Some(60), Some(60));
    server.run(10);
    server.step(120);
    server.reboot();
    assert_eq!(server.run(3).len(), 3);
    server.step(-120);
    assert_eq!(server.run(200), minutes(&[(0, 47)]));
}

#[test]
fn a_standby_whose_clock_is_behind_keeps_the_cut_to_its_end_across_a_step() {
    let mut server = Server::with(30, Some(40), None);
    server.run(10);
    server.step(-2);
    server.reboot();
    server.run(23);
    server.step(600);
    assert_eq!(server.run(20), minutes(&[(0, 9)]));
}

#[test]
fn a_cut_that_ran_out_while_the_machine_was_off_ends_five_minutes_after_the_boot() {
    let mut server = Server::with(0, Some(60), Some(60));
    server.run(10);
    server.step(600);
    server.reboot();
    assert_eq!(server.run(100), minutes(&[(0, 5)]));
    assert!(server.cuts.is_empty());
}

#[test]
fn the_cuts_of_0_1_0_get_ids_that_are_never_used_again() {
    let cut = r#"{"domain": "rack", "limit": "50%", "from_ms": 5, "until_ms": null}"#;
    let mut cuts: Cuts = serde_json::from_str(&format!(r#"{{"cuts": [{cut}, {cut}]}}"#)).unwrap();
    cuts.number();
    let views = cuts.views(&rack(1000), minute(0));
    let seen = Vec::from_iter(views.iter().map(|it| (it.id.0, it.limit_w, it.in_force)));
    assert_eq!(seen, [(1, 500.0, true), (2, 500.0, true)]);
    cuts.remove(&views);
    assert_eq!(cuts.add(Cut::new("rack", Amount::percent(50))), CutId(3));
}

const DAY: u64 = 1440;

#[test]
fn a_recurring_cut_comes_on_its_days_and_stays_one_entry() {
    let mut server = Server::recurring("fri,sun", "11:00", 60);
    assert_eq!(server.run(DAY), minutes(&[(20, 80)]));
    server.restart();
    assert_eq!(server.run(3 * DAY), minutes(&[(DAY + 20, DAY + 80)]));
    let views = server.cuts.views(&rack(1000), server.wall);
    assert_eq!(
        (views.len(), views[0].cut.from_ms),
        (1, minute(7 * DAY + 20))
    );
}

#[test]
fn a_step_of_the_clock_moves_only_one_window_of_a_recurring_cut() {
    for (step, first) in [(-30, (20, 110)), (30, (0, 50)), (120, (20, 80))] {
        let mut server = Server::recurring("day", "11:00", 60);
        server.step(step);
        let next = (DAY as i64 + 20 - step) as u64;
        let expected = minutes(&[first, (next, next + 60)]);
        assert_eq!(server.run(DAY + 200), expected, "{step}");
    }
}

#[test]
fn days_without_power_do_not_move_a_recurring_cut() {
    let mut server = Server::recurring("fri-sat", "11:00", 60);
    server.run(30);
    server.step(2 * DAY as i64);
    server.reboot();
    let friday = 5 * DAY - 10;
    assert_eq!(
        server.run(5 * DAY + 100),
        minutes(&[(0, 5), (friday, friday + 60)])
    );
}

#[test]
fn the_coming_windows_are_listed_and_those_that_touch_are_joined() {
    for (length, expected) in [
        (
            60,
            vec![(20, 80), (DAY + 20, DAY + 80), (3 * DAY + 20, 3 * DAY + 80)],
        ),
        (DAY, vec![(20, 2 * DAY + 20), (3 * DAY + 20, 4 * DAY + 20)]),
    ] {
        let cuts = Server::recurring("fri,sat,mon", "11:00", length).cuts;
        let windows = cuts.windows(&rack(1000), minute(30), minute(6 * DAY));
        let seen = Vec::from_iter(windows.iter().map(|it| (it.from, it.until, it.limit_w)));
        let expected = expected.into_iter();
        let expected = expected.map(|(from, until)| (minute(from), Some(minute(until)), 500.0));
        assert_eq!(seen, Vec::from_iter(expected));
    }
}
