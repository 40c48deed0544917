//! Prometheus's text format.

use std::fmt::{Display, Write};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Labels as they stand between the braces. Written once, they serve many samples.
#[derive(Clone, Default)]
pub struct Labels(String);

impl Labels {
    pub const NONE: Labels = Labels(String::new());

    pub fn of(name: &str, value: &str) -> Labels {
        Labels::NONE.and(name, value)
    }

    pub fn and(&self, name: &str, value: &str) -> Labels {
        let mut text = String::with_capacity(self.0.len() + name.len() + value.len() + 4);
        let comma = if self.0.is_empty() { "" } else { "," };
        text.extend([&self.0, comma, name, "=\""]);
        for character in value.chars() {
            match character {
                '\n' => text.push_str("\\n"),
                '"' | '\\' => text.extend(['\\', character]),
                _ => text.push(character),
            }
        }
        text.push('"');
        Labels(text)
    }
}

#[derive(Default)]
pub struct Page(pub String);

// Writing to a `String` cannot fail.
impl Page {
    pub fn declare(&mut self, name: &str, kind: &str, help: &str) {
        writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}").ok();
    }

    pub fn sample(&mut self, name: &str, labels: &Labels, value: impl Display) {
        match labels.0.as_str() {
            "" => self.0.push_str(name),
            labels => self.0.extend([name, "{", labels, "}"]),
        }
        writeln!(self.0, " {value}").ok();
    }

    /// A gauge with one series for each item.
    pub fn gauges<L: std::borrow::Borrow<Labels>>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (L, impl Display)>,
    ) {
        self.declare(name, "gauge", help);
        for (labels, value) in series {
            self.sample(name, labels.borrow(), value);
        }
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.gauges(name, help, [(Labels::NONE, value)]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_s_text_cannot_leave_its_quotes() {
        let mut page = Page::default();
        let labels = Labels::of("a", "x\"} 1\nup{b=\"\\").and("c", "é");
        page.sample("m", &labels, 2.5);
        assert_eq!(page.0, "m{a=\"x\\\"} 1\\nup{b=\\\"\\\\\",c=\"é\"} 2.5\n");
    }
}
