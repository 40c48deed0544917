//! Keeps the first hundred of a file's faults or warnings, and counts the rest.

use super::TopologyFinding;

const MOST: usize = 100;
const LONGEST_MESSAGE: usize = 1000;

#[derive(Default)]
pub(super) struct Findings {
    kept: Vec<TopologyFinding>,
    dropped: usize,
}

impl Findings {
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    pub fn has(&self, message: &str) -> bool {
        self.kept.iter().any(|it| it.message == message)
    }

    pub fn add(&mut self, mut finding: TopologyFinding) {
        if let Some((end, _)) = finding.message.char_indices().nth(LONGEST_MESSAGE) {
            finding.message.replace_range(end.., "...");
        }
        let after = |it: &TopologyFinding| (&it.file, it.line) <= (&finding.file, finding.line);
        self.kept.insert(self.kept.partition_point(after), finding);
        // One more is kept, to stand for the rest.
        if self.kept.len() > MOST + 1 {
            self.kept.pop();
            self.dropped += 1;
        }
    }

    pub fn append(&mut self, other: Findings) {
        self.dropped += other.dropped;
        other.kept.into_iter().for_each(|it| self.add(it));
    }

    /// In the order of their lines.
    pub fn into_list(mut self) -> Vec<TopologyFinding> {
        if let (1.., Some(last)) = (self.dropped, self.kept.last_mut()) {
            last.message = format!(
                "and {} more, from this line on; mend those above, and check again",
                self.dropped + 1
            );
        }
        self.kept
    }
}
