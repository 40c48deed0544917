use super::*;

const TOP_MHZ: f64 = 1410.0;

/// Made-up work. It follows the clock beneath its knee, and the memory's pace above.
#[derive(Clone, Copy)]
struct Work {
    knee_mhz: f64,
    memory_pct: f64,
    /// The share of its draw that the clock does not move.
    fixed: f64,
    noise: f64,
}

const COMPUTE: Work = Work {
    knee_mhz: TOP_MHZ,
    memory_pct: 20.0,
    fixed: 0.2,
    noise: 0.01,
};
const STREAM: Work = Work {
    knee_mhz: 1100.0,
    memory_pct: 80.0,
    ..COMPUTE
};

impl Work {
    fn speed(self, clock_mhz: f64) -> f64 {
        (clock_mhz / self.knee_mhz).min(1.0)
    }

    fn sample(self, clock_mhz: f64, turn: usize) -> Sample {
        let noise = |salt: usize| {
            1.0 + self.noise * (((turn * 7919 + salt * 104_729) % 101) as f64 / 50.0 - 1.0)
        };
        Sample {
            clock_mhz,
            utilization: 100.0,
            memory: (self.memory_pct * self.speed(clock_mhz) * noise(1)).round(),
            draw_w: 400.0
                * (self.fixed + (1.0 - self.fixed) * (clock_mhz / TOP_MHZ).powi(3))
                * noise(2),
            ..Sample::default()
        }
    }
}

fn search(gpus: usize, base_load_w: f64) -> Search {
    Search::new(gpus, "5%".parse().unwrap(), base_load_w)
}

fn clock_of(search: &Search) -> f64 {
    search.setting().ceiling.map_or(TOP_MHZ, |it| it.0.into())
}

/// Gives the highest slowdown that the job had had at any time.
fn run(search: &mut Search, gpus: &[Work], intervals: usize) -> f64 {
    let (mut work, mut worst) = (0.0, 0.0_f64);
    for turn in 0..intervals {
        let clock_mhz = clock_of(search);
        work += gpus
            .iter()
            .map(|gpu| gpu.speed(clock_mhz))
            .fold(1.0, f64::min);
        worst = worst.max((turn + 1) as f64 / work - 1.0);
        for (at, gpu) in gpus.iter().enumerate() {
            if clock_of(search) == clock_mhz {
                search.observe(at, gpu.sample(clock_mhz, turn));
            }
        }
    }
    worst
}

#[test]
fn it_settles_near_the_knee_within_25_intervals_and_its_probes_keep_the_bound() {
    for knee_mhz in [1000.0, 1100.0, 1200.0, 1300.0, TOP_MHZ] {
        let (work, mut search) = (Work { knee_mhz, ..STREAM }, search(1, 0.0));
        assert!(run(&mut search, &[work], 25) <= 0.05, "{knee_mhz}");
        let settled = search.setting();
        assert_eq!(settled.stage, SearchStage::Settled);
        assert!(
            clock_of(&search) <= knee_mhz + 30.0,
            "{knee_mhz}: {settled:?}"
        );
        assert!(
            work.speed(clock_of(&search)) >= 1.0 / 1.055,
            "{knee_mhz}: {settled:?}"
        );
        run(&mut search, &[work], 300);
        assert_eq!(search.setting(), settled);
    }
}

#[test]
fn the_most_sensitive_gpu_decides_for_all() {
    let mut search = search(2, 0.0);
    run(&mut search, &[STREAM, COMPUTE], 30);
    assert_eq!(clock_of(&search), 1350.0);
}

#[test]
fn a_new_phase_is_noticed_and_one_that_comes_back_needs_no_probes() {
    let mut search = search(1, 0.0);
    run(&mut search, &[STREAM], 40);
    let first = search.setting();
    run(&mut search, &[COMPUTE], 3);
    assert_eq!(search.setting().ceiling, None);
    run(&mut search, &[COMPUTE], 30);
    assert_eq!(clock_of(&search), 1350.0);
    run(&mut search, &[STREAM], 8);
    assert_eq!(search.setting(), first);
}

#[test]
fn a_small_change_of_the_work_that_breaks_the_bound_is_noticed() {
    let mut search = search(1, 0.0);
    run(&mut search, &[STREAM], 40);
    let harder = Work {
        knee_mhz: 1180.0,
        ..STREAM
    };
    assert!(harder.speed(clock_of(&search)) < 0.92);
    run(&mut search, &[harder], 60);
    assert_eq!(search.setting().stage, SearchStage::Settled);
    assert!(harder.speed(clock_of(&search)) >= 1.0 / 1.055);
}

#[test]
fn a_phase_that_changes_during_the_probes_is_not_taken_for_their_effect() {
    let mut search = search(1, 0.0);
    run(&mut search, &[COMPUTE], 5);
    run(
        &mut search,
        &[Work {
            memory_pct: 22.5,
            ..COMPUTE
        }],
        40,
    );
    assert_eq!(clock_of(&search), 1350.0);
}

#[test]
fn a_pause_keeps_the_setting_and_an_idle_job_gets_none() {
    let (mut search, idle) = (
        search(1, 0.0),
        Sample {
            clock_mhz: 210.0,
            draw_w: 60.0,
            ..Sample::default()
        },
    );
    for _ in 0..40 {
        search.observe(0, idle);
        assert_eq!(search.setting().ceiling, None);
    }
    run(&mut search, &[STREAM], 40);
    let settled = search.setting();
    (0..12).for_each(|_| search.observe(0, idle));
    assert_eq!(
        (search.setting(), settled.stage),
        (settled, SearchStage::Settled)
    );
}

#[test]
fn nothing_is_done_where_the_base_load_eats_the_saving_or_the_signals_are_unclear() {
    let mut heavy_node = search(1, 600.0);
    run(&mut heavy_node, &[COMPUTE], 30);
    assert_eq!(
        heavy_node.setting(),
        Setting {
            stage: SearchStage::NothingToSave,
            ..Setting::default()
        }
    );
    let mut erratic = search(1, 0.0);
    run(
        &mut erratic,
        &[Work {
            noise: 0.8,
            ..STREAM
        }],
        30,
    );
    assert_eq!(
        erratic.setting(),
        Setting {
            stage: SearchStage::Unclear,
            ..Setting::default()
        }
    );
}

#[test]
fn a_probe_is_booked_with_what_it_turned_out_to_do() {
    let mut saving = Saving::new();
    let effect = |longer, less_draw| ClockEffect { longer, less_draw };
    saving.take(Setting {
        ceiling: Some(Megahertz(1200)),
        effect: effect(250, 200),
        ..Setting::default()
    });
    (saving.stretch_mj, saving.stretch_ms) = (8000, 1000);
    assert!(matches!(saving.so_far(), (0, 199..=200)));
    saving.take(Setting {
        effect_of_last: Some(effect(0, 500)),
        ..Setting::default()
    });
    assert_eq!(saving.so_far(), (8000, 0));
}
