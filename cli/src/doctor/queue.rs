//! What Slurm's files need so that jobs wait for power. Each finding carries its edit, for `gpupower setup`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use api::calls::ShowStatus;
use gres_check::TextEdit;
use gres_check::rules::{Finding, Severity};
use libpower::units::Watts;
use slurm::conf::settings::node_lines;
use slurm::conf::syntax::SourceFile;
use slurm::gres::{parse_gres, total, wanted};
use slurm::licence::{
    BACKFILL, LUA_MODULE, LUA_PLUGIN, NeededWord, count_in, table_path, with_count,
};

use super::edits::{absolute, set_key, source, with_edit};
use super::site::Installation;
use super::{CheckResult, lua};
use crate::source::Source;

pub const NAME: &str = "queue";
const DEFAULT_LICENCE: &str = "gpu_watts";
const MODULE: &str = "gpupower.lua";
const APPLY: &str = "`gpupower setup --queue` prints this as a patch.";
/// More than a GPU of today has between its minimum and its maximum.
const AMPLE_PER_GPU: u64 = 1500;
const EMPTY_SCRIPT: &str = "\
function slurm_job_submit(request, partitions, uid)
  return slurm.SUCCESS
end

function slurm_job_modify(request, record, partitions, uid)
  return slurm.SUCCESS
end
";

pub fn check(site: &Installation) -> CheckResult {
    let Some(licence) = &site.config.queue.licence else {
        let why = "jobs do not wait for power; `gpupower setup --queue` turns that on";
        return CheckResult::passed(NAME, why);
    };
    let mut findings = of_slurm_conf(site, licence);
    let mut detail = format!("jobs wait for the licence {licence}");
    if site.is_controller() {
        findings.extend(of_script(site));
        if findings.is_empty() {
            findings.extend(of_table(site));
        }
    } else {
        detail += "; run this on the controller to check job_submit.lua";
    }
    for finding in findings.iter_mut().filter(|it| !it.edits.is_empty()) {
        finding.fix = format!("{} {APPLY}", finding.fix);
    }
    CheckResult::new(NAME, detail, findings)
}

/// All that is missing from the files, whether or not the queue is on.
pub fn findings(site: &Installation) -> Vec<Finding> {
    let configured = site.config.queue.licence.as_deref();
    let mut findings = of_slurm_conf(site, configured.unwrap_or(DEFAULT_LICENCE));
    findings.extend(of_script(site));
    if configured.is_none() {
        findings.push(of_config(&site.config.path));
    }
    findings
}

fn of_config(path: &Path) -> Finding {
    let file = source(path);
    let line = format!("licence = \"{DEFAULT_LICENCE}\"");
    let edit = match line_starts(&file.text).find(|(_, it)| it.trim_start().starts_with("[queue]"))
    {
        Some((at, header)) => {
            let text = format!("{}\n{line}\n", header.trim_end());
            TextEdit::new(&file, at..at + header.len(), &text)
        }
        None => TextEdit::append(&file, &format!("\n[queue]\n{line}")),
    };
    let message = "gpupower.toml names no licence, so gpupowerd keeps none.";
    let fix = format!("Write {line} under [queue], on the controller.");
    with_edit(Finding::error(NAME, message, fix), Some(edit))
}

fn line_starts(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.split_inclusive('\n').scan(0, |next, line| {
        *next += line.len();
        Some((*next - line.len(), line))
    })
}

fn of_slurm_conf(site: &Installation, licence: &str) -> Vec<Finding> {
    let mut findings = Vec::from_iter(of_licence(site, licence));
    findings.extend(of_word(site, &LUA_PLUGIN, ""));
    // While a job waits for a licence, only backfill starts others. Its default is every 30 s.
    let has_interval = site.value(BACKFILL.key).contains("bf_interval=");
    let more = if has_interval { "" } else { ",bf_interval=5" };
    findings.extend(of_word(site, &BACKFILL, more));
    let scheduler = site.setting("SchedulerType");
    if scheduler.is_some_and(|line| !line.value.ends_with("backfill")) {
        let message = format!("Without the backfill scheduler, {}.", BACKFILL.loss);
        let fix = "Write SchedulerType=sched/backfill in slurm.conf, and restart slurmctld.";
        findings.push(Finding::error(NAME, message, fix).at(scheduler));
    }
    findings
}

fn of_word(site: &Installation, needed: &NeededWord, more: &str) -> Option<Finding> {
    let NeededWord { key, word, loss } = needed;
    let old = site.value(key);
    if needed.is_in(old) {
        return None;
    }
    let new = format!("{old},{word}{more}");
    let message = format!("{key} lacks {word}, so {loss}.");
    let new = new.trim_start_matches(',');
    Some(set_key(site, Finding::error(NAME, message, ""), key, new))
}

fn of_licence(site: &Installation, licence: &str) -> Option<Finding> {
    let status = Source::of(site.config.clone()).and_then(|source| source.call(&ShowStatus {}));
    let most = status.ok().and_then(|status| status.queue.most_w);
    let old = site.value("Licenses");
    let (severity, message, count) = match (count_in(old, licence), most) {
        (Watts(0), Some(most)) => (
            Severity::Error,
            format!(
                "slurm.conf lacks the licence {licence}. The budget has {most} for jobs, above \
                 the base loads and the GPUs' minimum limits."
            ),
            most,
        ),
        (Watts(0), None) => (
            Severity::Error,
            format!(
                "slurm.conf lacks the licence {licence}. gpupowerd has told of no budget, so this \
                 count is ample for every GPU, and gpupowerd will reserve what a budget lacks."
            ),
            ample_count(site),
        ),
        (count, Some(most)) if count < most => (
            Severity::Advice,
            format!(
                "The budget has grown to {most} for jobs, and the licence {licence} has {count}. \
                 Jobs get the rest, but Slurm cannot plan with it."
            ),
            most,
        ),
        _ => return None,
    };
    // Slurm reads a job's count as a signed number of 32 bits.
    let count = Watts(count.0.clamp(1, 2_000_000_000));
    let new = with_count(old, licence, count);
    Some(set_key(
        site,
        Finding::new(severity, NAME, message, ""),
        "Licenses",
        &new,
    ))
}

fn ample_count(site: &Installation) -> Watts {
    let mut gpus = 0_u64;
    for line in node_lines(&site.files.slurm_conf) {
        let gres = parse_gres(line.get("Gres").map_or("", |gres| gres.value));
        let nodes = line.names.hosts().len() as u64;
        gpus = gpus.saturating_add(total(&wanted(&gres, "gpu")).saturating_mul(nodes));
    }
    Watts(u32::try_from(gpus.max(1).saturating_mul(AMPLE_PER_GPU)).unwrap_or(u32::MAX))
}

fn lua_path(path: &Path) -> String {
    let text = path.to_string_lossy();
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

/// The packaged module follows upgrades. Where there is none, the patch brings a copy.
fn module_path(site: &Installation) -> PathBuf {
    let packaged = super::installed("share/gpupower", MODULE);
    if source(&packaged).text == LUA_MODULE {
        return packaged;
    }
    absolute(site.slurm_conf.with_file_name(MODULE))
}

fn of_script(site: &Installation) -> Vec<Finding> {
    let script = source(&site.slurm_conf.with_file_name("job_submit.lua"));
    let table = lua_path(&absolute(table_path(&site.config.state_dir)));
    let code = lua::without_comments(&script.text);
    let loading = line_starts(&code).find_map(|(at, line)| {
        let path = line.split('"').find(|part| part.ends_with(MODULE))?;
        Some((at, line, PathBuf::from(path)))
    });
    let module = match &loading {
        Some((.., path)) => path.clone(),
        None => module_path(site),
    };
    let load = format!(
        "local loaded, why = pcall(function() dofile({})({table}) end)\n",
        lua_path(&module)
    );
    let mut findings = Vec::new();
    match loading {
        None => findings.push(not_loaded(site, &script, &load)),
        Some((_, line, _)) if line.contains(&table) => {}
        Some((at, line, _)) => {
            let message = format!("job_submit.lua does not read {table}, which gpupowerd writes.");
            let fix = format!("Pass that path to {MODULE}.");
            let edit = TextEdit::new(&script, at..at + line.len(), &load);
            findings.push(with_edit(Finding::error(NAME, message, fix), Some(edit)));
        }
    }
    let module = source(&module);
    if module.text != LUA_MODULE {
        let path = module.path.display();
        let message = format!("{path} is missing, or is not that of this release.");
        let fix = "Put this release's there, on every controller.";
        let edit = TextEdit::new(&module, 0..module.text.len(), LUA_MODULE);
        findings.push(with_edit(Finding::error(NAME, message, fix), Some(edit)));
    }
    findings.extend(of_plugin(site));
    findings
}

fn not_loaded(site: &Installation, script: &Arc<SourceFile>, load: &str) -> Finding {
    let lines = format!(
        "\n-- GPU jobs wait for power. This must come after slurm_job_submit and slurm_job_modify.\n\
         {load}if not loaded then slurm.log_error(\"gpupower: %s\", why) end"
    );
    let path = script.path.display();
    let mut message = format!("{path} does not load {MODULE}, so no job waits for power.");
    let is_empty = lua::without_comments(&script.text).trim().is_empty();
    let edit = match lua::final_return(&script.text) {
        Some(at) => TextEdit::new(script, at..at, &format!("{}\n\n", lines.trim_start())),
        None if is_empty => TextEdit::append(script, &format!("{EMPTY_SCRIPT}{lines}")),
        None => TextEdit::append(script, &lines),
    };
    if !is_empty && !LUA_PLUGIN.is_in(site.value(LUA_PLUGIN.key)) {
        message += " Slurm has not been running that script, so read what else it does.";
    }
    let fix = "Load it at the end of that script, whose own functions still run first.";
    with_edit(Finding::error(NAME, message, fix), Some(edit))
}

pub fn of_plugin(site: &Installation) -> Option<Finding> {
    let folders = site.running_values("PluginDir")?.concat();
    let folders = Vec::from_iter(folders.split(':').map(Path::new).filter(|it| it.is_dir()));
    let has_plugin = folders
        .iter()
        .any(|it| it.join("job_submit_lua.so").exists());
    if folders.is_empty() || has_plugin || !site.is_controller() {
        return None;
    }
    let message = "This Slurm has no job_submit_lua.so, and slurmctld would not start with \
                   JobSubmitPlugins=lua.";
    let fix = "First install a Slurm that was built with Lua.";
    Some(Finding::error(NAME, message, fix))
}

fn of_table(site: &Installation) -> Option<Finding> {
    let path = absolute(table_path(&site.config.state_dir));
    if !path.exists() {
        let message = format!(
            "{} does not exist, so no job waits for power.",
            path.display()
        );
        let fix = "Run `scontrol reconfigure` and `gpupower config reload`. gpupowerd writes the \
                   file, so run it on this machine, or share its state_dir with this machine.";
        return Some(Finding::error(NAME, message, fix));
    }
    let slurm_uid = host::system::uid_of(site.value("SlurmUser")).unwrap_or(0);
    let closed = path.ancestors().skip(1).find(|folder| {
        let metadata = folder.metadata();
        metadata.is_ok_and(|it| it.mode() & 0o001 == 0 && ![0, it.uid()].contains(&slurm_uid))
    })?;
    let message = format!(
        "SlurmUser cannot reach {}, so no job waits for power.",
        path.display()
    );
    let fix = format!("Run `chmod o+x {}`.", closed.display());
    Some(Finding::error(NAME, message, fix))
}
