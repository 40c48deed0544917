//! The design's rules under seeded disorder: the real ledger and the real converge function, on simulated machines.
//!
//! `SEEDS=100..200` plays other seeds, and a single one, as in `SEEDS=7`, also tells its story.

// These helpers are test code too.
#![allow(clippy::unwrap_used)]

mod admin;
mod database;
mod dice;
mod machine;
mod outages;
mod play;
mod rest;
mod rules;
mod server;
mod site;
mod slurm;
mod steering;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use play::Game;

const QUICK_BATCH: Range<u64> = 0..24;
const STEPS: usize = 2000;

/// Shows that the games have been eventful.
#[derive(Debug, Default)]
struct Tally {
    steps: usize,
    raises: usize,
    offline_raises: usize,
    kills_between_writes: usize,
    steps_with_steering_loans: usize,
}

fn play(seed: u64, is_traced: bool) -> (Game, usize) {
    let mut game = Game::new(seed);
    game.world.is_traced = is_traced;
    let mut loans = 0;
    for _ in 0..2 {
        for _ in 0..STEPS / 2 {
            game.step();
            loans +=
                usize::from(ledger::views::steering(&game.world.server.ledger).lowered_gpus > 0);
        }
        game.check_at_rest();
    }
    game.check_that_all_watts_come_back();
    (game, loans)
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
        let Ok((game, loans)) = catch_unwind(|| play(seed, games == 1)) else {
            println!(
                "seed {seed} failed; `SEEDS={seed} cargo test -p gpupower-ledger --test disorder` tells its story"
            );
            failed.push(seed);
            continue;
        };
        tally.steps += STEPS;
        tally.raises += game.world.judge.raises;
        tally.offline_raises += game.world.offline_raises;
        tally.kills_between_writes += game.world.kills;
        tally.steps_with_steering_loans += loans;
    }
    println!("{games} seeds: {tally:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    if games >= QUICK_BATCH.count() {
        assert!(
            tally.raises > 20 * games
                && tally.offline_raises > games
                && tally.kills_between_writes > games
                && tally.steps_with_steering_loans > 10 * games,
            "too little has happened"
        );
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
