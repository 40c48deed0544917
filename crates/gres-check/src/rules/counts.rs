//! Where slurm.conf and gres.conf disagree on a node's types and counts.

use libpower::gres::GpuModel;
use libpower::hostlist;
use slurm::conf::settings::{GresLine, paths};
use slurm::gres::{Wanted, is_shared, parse_gres, wanted, write_gres};

use super::autodetect::COUNT_TOO_LOW;
use super::cluster::{Cluster, Group};
use super::finding::{Fault, Faults, Severity};
use super::gres_edits::{declare, recount, respell};
use super::gres_lines::resized;
use super::{gpus, sharing};
use crate::patch::Edit;

pub const STEP_FAILS: &str =
    "Unable to create step for job: Invalid generic resource (gres) specification";
pub const EXTRA_IGNORED: &str =
    "A line in gres.conf has more configured than expected in slurm.conf. Ignoring extra GRES.";

pub fn check<'a>(cluster: &Cluster<'a>, group: &Group<'a>, faults: &mut Faults<'a>) {
    let mut names = group.resources();
    if !names.iter().any(|name| name == "gpu") {
        names.push("gpu".to_owned());
    }
    for name in &names {
        let resource = Resource {
            cluster,
            group,
            name,
            wanted: group
                .items
                .iter()
                .find(|item| item.name.eq_ignore_ascii_case(name))
                .map(|item| wanted(&group.items, item.name))
                .unwrap_or_default(),
            records: group.lines.records(name),
        };
        for fault in resource.faults() {
            faults.add(&group.nodes, fault);
        }
    }
}

/// One resource of one group of nodes.
struct Resource<'a, 'g> {
    cluster: &'g Cluster<'a>,
    group: &'g Group<'a>,
    name: &'g str,
    wanted: Vec<Wanted>,
    records: Vec<&'g GresLine<'a>>,
}

pub fn amount(records: &[&GresLine]) -> u64 {
    records
        .iter()
        .map(|record| record.amount())
        .fold(0, u64::saturating_add)
}

fn serves(record: &GresLine, wanted: &Wanted) -> bool {
    let same = |kind: &String| {
        record
            .kind
            .is_some_and(|own| own.value.eq_ignore_ascii_case(kind))
    };
    wanted.kind.as_ref().is_none_or(same)
}

impl<'a> Resource<'a, '_> {
    fn faults(&self) -> Vec<Fault<'a>> {
        if self.wanted.is_empty() {
            return self.undeclared().into_iter().collect();
        }
        if is_shared(self.name) {
            return sharing::fault(self.group, self.name, &self.wanted, &self.records)
                .into_iter()
                .collect();
        }
        if let Some(fault) = self.case_twins() {
            return vec![fault];
        }
        let mut found: Vec<Fault> = self.letter_case().collect();
        let mut unclaimed: Vec<&GresLine> = self
            .records
            .iter()
            .copied()
            .filter(|record| !self.wanted.iter().any(|each| serves(record, each)))
            .collect();
        for each in &self.wanted {
            let own: Vec<&GresLine> = self
                .records
                .iter()
                .copied()
                .filter(|record| serves(record, each))
                .collect();
            let usable = if own.iter().any(|record| record.any_file().is_none())
                && self.name == "gpu"
                && !self.group.detects()
            {
                0
            } else {
                amount(&own)
            };
            if usable > each.count {
                found.push(self.surplus(each, &own));
            } else if own.is_empty()
                && each.count > 0
                && let Some(stand_ins) = take_stand_ins(&mut unclaimed, each)
            {
                found.push(self.other_type(each, &stand_ins));
            } else if usable < each.count && self.name == "gpu" && !self.group.detects() {
                found.push(self.shortfall(each, &own));
            }
        }
        found.extend(unclaimed.iter().map(|record| self.unclaimed(record)));
        found.extend(self.type_dropped());
        found
    }

    fn label(&self, each: &Wanted) -> String {
        write_gres(self.name, std::slice::from_ref(each))
    }

    /// gres.conf describes a resource that the node's `Gres=` lacks.
    fn undeclared(&self) -> Option<Fault<'a>> {
        let first = self.records.first()?;
        let name = self.name;
        let has_files = first.any_file().is_some();
        let owners = if first.nodes.is_none() {
            self.cluster.owners_of(name)
        } else {
            String::new()
        };
        if !owners.is_empty() {
            let running = |node: &usize| {
                self.cluster
                    .input
                    .evidence
                    .shown
                    .get(self.cluster.name(*node))
                    .is_some_and(|shown| shown.version.is_some() && !shown.is("NOT_RESPONDING"))
            };
            if !has_files || is_shared(name) || self.group.nodes.iter().all(running) {
                return None;
            }
            let fault = Fault::error(
                "undeclared",
                format!(
                    "A gres.conf line without NodeName= applies to every node, also to these, \
                     whose line has no Gres={name}. Their slurmd stops if the device files do not \
                     exist, and ignores the devices if they do."
                ),
            )
            .at(first.any_file())
            .slurm_says("fatal: can't stat gres.conf file")
            .fix(format!(
                "Start the line with NodeName={owners}, or add Gres= to these nodes if they have \
                 the devices."
            ));
            let common = self.records.iter().filter(|record| record.nodes.is_none());
            return Some(common.fold(fault, |fault, record| {
                fault.edit(Edit::replace(
                    record.statement,
                    0..0,
                    &format!("NodeName={owners} "),
                ))
            }));
        }
        if name != "gpu"
            && !self
                .cluster
                .setting("GresTypes")
                .is_some_and(|types| types.value.split(',').any(|known| known == name))
        {
            return None;
        }
        let described: Vec<String> = self
            .records
            .iter()
            .map(|record| {
                write_gres(
                    name,
                    &[Wanted {
                        kind: record.kind.map(|kind| kind.value.to_owned()),
                        count: record.amount(),
                    }],
                )
            })
            .collect();
        let value = write_gres(name, &wanted(&parse_gres(&described.join(",")), name));
        let severity = if name == "gpu" {
            Severity::Error
        } else {
            Severity::Warning
        };
        let fault = Fault::new(
            severity,
            "undeclared",
            format!(
                "gres.conf describes {value} for these nodes, but their line in slurm.conf has no \
                 Gres={name}, so none can be scheduled."
            ),
        );
        Some(declare(self.group, fault.related(first.name), &value))
    }

    /// Two entries of one `Gres=` compete for the same lines.
    fn case_twins(&self) -> Option<Fault<'a>> {
        let kinds: Vec<&str> = self
            .wanted
            .iter()
            .filter_map(|each| each.kind.as_deref())
            .collect();
        let twin_of = |at: usize| {
            kinds[..at]
                .iter()
                .find(|first| first.eq_ignore_ascii_case(kinds[at]))
                .map(|first| (first, kinds[at]))
        };
        let (first, second) = (1..kinds.len())
            .find_map(twin_of)
            .filter(|_| !self.records.is_empty())?;
        let fault = Fault::error(
            "type-case",
            format!(
                "Gres= has both {first} and {second}. slurmd ignores letter case when it hands \
                 out gres.conf's lines, but slurmctld counts them as two types."
            ),
        );
        Some(
            fault
                .at(self.group.gres)
                .slurm_says(COUNT_TOO_LOW)
                .fix("Use one spelling in both files, with the counts added up."),
        )
    }

    /// slurmd pairs types without regard to case and reports gres.conf's; slurmctld minds the case.
    fn letter_case(&self) -> impl Iterator<Item = Fault<'a>> {
        self.records.iter().filter_map(|record| {
            let written = record.kind?;
            let declared = self.wanted.iter().filter_map(|each| each.kind.as_deref());
            let mut similar = declared.filter(|kind| kind.eq_ignore_ascii_case(written.value));
            let kind = similar
                .clone()
                .next()
                .filter(|_| !similar.any(|kind| kind == written.value))?;
            let (name, own) = (self.name, written.value);
            let slurm_says = match self.cluster.version.at_least(23, 11) {
                true => format!(
                    "gres/{name} type ({own}) reported but not configured; before 23.11, \
                     {STEP_FAILS}"
                ),
                false => STEP_FAILS.to_owned(),
            };
            let fault = Fault::error(
                "type-case",
                format!(
                    "slurm.conf spells the type {kind} and gres.conf spells it {own}. slurmd \
                     ignores letter case and reports {own}, but slurmctld compares \
                     case-sensitively and sees two types, so GPU jobs on these nodes fail."
                ),
            )
            .slurm_says(slurm_says);
            let restart =
                "then restart slurmctld and these nodes' slurmd; a reconfigure is not enough.";
            // A line that is right for other nodes stays as it is.
            if self.cluster.type_suits_a_reader(record) {
                let gres = self.group.gres?;
                let fault = fault
                    .at(gres)
                    .related(written)
                    .fix(format!("Write {name}:{own} in slurm.conf, {restart}"));
                return Some(respell(self.group, fault, kind, own));
            }
            Some(
                fault
                    .at(written)
                    .related(self.group.gres)
                    .fix(format!("Write Type={kind} in gres.conf, {restart}"))
                    .set(written, kind),
            )
        })
    }

    /// The lines that were meant for a type have another type, or none.
    fn other_type(&self, each: &Wanted, stand_ins: &[&GresLine<'a>]) -> Fault<'a> {
        let kind = each.kind.as_deref().unwrap_or_default();
        let (label, first) = (self.label(each), stand_ins[0]);
        let cause = match first.kind.map(|own| own.value) {
            None => format!(
                "slurm.conf has {label}, but the gres.conf line has no Type=, and a typed Gres= \
                 takes no untyped line."
            ),
            Some(own)
                if GpuModel::from_spelling(own).family()
                    == GpuModel::from_spelling(kind).family() =>
            {
                format!(
                    "slurm.conf has {label} and gres.conf has Type={own}. Both name the same \
                     model, but Slurm pairs only identical types."
                )
            }
            Some(own) => format!(
                "slurm.conf has {label}, but gres.conf has Type={own}, which is another type."
            ),
        };
        let fault = if self.name == "gpu" && !self.group.detects() {
            Fault::error(
                "type-mismatch",
                cause + " slurmd drops the line and reports none of these GPUs.",
            )
            .slurm_says(format!("{COUNT_TOO_LOW} (0 < {})", each.count))
        } else {
            Fault::warning("type-mismatch", cause + " slurmd ignores the line.")
                .slurm_says(EXTRA_IGNORED)
        };
        let fault = fault
            .at(first.kind.or(first.name))
            .related(self.group.gres)
            .fix(format!(
                "Write Type={kind} in gres.conf, or change slurm.conf if it names the wrong GPU."
            ));
        stand_ins
            .iter()
            .fold(fault, |fault, record| match (record.kind, record.name) {
                (Some(own), _) => fault.set(own, kind),
                (None, Some(name)) => fault.shared_edit(
                    name,
                    Edit::extend(record.statement, &format!("Type={kind}")),
                ),
                (None, None) => fault,
            })
    }

    fn shortfall(&self, each: &Wanted, own: &[&GresLine<'a>]) -> Fault<'a> {
        let (label, count) = (self.label(each), each.count);
        let is_slice = each
            .kind
            .as_deref()
            .is_some_and(|kind| GpuModel::from_spelling(kind).mig_profile().is_some());
        let guess = resized(&["/dev/nvidia0".to_owned()], count)
            .filter(|_| self.wanted.len() == 1 && !is_slice);
        let none_of = format!("{COUNT_TOO_LOW} (0 < {count})");
        let by_hand = if is_slice { "MultipleFiles=" } else { "File=" };
        let Some(last) = own.last() else {
            let fault = Fault::error(
                "no-device-file",
                format!(
                    "slurm.conf has {label}, but gres.conf has no line for these GPUs and no \
                     AutoDetect, so slurmd reports none of them."
                ),
            )
            .at(self.group.gres)
            .slurm_says(none_of);
            let (Some(files), true) = (guess, self.records.is_empty()) else {
                return fault.fix(format!(
                    "Add a gres.conf line with their {by_hand}, or AutoDetect=nvml."
                ));
            };
            let nodes =
                hostlist::fold(self.group.nodes.iter().map(|node| self.cluster.name(*node)));
            let kind = each
                .kind
                .as_ref()
                .map(|kind| format!("Type={kind} "))
                .unwrap_or_default();
            let record = format!("Name=gpu {kind}File={files}");
            let edit = Edit::append(
                &self.cluster.gres_conf_file,
                &format!("NodeName={nodes} {record}"),
            );
            return fault
                .fix(format!(
                    "Add a gres.conf line for these nodes with {record}, or AutoDetect=nvml."
                ))
                .edit(edit);
        };
        let Some(file) = last.any_file() else {
            let fault = Fault::error(
                "no-device-file",
                format!(
                    "The gres.conf line for {label} has no File= and AutoDetect is not set, so \
                     slurmd drops these GPUs and reports 0 of {count}."
                ),
            )
            .at(last.name)
            .slurm_says(none_of);
            return match (
                guess.filter(|_| {
                    own.len() == 1 && last.count.is_none_or(|_| last.amount() == count)
                }),
                last.name,
            ) {
                (Some(files), Some(name)) => fault
                    .fix(format!("Add File={files}, or set AutoDetect=nvml."))
                    .shared_edit(name, Edit::extend(last.statement, &format!("File={files}"))),
                _ => fault.fix(format!("Add the GPUs' {by_hand}, or set AutoDetect=nvml.")),
            };
        };
        let listed = amount(own);
        let fault = Fault::error(
            "count",
            format!(
                "slurm.conf has {label}, but gres.conf lists only {listed} of the {count}, so the \
                 node is refused."
            ),
        )
        .at(file)
        .related(self.group.gres)
        .slurm_says(format!("{COUNT_TOO_LOW} ({listed} < {count})"));
        let lowered = self.label(&Wanted {
            count: listed,
            kind: each.kind.clone(),
        });
        let all_files: Vec<String> = self
            .records
            .iter()
            .flat_map(|record| record.device_files().to_vec())
            .collect();
        let added = resized(
            &all_files,
            all_files.len() as u64 + (count - listed).min(u64::from(u32::MAX)),
        )
        .map(|files| paths(&files).split_off(all_files.len()));
        match added.filter(|_| last.file.is_some()) {
            Some(added) => {
                let files = hostlist::compress(last.device_files().iter().chain(&added));
                let fault = fault
                    .fix(format!(
                        "Write File={files} if those devices exist; otherwise write {lowered} in \
                         slurm.conf."
                    ))
                    .set(file, &files);
                last.count.into_iter().fold(fault, |fault, written| {
                    fault.set(written, &(last.amount() + count - listed).to_string())
                })
            }
            None => fault.fix(format!(
                "List the missing devices, or write {lowered} in slurm.conf."
            )),
        }
    }

    fn surplus(&self, each: &Wanted, own: &[&GresLine<'a>]) -> Fault<'a> {
        let listed = amount(own);
        let raised = self.label(&Wanted {
            count: listed,
            kind: each.kind.clone(),
        });
        let fault = Fault::warning(
            "count",
            format!(
                "gres.conf lists {raised}, but slurm.conf has {}, so slurmd ignores the last {}.",
                self.label(each),
                listed - each.count
            ),
        )
        .at(self.group.gres)
        .related(
            own.last()
                .and_then(|record| record.any_file().or(record.name)),
        )
        .slurm_says(EXTRA_IGNORED)
        .fix(format!(
            "Write {raised} in slurm.conf, or remove the surplus from gres.conf."
        ));
        let mut files: Vec<String> = own
            .iter()
            .flat_map(|record| record.device_files().to_vec())
            .collect();
        files.sort();
        if files.windows(2).any(|two| two[0] == two[1]) {
            return fault.fix("Remove the device files that gres.conf lists twice.");
        }
        recount(self.group, fault, self.name, each, listed)
    }

    fn unclaimed(&self, record: &GresLine<'a>) -> Fault<'a> {
        let kind = record.kind.map(|kind| kind.value.to_owned());
        let label = self.label(&Wanted {
            kind,
            count: record.amount(),
        });
        Fault::warning(
            "type-mismatch",
            format!(
                "gres.conf describes {label}, which Gres={} does not have, so slurmd ignores the \
                 line.",
                write_gres(self.name, &self.wanted)
            ),
        )
        .at(record.kind.or(record.name))
        .related(self.group.gres)
        .slurm_says(EXTRA_IGNORED)
        .fix(format!(
            "Add {label} to Gres=, or limit the line to other nodes with NodeName=."
        ))
    }

    fn type_dropped(&self) -> Option<Fault<'a>> {
        let [Wanted { kind: None, count }] = self.wanted[..] else {
            return None;
        };
        let kind = self.records.first()?.kind.filter(|_| self.name == "gpu")?;
        Some(
            Fault::advice(
                "type-dropped",
                format!(
                    "Gres= has no type, so Slurm drops gres.conf's Type={}. The {} work, but jobs \
                     cannot ask for the type.",
                    kind.value,
                    gpus(count)
                ),
            )
            .at(self.group.gres)
            .related(kind)
            .fix(format!(
                "Put the type in slurm.conf too, as in Gres=gpu:{}:{count}.",
                kind.value
            )),
        )
    }
}

/// Takes the unclaimed lines that most likely describe the wanted type: those of the same model,
/// else those of the first type left.
fn take_stand_ins<'a, 'g>(
    unclaimed: &mut Vec<&'g GresLine<'a>>,
    each: &Wanted,
) -> Option<Vec<&'g GresLine<'a>>> {
    let kind_of = |record: &GresLine<'a>| record.kind.map(|kind| kind.value);
    let family = |kind: &str| GpuModel::from_spelling(kind).family();
    let alike = unclaimed
        .iter()
        .find(|record| kind_of(record).map(family) == each.kind.as_deref().map(family));
    let kind = kind_of(alike.or(unclaimed.first())?);
    let mut left = each.count;
    let taken = unclaimed.extract_if(.., |record| {
        let takes = kind_of(record) == kind && (left > 0 || kind.is_some());
        left = left.saturating_sub(if takes { record.amount() } else { 0 });
        takes
    });
    Some(taken.collect())
}
