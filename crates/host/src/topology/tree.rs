//! TOML, JSON and YAML as one kind of tree in which every value knows its line.

use std::fmt;
use std::path::Path;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{TopologyError, TopologyFinding};
use crate::input::{self, Limit};

/// A parser takes up to 160 bytes for each of these signs. A topology of 250,000 nodes has half as many.
const STRUCTURE: &[u8] = b",=[{.\n";
const MOST_STRUCTURE: usize = 8_000_000;
/// Far deeper than any key that is read.
const DEEPEST: usize = 16;
/// The TOML parser's own limit, which its errors do not name.
const DEEPEST_TOML: usize = 80;

#[derive(Debug)]
pub(super) struct Value {
    pub line: usize,
    pub kind: Kind,
}

impl Value {
    pub fn shift_lines(&mut self, by: usize) {
        self.line += by;
        match &mut self.kind {
            Kind::List(items) => items.iter_mut().for_each(|it| it.shift_lines(by)),
            Kind::Table(pairs) => pairs.iter_mut().for_each(|(_, it)| it.shift_lines(by)),
            _ => {}
        }
    }
}

#[derive(Debug)]
pub(super) enum Kind {
    Null,
    Flag(bool),
    Number(f64),
    Text(String),
    List(Vec<Value>),
    Table(Vec<(String, Value)>),
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Toml,
    Json,
    Yaml,
}

/// A line and what is wrong there.
type Parsed<T> = Result<T, (usize, String)>;

/// Reads a file as JSON if its name or its opening brace says so, and else in the other syntax.
pub(super) fn read(path: &Path, other: Syntax) -> Result<(Value, Syntax), TopologyError> {
    let bytes = input::read(path, Limit::TOPOLOGY).map_err(|source| TopologyError::Unreadable {
        path: path.to_owned(),
        source,
    })?;
    let named_json = (path.extension()).is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let syntax = if named_json { Syntax::Json } else { other };
    parse(&bytes, syntax)
        .map_err(|(line, message)| TopologyError::Syntax(TopologyFinding::new(path, line, message)))
}

fn parse(bytes: &[u8], mut syntax: Syntax) -> Parsed<(Value, Syntax)> {
    if let Some(line) = input::line_not_utf8(bytes) {
        return Err((line, "this is not UTF-8; save the file as UTF-8".to_owned()));
    }
    if bytes.iter().filter(|byte| STRUCTURE.contains(byte)).count() > MOST_STRUCTURE {
        return Err((
            1,
            format!(
                "the file has over {MOST_STRUCTURE} values and lines, which no topology \
                 needs; check that it is the right one"
            ),
        ));
    }
    let text = input::decode(bytes);
    // A pipe or an export from DPS need not have a name that ends in `.json`.
    if text.trim_start().starts_with('{') {
        syntax = Syntax::Json;
    }
    Ok((TreeParser::new(&text).parse(syntax)?, syntax))
}

fn too_deep(levels: usize) -> String {
    format!("this is nested more than {levels} levels deep; flatten it")
}

struct TreeParser<'a> {
    text: &'a str,
    newlines: Vec<usize>,
}

impl<'a> TreeParser<'a> {
    fn new(text: &'a str) -> TreeParser<'a> {
        let newlines = text.match_indices('\n').map(|(at, _)| at).collect();
        TreeParser { text, newlines }
    }

    fn line(&self, offset: usize) -> usize {
        self.newlines.partition_point(|at| *at < offset) + 1
    }

    fn parse(&self, syntax: Syntax) -> Parsed<Value> {
        match syntax {
            Syntax::Toml => {
                let table = DeTable::parse(self.text).map_err(|error| {
                    let line = self.line(error.span().map_or(0, |span| span.start));
                    if error.message().contains("recursion") {
                        return (line, too_deep(DEEPEST_TOML));
                    }
                    let text = self.text.lines().nth(line - 1).unwrap_or_default();
                    let text = text.trim().replace(char::is_control, " ");
                    let message = format!("not TOML: {} in `{text:.80}`", error.message());
                    (line, message)
                })?;
                let kind = self.toml_table(table.get_ref());
                Ok(Value { line: 1, kind })
            }
            Syntax::Json => match serde_json::from_str(self.text) {
                Ok(raw) => self.json(raw, 0),
                Err(error) => Err((error.line(), format!("not JSON: {error}"))),
            },
            Syntax::Yaml => yaml(self.text),
        }
    }

    fn toml_table(&self, table: &DeTable) -> Kind {
        let pairs = table.iter();
        let pairs = pairs.map(|(key, value)| (key.get_ref().to_string(), self.toml(value)));
        Kind::Table(pairs.collect())
    }

    fn toml(&self, value: &Spanned<DeValue>) -> Value {
        let kind = match value.get_ref() {
            DeValue::String(text) => Kind::Text(text.to_string()),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or(Kind::Other, |number| Kind::Number(number as f64)),
            DeValue::Float(number) => number.as_str().parse().map_or(Kind::Other, Kind::Number),
            DeValue::Boolean(flag) => Kind::Flag(*flag),
            DeValue::Datetime(_) => Kind::Other,
            DeValue::Array(items) => Kind::List(items.iter().map(|item| self.toml(item)).collect()),
            DeValue::Table(table) => self.toml_table(table),
        };
        let line = self.line(value.span().start);
        Value { line, kind }
    }

    fn json(&self, raw: &'a RawValue, depth: usize) -> Parsed<Value> {
        // A raw value is a slice of the text, so its address gives its place.
        let text = raw.get();
        let line = self.line(text.as_ptr().addr() - self.text.as_ptr().addr());
        let bad = |error: serde_json::Error| (line, format!("not JSON: {error} of this value"));
        let kind = match text.as_bytes().first() {
            _ if depth > DEEPEST => Kind::Other,
            Some(b'{') => {
                let mut parser = serde_json::Deserializer::from_str(text);
                let pairs = parser.deserialize_map(Pairs).map_err(bad)?.into_iter();
                let pairs = pairs.map(|(key, raw)| Ok((key, self.json(raw, depth + 1)?)));
                Kind::Table(pairs.collect::<Parsed<_>>()?)
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(bad)?;
                let items = items.into_iter().map(|raw| self.json(raw, depth + 1));
                Kind::List(items.collect::<Parsed<_>>()?)
            }
            Some(b'"') => Kind::Text(serde_json::from_str(text).map_err(bad)?),
            Some(b'n') => Kind::Null,
            Some(b't' | b'f') => Kind::Flag(text == "true"),
            _ => text.parse().map_or(Kind::Other, Kind::Number),
        };
        Ok(Value { line, kind })
    }
}

/// Keeps repeated keys, which a map would silently drop.
struct Pairs;

impl<'a> Visitor<'a> for Pairs {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// Gives the items of all of a stream's documents as one list.
#[cfg(feature = "yaml")]
fn yaml(text: &str) -> Parsed<Value> {
    use saphyr::{LoadableYamlNode, MarkedYaml, Scalar, YamlData};

    fn convert(node: &MarkedYaml, depth: usize) -> Value {
        let line = node.span.start.line();
        let kind = match &node.data {
            _ if depth > DEEPEST => Kind::Other,
            YamlData::Value(Scalar::Null) => Kind::Null,
            YamlData::Value(Scalar::Boolean(flag)) => Kind::Flag(*flag),
            YamlData::Value(Scalar::Integer(number)) => Kind::Number(*number as f64),
            YamlData::Value(Scalar::FloatingPoint(number)) => Kind::Number(number.0),
            YamlData::Value(Scalar::String(text)) => Kind::Text(text.to_string()),
            YamlData::Sequence(items) => {
                Kind::List(items.iter().map(|item| convert(item, depth + 1)).collect())
            }
            YamlData::Mapping(pairs) => {
                let pairs = pairs.iter().map(|(key, value)| {
                    let name = key.data.as_str().unwrap_or_default();
                    (name.to_owned(), convert(value, depth + 1))
                });
                Kind::Table(pairs.collect())
            }
            _ => Kind::Other,
        };
        Value { line, kind }
    }

    check_yaml_depth(text)?;
    let documents = MarkedYaml::load_from_str(text)
        .map_err(|error| (error.marker().line(), format!("not YAML: {}", error.info())))?;
    let items = (documents.iter()).flat_map(|document| match convert(document, 0) {
        Value {
            kind: Kind::List(items),
            ..
        } => items,
        single => vec![single],
    });
    let kind = Kind::List(items.filter(|v| !matches!(v.kind, Kind::Null)).collect());
    Ok(Value { line: 1, kind })
}

/// The loader recurses without a bound of its own.
#[cfg(feature = "yaml")]
fn check_yaml_depth(text: &str) -> Parsed<()> {
    use saphyr_parser::{Event, Parser};

    const DEEPEST_YAML: usize = 64;
    let mut depth = 0;
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        match event {
            Event::SequenceStart(..) | Event::MappingStart(..) => depth += 1,
            Event::SequenceEnd | Event::MappingEnd => depth -= 1,
            _ => {}
        }
        if depth > DEEPEST_YAML {
            return Err((span.start.line(), too_deep(DEEPEST_YAML)));
        }
    }
    Ok(())
}

#[cfg(not(feature = "yaml"))]
fn yaml(_: &str) -> Parsed<Value> {
    Err((1, "this program reads no YAML; use JSON".to_owned()))
}
