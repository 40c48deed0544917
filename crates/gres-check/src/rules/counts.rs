//! Where slurm.conf and gres.conf disagree on a node's types and counts.

use libpower::gres::GpuModel;
use libpower::hostlist;
use slurm::conf::settings::{GresLine, paths};
use slurm::conf::syntax::Pair;
use slurm::gres::{Wanted, is_shared, parse_gres, wanted, write_gres};

use super::cluster::NodeGroup;
use super::devices::{amount, gres_item, has_type, is_slice_type, resized, type_of};
use super::finding::Severity;
use super::gres_edits::{declare, recount, respell};
use super::lint::{Lint, Lints};
use super::messages::{COUNT_TOO_LOW, EXTRA_IGNORED, NO_SUCH_FILE, STEP_FAILS};
use super::{listed_files, sharing};
use crate::edit::TextEdit;

pub fn check<'a>(group: &NodeGroup<'a>, lints: &mut Lints<'a>) {
    let mut names = group.resources();
    if !names.iter().any(|name| name == "gpu") {
        names.push("gpu".to_owned());
    }
    for name in &names {
        let mut items = group.items.iter();
        let item = items.find(|item| item.name.eq_ignore_ascii_case(name));
        let resource = Resource {
            group,
            name,
            wanted: item.map_or(Vec::new(), |item| wanted(&group.items, item.name)),
            records: group.lines.records(name),
        };
        lints.extend(&group.nodes, resource.lints());
    }
}

/// One resource of one group of nodes.
struct Resource<'a, 'g> {
    group: &'g NodeGroup<'a>,
    name: &'g str,
    wanted: Vec<Wanted>,
    records: Vec<&'g GresLine<'a>>,
}

fn serves(record: &GresLine, wanted: &Wanted) -> bool {
    let kind = wanted.kind.as_ref();
    kind.is_none_or(|kind| has_type(record, kind))
}

fn device_files(records: &[&GresLine]) -> Vec<String> {
    let files = records.iter().flat_map(|record| record.device_files());
    files.cloned().collect()
}

impl<'a> Resource<'a, '_> {
    fn lints(&self) -> Vec<Lint<'a>> {
        if self.wanted.is_empty() {
            return Vec::from_iter(self.undeclared());
        }
        if is_shared(self.name) {
            let lint = sharing::check(self.group, self.name, &self.wanted, &self.records);
            return Vec::from_iter(lint);
        }
        if let Some(lint) = self.case_twins() {
            return vec![lint];
        }
        let mut found = Vec::from_iter(self.records.iter().filter_map(|it| self.letter_case(it)));
        let mut unclaimed = self.records.clone();
        unclaimed.retain(|record| !self.wanted.iter().any(|each| serves(record, each)));
        for each in &self.wanted {
            let mut own = self.records.clone();
            own.retain(|record| serves(record, each));
            let dropped = self.needs_files() && own.iter().any(|it| it.any_file().is_none());
            let usable = if dropped { 0 } else { amount(&own) };
            if usable > each.count {
                found.extend(self.surplus(each, &own));
            } else if own.is_empty()
                && each.count > 0
                && let Some(stand_ins) = take_stand_ins(&mut unclaimed, each)
            {
                found.push(self.other_type(each, &stand_ins));
            } else if usable < each.count && self.needs_files() {
                found.push(self.shortfall(each, &own));
            }
        }
        found.extend(unclaimed.iter().map(|record| self.unclaimed(record)));
        found.extend(self.type_dropped());
        found
    }

    /// Without AutoDetect, slurmd drops a GPU that has no device file.
    fn needs_files(&self) -> bool {
        self.name == "gpu" && !self.group.detects()
    }

    fn types(&self) -> impl Iterator<Item = &str> {
        self.wanted.iter().filter_map(|each| each.kind.as_deref())
    }

    fn label(&self, each: &Wanted, count: u64) -> String {
        gres_item(self.name, each.kind.as_deref(), count)
    }

    /// The `Gres=` that has all of gres.conf's lines.
    fn described(&self) -> String {
        let (name, records) = (self.name, self.records.iter());
        let items = Vec::from_iter(records.map(|it| gres_item(name, type_of(it), it.amount())));
        write_gres(name, &wanted(&parse_gres(&items.join(",")), name))
    }

    /// gres.conf describes a resource that the node's `Gres=` lacks.
    fn undeclared(&self) -> Option<Lint<'a>> {
        let first = self.records.first()?;
        let name = self.name;
        if first.nodes.is_none() {
            let owners = self.group.cluster.owners_of(name);
            if !owners.is_empty() {
                return self.meant_for_others(first.any_file()?, &owners);
            }
        }
        let types = self.group.cluster.setting("GresTypes");
        if name != "gpu" && !types?.value.split(',').any(|it| it == name) {
            return None;
        }
        let value = self.described();
        let cause = format!(
            "gres.conf describes {value} for these nodes, but their line in slurm.conf has no \
             Gres={name}, so none can be scheduled."
        );
        let lint = Lint::new(Severity::error_if(name == "gpu"), "undeclared", cause);
        Some(declare(self.group, lint.related(first.name), &value))
    }

    /// A line for all nodes names the device files of some.
    fn meant_for_others(&self, file: Pair<'a>, owners: &str) -> Option<Lint<'a>> {
        let (cluster, name) = (self.group.cluster, self.name);
        let all_run = self.group.nodes.iter().all(|node| {
            let shown = cluster.input.evidence.shown.get(cluster.name(*node));
            shown.is_some_and(|shown| shown.version.is_some() && !shown.is("NOT_RESPONDING"))
        });
        if is_shared(name) || all_run {
            return None;
        }
        let cause = format!(
            "A gres.conf line without NodeName= applies to every node, also to these, whose line \
             has no Gres={name}. Their slurmd stops if the device files do not exist, and ignores \
             the devices if they do."
        );
        let start = format!("NodeName={owners} ");
        let mut lint = Lint::error("undeclared", cause)
            .at(file)
            .slurm_says(NO_SUCH_FILE)
            .fix(format!(
                "Start the line with NodeName={owners}, or add Gres= to these nodes if they have \
             the devices."
            ));
        for record in self.records.iter().filter(|record| record.nodes.is_none()) {
            lint = lint.edit(TextEdit::replace(record.statement, 0..0, &start));
        }
        Some(lint)
    }

    /// Two entries of one `Gres=` compete for the same lines.
    fn case_twins(&self) -> Option<Lint<'a>> {
        if self.records.is_empty() {
            return None;
        }
        let (first, second) = self.types().enumerate().find_map(|(at, kind)| {
            let mut earlier = self.types().take(at);
            Some((earlier.find(|it| it.eq_ignore_ascii_case(kind))?, kind))
        })?;
        let cause = format!(
            "Gres= has both {first} and {second}. slurmd ignores letter case when it hands out \
             gres.conf's lines, but slurmctld counts them as two types."
        );
        let fix = "Use one spelling in both files, with the counts added up.";
        let lint = Lint::error("type-case", cause).at(self.group.gres);
        Some(lint.slurm_says(COUNT_TOO_LOW).fix(fix))
    }

    /// slurmd pairs types without regard to case and reports gres.conf's; slurmctld minds the case.
    fn letter_case(&self, record: &GresLine<'a>) -> Option<Lint<'a>> {
        const RESTART: &str =
            "then restart slurmctld and these nodes' slurmd; a reconfigure is not enough.";
        let name = self.name;
        let written = record.kind?;
        let own = written.value;
        if self.types().any(|kind| kind == own) {
            return None;
        }
        let kind = self.types().find(|kind| kind.eq_ignore_ascii_case(own))?;
        let said = if self.group.cluster.version.at_least(23, 11) {
            format!(
                "gres/{name} type ({own}) reported but not configured; before 23.11, {STEP_FAILS}"
            )
        } else {
            STEP_FAILS.to_owned()
        };
        let cause = format!(
            "slurm.conf spells the type {kind} and gres.conf spells it {own}. slurmd ignores \
             letter case and reports {own}, but slurmctld compares case-sensitively and sees two \
             types, so GPU jobs on these nodes fail."
        );
        let lint = Lint::error("type-case", cause).slurm_says(said);
        // A line that is right for other nodes stays as it is.
        if self.group.cluster.type_suits_a_reader(record) {
            let fix = format!("Write {name}:{own} in slurm.conf, {RESTART}");
            let lint = lint.at(self.group.gres).related(written).fix(fix);
            return Some(respell(self.group, lint, kind, own));
        }
        let fix = format!("Write Type={kind} in gres.conf, {RESTART}");
        let lint = lint.at(written).related(self.group.gres);
        Some(lint.fix(fix).set(written, kind))
    }

    /// The lines that were meant for a type have another type, or none.
    fn other_type(&self, each: &Wanted, stand_ins: &[&GresLine<'a>]) -> Lint<'a> {
        let kind = each.kind.as_deref().unwrap_or_default();
        let label = self.label(each, each.count);
        let first = stand_ins[0];
        let cause = match type_of(first) {
            None => format!(
                "slurm.conf has {label}, but the gres.conf line has no Type=, and a typed Gres= \
                 takes no untyped line."
            ),
            Some(own) if family(own) == family(kind) => format!(
                "slurm.conf has {label} and gres.conf has Type={own}. Both name the same model, \
                 but Slurm pairs only identical types."
            ),
            Some(own) => format!(
                "slurm.conf has {label}, but gres.conf has Type={own}, which is another type."
            ),
        };
        let lint = if self.needs_files() {
            let cause = cause + " slurmd drops the line and reports none of these GPUs.";
            Lint::error("type-mismatch", cause)
                .slurm_says(format!("{COUNT_TOO_LOW} (0 < {})", each.count))
        } else {
            Lint::warning("type-mismatch", cause + " slurmd ignores the line.")
                .slurm_says(EXTRA_IGNORED)
        };
        let lint = lint.at(first.kind.or(first.name)).related(self.group.gres);
        let mut lint = lint.fix(format!(
            "Write Type={kind} in gres.conf, or change slurm.conf if it names the wrong GPU."
        ));
        for record in stand_ins {
            if let Some(own) = record.kind {
                lint = lint.set(own, kind);
            } else if let Some(name) = record.name {
                lint = lint.extend(name, &format!("Type={kind}"));
            }
        }
        lint
    }

    fn shortfall(&self, each: &Wanted, own: &[&GresLine<'a>]) -> Lint<'a> {
        let Some(last) = own.last() else {
            return self.no_line(each);
        };
        match last.any_file() {
            Some(_) => self.too_few_files(each, amount(own), last),
            None => self.no_file(each, last, own.len() == 1),
        }
    }

    /// The usual device files, if the node has only whole GPUs of one type.
    fn usual_files(&self, each: &Wanted) -> Option<String> {
        if self.wanted.len() > 1 || file_key(each) != "File=" {
            return None;
        }
        resized(&["/dev/nvidia0".to_owned()], each.count)
    }

    /// How a fix for GPUs without files ends. The controller reads a cloud node's lines, and refuses AutoDetect there.
    fn other_way(&self) -> &'static str {
        match self.group.cloud_state() {
            Some(_) => ". These are cloud nodes, so the controller's gres.conf needs it too.",
            None => ", or set AutoDetect=nvml.",
        }
    }

    fn no_line(&self, each: &Wanted) -> Lint<'a> {
        let cause = format!(
            "slurm.conf has {}, but gres.conf has no line for these GPUs and no AutoDetect, so \
             slurmd reports none of them.",
            self.label(each, each.count)
        );
        let lint = Lint::error("no-device-file", cause)
            .at(self.group.gres)
            .slurm_says(format!("{COUNT_TOO_LOW} (0 < {})", each.count));
        if self.records.is_empty()
            && let Some(files) = self.usual_files(each)
        {
            let cluster = self.group.cluster;
            let names = self.group.nodes.iter().map(|node| cluster.name(*node));
            let record = match &each.kind {
                Some(kind) => format!("Name=gpu Type={kind} File={files}"),
                None => format!("Name=gpu File={files}"),
            };
            let line = format!("NodeName={} {record}", hostlist::fold(names));
            let fix = format!(
                "Add a gres.conf line for these nodes with {record}{}",
                self.other_way()
            );
            let edit = TextEdit::append(&cluster.gres_conf_file, &line);
            return lint.fix(fix).edit(edit);
        }
        let key = file_key(each);
        let fix = format!("Add a gres.conf line with their {key}{}", self.other_way());
        lint.fix(fix)
    }

    fn no_file(&self, each: &Wanted, line: &GresLine<'a>, is_only_line: bool) -> Lint<'a> {
        let count = each.count;
        let cause = format!(
            "The gres.conf line for {} has no File= and AutoDetect is not set, so slurmd drops \
             these GPUs and reports 0 of {count}.",
            self.label(each, count)
        );
        let lint = Lint::error("no-device-file", cause)
            .at(line.name)
            .slurm_says(format!("{COUNT_TOO_LOW} (0 < {count})"));
        if is_only_line
            && (line.count.is_none() || line.amount() == count)
            && let Some(files) = self.usual_files(each)
            && let Some(name) = line.name
        {
            let lint = lint.fix(format!("Add File={files}{}", self.other_way()));
            return lint.extend(name, &format!("File={files}"));
        }
        let key = file_key(each);
        lint.fix(format!("Add the GPUs' {key}{}", self.other_way()))
    }

    fn too_few_files(&self, each: &Wanted, listed: u64, last: &GresLine<'a>) -> Lint<'a> {
        let count = each.count;
        let cause = format!(
            "slurm.conf has {}, but gres.conf lists only {listed} of the {count}, so the node is \
             refused.",
            self.label(each, count)
        );
        let lower = format!("write {} in slurm.conf.", self.label(each, listed));
        let mut lint = Lint::error("count", cause)
            .at(last.any_file())
            .related(self.group.gres)
            .slurm_says(format!("{COUNT_TOO_LOW} ({listed} < {count})"))
            .fix(format!("List the missing devices, or {lower}"));
        let all_files = device_files(&self.records);
        let needed = (all_files.len() as u64).saturating_add(count - listed);
        if last.file.is_some()
            && let Some(file) = last.any_file()
            && let Some(files) = resized(&all_files, needed)
        {
            let added = paths(&files).split_off(all_files.len());
            let files = hostlist::compress(last.device_files().iter().chain(&added));
            let fix = format!("Write File={files} if those devices exist; otherwise {lower}");
            lint = lint.fix(fix).set(file, &files);
            if let Some(written) = last.count {
                lint = lint.set(written, &(last.amount() + count - listed).to_string());
            }
        }
        lint
    }

    fn surplus(&self, each: &Wanted, own: &[&GresLine<'a>]) -> Option<Lint<'a>> {
        let cluster = self.group.cluster;
        let mut hardware = self
            .group
            .nodes
            .iter()
            .filter_map(|it| cluster.input.evidence.hardware.get(cluster.name(*it)));
        // The surplus does not exist, so raising Gres= would be the wrong fix.
        if hardware.any(|it| listed_files::check(self.group, it).is_some()) {
            return None;
        }
        let listed = amount(own);
        let raised = self.label(each, listed);
        let cause = format!(
            "gres.conf lists {raised}, but slurm.conf has {}, so slurmd ignores the last {}.",
            self.label(each, each.count),
            listed - each.count
        );
        let lint = Lint::warning("count", cause)
            .at(self.group.gres)
            .related(own.last().and_then(|last| last.any_file().or(last.name)))
            .slurm_says(EXTRA_IGNORED);
        let mut files = device_files(own);
        files.sort();
        if files.windows(2).any(|two| two[0] == two[1]) {
            return Some(lint.fix("Remove the device files that gres.conf lists twice."));
        }
        let fix = format!("Write {raised} in slurm.conf, or remove the surplus from gres.conf.");
        Some(recount(self.group, lint.fix(fix), self.name, each, listed))
    }

    fn unclaimed(&self, record: &GresLine<'a>) -> Lint<'a> {
        let label = gres_item(self.name, type_of(record), record.amount());
        let cause = format!(
            "gres.conf describes {label}, which Gres={} does not have, so slurmd ignores the line.",
            write_gres(self.name, &self.wanted)
        );
        let fix = format!("Add {label} to Gres=, or limit the line to other nodes with NodeName=.");
        Lint::warning("type-mismatch", cause)
            .at(record.kind.or(record.name))
            .related(self.group.gres)
            .slurm_says(EXTRA_IGNORED)
            .fix(fix)
    }

    fn type_dropped(&self) -> Option<Lint<'a>> {
        let ("gpu", [Wanted { kind: None, count }]) = (self.name, &self.wanted[..]) else {
            return None;
        };
        let written = self.records.first()?.kind?;
        let kind = written.value;
        let cause = format!(
            "Gres= has no type, so Slurm drops gres.conf's Type={kind}. Jobs get the GPUs, but cannot ask for the type."
        );
        let value = if self.records.iter().all(|it| has_type(it, kind)) {
            gres_item("gpu", Some(kind), *count)
        } else {
            self.described()
        };
        let fix = format!("Put the type in slurm.conf too, as in Gres={value}.");
        let lint = Lint::advice("type-dropped", cause).at(self.group.gres);
        Some(lint.related(written).fix(fix))
    }
}

/// The key that lists a type's device files.
fn file_key(each: &Wanted) -> &'static str {
    match &each.kind {
        Some(kind) if is_slice_type(kind) => "MultipleFiles=",
        _ => "File=",
    }
}

fn family(kind: &str) -> impl PartialEq + use<> {
    GpuModel::from_spelling(kind).family()
}

/// Takes the unclaimed lines that most likely describe the wanted type: those of the same model,
/// else those of the first type left.
fn take_stand_ins<'a, 'g>(
    unclaimed: &mut Vec<&'g GresLine<'a>>,
    each: &Wanted,
) -> Option<Vec<&'g GresLine<'a>>> {
    let wanted_family = each.kind.as_deref().map(family);
    let alike = unclaimed
        .iter()
        .find(|record| type_of(record).map(family) == wanted_family);
    let kind = type_of(alike.or(unclaimed.first())?);
    let mut left = each.count;
    let taken = unclaimed.extract_if(.., |record| {
        let takes = type_of(record) == kind && (left > 0 || kind.is_some());
        if takes {
            left = left.saturating_sub(record.amount());
        }
        takes
    });
    Some(taken.collect())
}
