//! The design's rules under seeded disorder: the real ledger and the real converge function, on simulated machines.
//!
//! `SEEDS=100..200` plays other seeds, and a single one, as in `SEEDS=7`, also tells its story.

// These helpers are test code too.
#![allow(clippy::unwrap_used)]

mod admin;
mod clock;
mod config;
mod database;
mod dice;
mod faults;
mod liveness;
mod machine;
mod network;
mod orders;
mod outages;
mod play;
mod rest;
mod restarts;
mod rules;
mod server;
mod shares;
mod site;
mod slurm;
mod steering;
mod tally;
mod world;
mod writes;

use std::ops::Range;
use std::panic::catch_unwind;

use play::Game;
use tally::{Event, Tally};

const QUICK_BATCH: Range<u64> = 0..24;
const STEPS: usize = 2000;

fn play(seed: u64, is_traced: bool) -> Tally {
    let mut game = Game::new(seed);
    game.world.is_traced = is_traced;
    for _ in 0..2 {
        for _ in 0..STEPS / 2 {
            game.step();
            if ledger::views::steering(&game.world.server.ledger).lowered_gpus > 0 {
                game.world.tally.note(Event::StepWithSteeringLoans);
            }
        }
        game.check_at_rest();
    }
    game.check_that_all_watts_come_back();
    game.check_that_a_hook_alone_gets_the_watts();
    game.world.tally.add(Event::Raise, game.world.judge.raises);
    game.world.tally
}

fn seeds() -> Range<u64> {
    let number = |text: &str| text.parse().expect("write SEEDS=7 or SEEDS=0..100");
    std::env::var("SEEDS").map_or(QUICK_BATCH, |text| match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn in_any_disorder_the_rules_hold_and_all_watts_come_back() {
    let games = seeds().count();
    let (mut tally, mut failed) = (Tally::default(), Vec::new());
    for seed in seeds() {
        let Ok(events) = catch_unwind(|| play(seed, games == 1)) else {
            println!(
                "seed {seed} failed; `SEEDS={seed} cargo test -p gpupower-ledger --test disorder` tells its story"
            );
            failed.push(seed);
            continue;
        };
        tally.merge(events);
    }
    println!("{games} seeds: {tally:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    if games >= QUICK_BATCH.count() {
        tally.check_eventful(games);
    }
}

#[test]
fn a_seed_always_plays_the_same_game() {
    let outcome = || {
        let mut game = Game::new(1);
        (0..STEPS).for_each(|_| game.step());
        let records: Vec<_> = game
            .world
            .nodes
            .iter()
            .map(|node| node.machine.files.take().record)
            .collect();
        (game.world.judge.moment(), game.world.now, records)
    };
    assert_eq!(outcome(), outcome());
}
