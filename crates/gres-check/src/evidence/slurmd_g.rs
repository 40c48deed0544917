//! The output of `slurmd -G`.

use slurm::conf::settings::{MAX_DEVICES, paths};
use slurm::detected::Device;
use slurm::device_order::merge::link_position;
use slurm::gres::{Wanted, count_types};
use slurm::paste;

use super::{EvidenceError, check_whole, no_answer};
use SlurmdError::{BuiltWithoutLibrary, CoresOrLinksDiffer, LibraryUnusable, MigWithoutSlices};

const KEYS: &str = "slurmd Name Type Count Index ID File Cores CoreCnt Links Flags UniqueId rc";

/// A fault that slurmd names, and that no file shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SlurmdError {
    /// It was built without the library that AutoDetect needs.
    BuiltWithoutLibrary,
    /// It was built with it, but cannot load or start it.
    LibraryUnusable,
    MissingFile(String),
    CoresOrLinksDiffer,
    MigWithoutSlices,
    Fatal(String),
}

const PHRASES: [(&str, SlurmdError); 7] = [
    ("weren't able to find that lib", BuiltWithoutLibrary),
    ("isn't enabled during the build", BuiltWithoutLibrary),
    ("cannot find gpu plugin for gpu/", BuiltWithoutLibrary),
    ("lib wasn't found", LibraryUnusable),
    ("Failed to initialize NVML", LibraryUnusable),
    ("mismatching Cores or Links", CoresOrLinksDiffer),
    ("no MIG devices were found", MigWithoutSlices),
];

/// What slurmd makes of a node's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmdListing {
    /// The GPUs that it will report.
    pub(crate) gpus: Vec<Device>,
    /// The GPUs that it detected and will not report.
    pub(crate) ignored: Vec<Device>,
    /// Each distinct `Cores=` of the GPUs.
    pub(crate) cores: Vec<String>,
    pub(crate) errors: Vec<SlurmdError>,
}

impl SlurmdListing {
    pub fn parse(text: &str) -> Result<SlurmdListing, EvidenceError> {
        let lines = paste::lines(text, starts_message);
        let text = lines.join("\n");
        let squeezed = paste::squeezed(&text).replace('\u{2019}', "'");
        let mut listing = SlurmdListing::default();
        listing.read_devices(&text);
        for (phrase, error) in PHRASES {
            if squeezed.contains(&paste::squeezed(phrase)) && !listing.errors.contains(&error) {
                listing.errors.push(error);
            }
        }
        listing.errors.extend(missing_file(&squeezed, &text));
        if listing == SlurmdListing::default()
            && let Some(error) = no_answer(&lines)
        {
            return Err(error);
        }
        if listing.errors.is_empty()
            && let Some((_, why)) = lines.iter().find_map(|line| line.split_once("fatal: "))
        {
            listing.errors = vec![SlurmdError::Fatal(why.trim().to_owned())];
        }
        if listing.errors.is_empty() && listing.ignored.is_empty() {
            check_whole(&lines, |line| line.contains("Name=gpu"))?;
        }
        let lower = squeezed.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| lower.contains(word));
        if listing != SlurmdListing::default()
            || says(&["gres", "gpu/", "gpusystem", "file-lessgpu", "rc="])
        {
            Ok(listing)
        } else if says(&["slurmd", "warning:", "error:"]) {
            Err(EvidenceError::NoAnswer(
                "it says nothing of GPUs".to_owned(),
            ))
        } else {
            Err(EvidenceError::NotSlurmd)
        }
    }

    pub(crate) fn types(&self) -> Vec<Wanted> {
        count_types(self.gpus.iter().map(|gpu| gpu.kind.as_deref()))
    }

    pub(crate) fn detection_fails(&self) -> bool {
        self.errors.contains(&BuiltWithoutLibrary) || self.errors.contains(&LibraryUnusable)
    }

    fn read_devices(&mut self, text: &str) {
        let words: Vec<&str> = text.split_whitespace().collect();
        let mut ignoring = false;
        for (at, word) in words.iter().enumerate() {
            ignoring = (ignoring || word.ends_with("ignored:")) && !word.ends_with("error:");
            let (separator, list) = match *word {
                "GRES[gpu]" if ignoring => (':', &mut self.ignored),
                "Name=gpu" if at > 0 && words[at - 1].ends_with("Gres") => ('=', &mut self.gpus),
                _ => continue,
            };
            let [kind, file, links, count, cores] = ["Type", "File", "Links", "Count", "Cores"]
                .map(|key| field(&words[at + 1..], key, separator));
            let count = count.and_then(|count| count.parse().ok()).unwrap_or(1usize);
            let files = match file {
                Some(files) if count > 1 => paths(files),
                _ => Vec::from_iter(file.map(str::to_owned)),
            };
            for file in files {
                let device = Device {
                    kind: kind.map(str::to_owned),
                    file: Some(file),
                    link_position: links.and_then(link_position),
                    ..Device::default()
                };
                // Debug levels print the same device more than once.
                if list.len() < MAX_DEVICES && !list.contains(&device) {
                    list.push(device);
                }
            }
            if let Some(cores) = cores
                && !self.cores.iter().any(|known| known == cores)
            {
                self.cores.push(cores.to_owned());
            }
        }
    }
}

fn starts_message(line: &str) -> bool {
    let starts = [
        "slurmd-", "[20", "Gres ", "GRES[", "Cores(", "error:", "fatal:", "warning:", "debug",
        "gres/", "gpu/",
    ];
    paste::starts_with_key(line, KEYS) || starts.iter().any(|start| line.starts_with(start))
}

/// A value of the device whose words come first in `words`.
fn field<'t>(words: &[&'t str], key: &str, separator: char) -> Option<&'t str> {
    words
        .iter()
        .take(12)
        .take_while(|word| !word.starts_with("Name=") && !word.starts_with("GRES["))
        .find_map(|word| word.strip_prefix(key)?.strip_prefix(separator))
        .filter(|value| *value != "(null)")
}

fn missing_file(squeezed: &str, text: &str) -> Option<SlurmdError> {
    if let Some((_, rest)) = squeezed.split_once("can'tstatgres.conffile") {
        return Some(SlurmdError::MissingFile(rest.split(':').next()?.to_owned()));
    }
    let (_, rest) = text.rsplit_once("Waiting for gres.conf file")?;
    if rest.contains("now exists") {
        return None;
    }
    let path = rest.split_whitespace().next()?;
    Some(SlurmdError::MissingFile(path.to_owned()))
}
