//! The line syntax that slurm.conf and gres.conf share: comments, continuations and `Key=value`.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

/// A file's whole text.
#[derive(Debug, PartialEq, Eq)]
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

/// One logical line: continuations joined, comments and escapes removed.
#[derive(Clone, Debug)]
pub struct Statement {
    pub file: Arc<SourceFile>,
    /// The number of its first line.
    pub line: usize,
    /// Its whole lines in the file, with the last line break.
    pub source: Range<usize>,
    pub text: String,
    /// Where pieces after the first start, in `text` and in the file.
    pieces: Vec<(usize, usize)>,
}

/// One `Key=value`.
#[derive(Clone, Copy, Debug)]
pub struct Pair<'a> {
    pub statement: &'a Statement,
    pub key: &'a str,
    pub value: &'a str,
    start: usize,
    value_start: usize,
    end: usize,
}

/// Cuts a file into statements. Blank ones are left out.
pub fn statements(file: &Arc<SourceFile>) -> impl Iterator<Item = Statement> {
    let mut open: Option<Statement> = None;
    let mut offset = 0;
    let lines = file.text.split_inclusive('\n').enumerate();
    lines.filter_map(move |(index, line)| {
        let mut statement = open.take().unwrap_or_else(|| Statement {
            file: Arc::clone(file),
            line: index + 1,
            source: offset..offset,
            text: String::new(),
            pieces: Vec::new(),
        });
        let continues = statement.append(line, offset);
        offset += line.len();
        statement.source.end = offset;
        if continues && offset < file.text.len() {
            open = Some(statement);
            return None;
        }
        Some(statement).filter(|it| !it.text.trim_ascii().is_empty())
    })
}

fn is_space(c: char) -> bool {
    c.is_ascii_whitespace()
}

impl Statement {
    /// Adds a physical line, and says whether it asks for the next.
    fn append(&mut self, mut line: &str, mut offset: usize) -> bool {
        let mut escaped = 0;
        loop {
            if offset > self.source.start {
                self.pieces.push((self.text.len(), offset));
            }
            let mut unescaped = line.bytes().skip(escaped);
            let special = unescaped.position(|c| c == b'#' || c == b'\\');
            let (plain, rest) = line.split_at(special.map_or(line.len(), |at| at + escaped));
            let Some(rest) = rest.strip_prefix('\\') else {
                self.text += plain.trim_ascii_end();
                return false;
            };
            self.text += plain;
            let after = rest.trim_ascii_start();
            if after.is_empty() || (after.starts_with('#') && after.len() < rest.len()) {
                return true;
            }
            (line, offset, escaped) = (rest, offset + plain.len() + 1, 1);
        }
    }

    /// The pairs, up to the first text that is none.
    pub fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        std::iter::successors(self.pair_at(0), |pair| self.pair_at(pair.end))
    }

    /// The last pair with this key, which is the one that Slurm keeps.
    pub fn get(&self, key: &str) -> Option<Pair<'_>> {
        self.pairs().filter(|pair| pair.is(key)).last()
    }

    /// Where the text that is no `Key=value` starts, if there is any.
    pub fn leftover(&self) -> Option<usize> {
        let end = self.pairs().last().map_or(0, |pair| pair.end);
        let rest = self.text[end..].trim_ascii_start();
        if rest.is_empty() {
            return None;
        }
        Some(self.offset_of(rest))
    }

    /// Where a tail of `text` starts.
    fn offset_of(&self, tail: &str) -> usize {
        self.text.len() - tail.len()
    }

    fn pair_at(&self, from: usize) -> Option<Pair<'_>> {
        let rest = self.text[from..].trim_ascii_start();
        let after =
            rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.');
        let key = &rest[..rest.len() - after.len()];
        let after = after.trim_ascii_start();
        let after = after.strip_prefix(['+', '-', '*', '/']).unwrap_or(after);
        let written = after.strip_prefix('=')?.trim_ascii_start();
        if key.is_empty() || written.is_empty() {
            return None;
        }
        let quoted = written
            .strip_prefix('"')
            .and_then(|opened| opened.split_once('"'))
            .filter(|(_, after)| after.is_empty() || after.starts_with(is_space));
        let (value, quotes) = match quoted {
            Some((value, _)) => (value, 1),
            None => (written.split(is_space).next()?, 0),
        };
        let value_start = self.offset_of(written) + quotes;
        Some(Pair {
            statement: self,
            key,
            value,
            start: self.offset_of(rest),
            value_start,
            end: value_start + value.len() + quotes,
        })
    }

    /// The place in the file of a byte of `text`.
    fn source_offset(&self, offset: usize) -> usize {
        let piece = self.pieces.iter().rfind(|(start, _)| *start <= offset);
        let (start, source) = piece.copied().unwrap_or((0, self.source.start));
        source + offset - start
    }

    /// The bytes in the file of a part of `text`.
    pub fn source_range(&self, part: Range<usize>) -> Range<usize> {
        let start = self.source_offset(part.start);
        if part.is_empty() {
            return start..start;
        }
        start..self.source_offset(part.end - 1) + 1
    }

    /// The number and text of the physical line that holds a byte of `text`.
    pub fn physical_line(&self, offset: usize) -> (usize, &str) {
        let offset = self.source_offset(offset);
        let before = &self.file.text[self.source.start..offset];
        let number = self.line + before.matches('\n').count();
        let mut lines = self.file.text[self.source.clone()].lines();
        (number, lines.nth(number - self.line).unwrap_or_default())
    }
}

impl Pair<'_> {
    pub fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    /// The names in the value; none if it is no hostlist.
    pub fn hosts(&self) -> Vec<String> {
        libpower::hostlist::expand(self.value).unwrap_or_default()
    }

    /// Where the whole pair lies in the statement's text.
    pub fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    /// Where the value, without quotes, lies in the statement's text.
    pub fn value_span(&self) -> Range<usize> {
        self.value_start..self.value_start + self.value.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Vec<Statement> {
        statements(&Arc::new(SourceFile {
            path: "f".into(),
            text: text.to_owned(),
        }))
        .collect()
    }

    #[test]
    fn continuations_comments_quotes_and_escapes_keep_their_places() {
        let text = "# top\r\nA = 1 \\ # note\r\n  B=\"x y\" C=a\\#b,\\\r\nc # end\r\nD=\"\" junk";
        let parsed = parse(text);
        let values: Vec<_> = parsed[0].pairs().map(|pair| pair.value).collect();
        assert_eq!(values, ["1", "x y", "a#b,c"]);
        let b = parsed[0].get("b").unwrap();
        assert_eq!(&text[parsed[0].source_range(b.span())], "B=\"x y\"");
        assert_eq!(parsed[0].physical_line(b.span().start).0, 3);
        assert_eq!((parsed[1].line, parsed[1].leftover()), (5, Some(5)));
    }

    #[test]
    fn a_comment_line_ends_a_continuation() {
        assert_eq!(parse("A=1 \\\n# gone \\\nB=2\n").len(), 2);
        assert_eq!(parse("A=1\\\\\nB=2\n").len(), 2);
    }
}
