//! A place in a type's JSON, and the smallest value that the type takes there.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::probe::{self, Finding, Step, Wish};

/// Only a type that contains itself with no way out goes deeper.
const DEEPEST: usize = 64;
/// Between them they suit plain text, job names, amounts and lengths of time.
const TEXTS: [&str; 2] = ["1", "1s"];

#[derive(Debug, thiserror::Error)]
#[error("cannot describe {place}: {why}")]
pub struct Undescribable {
    place: String,
    why: String,
}

pub type Described<T> = Result<T, Undescribable>;

#[derive(Clone)]
pub struct Place {
    root: &'static str,
    probe: fn(&[Step], Option<&str>) -> Option<Finding>,
    round_trip: fn(&[u8]) -> serde_json::Result<Vec<u8>>,
    steps: Vec<Step>,
}

/// The words that one of serde's messages puts in backticks.
pub fn quoted_words(message: &str) -> impl Iterator<Item = &str> {
    message.split('`').skip(1).step_by(2)
}

pub fn missing_field(message: &str) -> Option<&str> {
    quoted_words(message.strip_prefix("missing field")?).next()
}

impl Place {
    pub fn root<T: Serialize + DeserializeOwned>() -> Place {
        Place {
            root: std::any::type_name::<T>(),
            probe: probe::run::<T>,
            round_trip: |json| serde_json::to_vec(&serde_json::from_slice::<T>(json)?),
            steps: Vec::new(),
        }
    }

    pub fn then(&self, step: Step) -> Place {
        let mut inner = self.clone();
        inner.steps.push(step);
        inner
    }

    fn outer(&self) -> Option<(Place, Step)> {
        let mut outer = self.clone();
        let step = outer.steps.pop()?;
        Some((outer, step))
    }

    pub fn give_up<T>(&self, why: impl fmt::Display) -> Described<T> {
        Err(Undescribable {
            place: format!("{} at {:?}", self.root, self.steps),
            why: why.to_string(),
        })
    }

    pub fn wish(&self) -> Described<Wish> {
        match (self.probe)(&self.steps, None) {
            _ if self.steps.len() > DEEPEST => self.give_up("it has no end"),
            Some(Finding::Wish(wish)) => Ok(wish),
            _ => self.give_up("it asks for nothing that JSON has"),
        }
    }

    /// Why the type refuses this value here, if it does.
    pub fn objection(&self, value: &Value) -> Option<String> {
        match self.outer() {
            // These are no values of their own, so what is around them judges.
            Some((outer, Step::Some)) => outer.objection(value),
            Some((outer, Step::Variant(name))) => outer.objection(&json!({ name: value })),
            _ => match (self.probe)(&self.steps, Some(&value.to_string())) {
                Some(Finding::Verdict(verdict)) => verdict.err().map(|error| error.to_string()),
                _ => Some("the place cannot be reached".to_owned()),
            },
        }
    }

    /// A tuple's items.
    pub fn items(&self, length: usize) -> Described<Vec<Place>> {
        let (mut items, mut before) = (Vec::new(), Vec::new());
        for _ in 0..length {
            let item = self.then(Step::Item(before.clone()));
            before.push(item.sample()?.to_string());
            items.push(item);
        }
        Ok(items)
    }

    /// A map's values.
    pub fn entry(&self) -> Described<Place> {
        let key = self.then(Step::Key);
        if let Wish::Anything(_) = key.wish()? {
            return self.give_up("#[serde(flatten)] hides its fields; nest the struct instead");
        }
        Ok(self.then(Step::Entry(key.sample()?.to_string())))
    }

    /// A struct with only the fields that it cannot do without.
    pub fn required_fields(
        &self,
        fields: &'static [&'static str],
    ) -> Described<Map<String, Value>> {
        let mut object = Map::new();
        while let Some(objection) = self.objection(&object.clone().into()) {
            let missing = missing_field(&objection).filter(|name| !object.contains_key(*name));
            let Some(field) = fields.iter().find(|field| Some(**field) == missing) else {
                return self.give_up(objection);
            };
            object.insert((*field).to_owned(), self.then(Step::Field(field)).sample()?);
        }
        Ok(object)
    }

    pub fn sample(&self) -> Described<Value> {
        Ok(match self.wish()? {
            Wish::Nothing | Wish::Option | Wish::UnitVariant => Value::Null,
            Wish::Flag => json!(false),
            Wish::Integer { .. } | Wish::Number => json!(1),
            Wish::List => json!([]),
            Wish::Map => json!({}),
            Wish::Tuple(length) => {
                let items = self.items(length)?;
                items.iter().map(Place::sample).collect::<Described<_>>()?
            }
            Wish::Struct(_, fields) => self.required_fields(fields)?.into(),
            Wish::Enum(_, &[first, ..]) => match self.then(Step::Variant(first)) {
                variant if matches!(variant.wish()?, Wish::UnitVariant) => json!(first),
                variant => json!({ first: variant.sample()? }),
            },
            Wish::Enum(_, []) => return self.give_up("it has no variants"),
            Wish::Text | Wish::Anything(_) => {
                let texts = TEXTS.map(Value::from).into_iter();
                let mut candidates = texts.chain(super::tagged::sample(self));
                match candidates.find(|value| self.objection(value).is_none()) {
                    Some(value) => value,
                    None => return self.give_up("it takes none of the sample texts"),
                }
            }
        })
    }

    /// What the type writes here after it has read `value`. That shows the fields that it did not need.
    pub fn echo(&self, value: Value) -> Described<Value> {
        let Some((outer, step)) = self.outer() else {
            let written = (self.round_trip)(value.to_string().as_bytes());
            let written = written.and_then(|json| serde_json::from_slice(&json));
            return written.or_else(|error| self.give_up(error));
        };
        let mut around = match step {
            Step::Some => return outer.echo(value),
            Step::Field(_) | Step::Item(_) => outer.sample()?,
            _ => json!({}),
        };
        let key = match step {
            Step::Field(name) | Step::Variant(name) => name.to_owned(),
            Step::Entry(key) => key.trim_matches('"').to_owned(),
            Step::Item(before) => {
                match around.get_mut(before.len()) {
                    Some(item) => *item = value,
                    None => around = json!([value]),
                }
                return Ok(outer.echo(around)?[before.len()].take());
            }
            Step::Some | Step::Key => return self.give_up("a key must be text or a number"),
        };
        around[&key] = value;
        Ok(outer.echo(around)?[&key].take())
    }
}
