//! JSON Schemas from the types themselves, so that they cannot differ from what is read and written.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::place::{Described, Place};
use super::probe::{Step, Wish};
use super::tagged;

/// The named schemas that have been met.
#[derive(Default)]
pub struct Schemas {
    pub by_name: Map<String, Value>,
    /// By the Rust type's path.
    names: BTreeMap<&'static str, String>,
}

impl Schemas {
    pub fn of<T: Serialize + DeserializeOwned>(&mut self) -> Described<Value> {
        self.at(&Place::root::<T>())
    }

    fn at(&mut self, place: &Place) -> Described<Value> {
        Ok(match place.wish()? {
            Wish::Nothing | Wish::UnitVariant => json!({ "type": "null" }),
            Wish::Flag => json!({ "type": "boolean" }),
            Wish::Integer { min, max } => integer(min, max),
            Wish::Number => json!({ "type": "number" }),
            Wish::Text => with_advice(json!({ "type": "string" }), place),
            Wish::Option => or_null(self.at(&place.then(Step::Some))?),
            Wish::List => {
                json!({ "type": "array", "items": self.at(&place.then(Step::Item(Vec::new())))? })
            }
            Wish::Tuple(length) => {
                let items = place.items(length)?;
                let items: Described<Vec<_>> = items.iter().map(|item| self.at(item)).collect();
                json!({ "type": "array", "prefixItems": items?, "minItems": length, "maxItems": length })
            }
            Wish::Map => {
                json!({ "type": "object", "additionalProperties": self.at(&place.entry()?)? })
            }
            Wish::Struct(None, fields) => self.object(place, fields)?,
            Wish::Struct(Some(path), fields) => self.named(path, |it| it.object(place, fields))?,
            Wish::Enum(path, variants) => self.named(path, |it| it.choice(place, variants))?,
            Wish::Anything(path) => {
                self.named(path, |_| Ok(with_advice(tagged::schema(place)?, place)))?
            }
        })
    }

    /// A reference to a type's schema, which is made once. A generic type has no one schema, and stays in place.
    fn named(
        &mut self,
        path: &'static str,
        describe: impl FnOnce(&mut Schemas) -> Described<Value>,
    ) -> Described<Value> {
        if path.contains('<') {
            return describe(self);
        }
        if !self.names.contains_key(path) {
            let name = self.free_name(path);
            self.names.insert(path, name.clone());
            let schema = describe(self)?;
            self.by_name.insert(name, schema);
        }
        Ok(json!({ "$ref": format!("#/components/schemas/{}", self.names[path]) }))
    }

    /// The type's name, behind as many of its modules as it takes to be the only one.
    fn free_name(&self, path: &str) -> String {
        let mut parts = path.rsplit("::");
        let mut name = parts.next().unwrap_or_default().to_owned();
        while self.names.values().any(|taken| *taken == name) {
            name = format!("{}.{name}", parts.next().unwrap_or("_"));
        }
        name
    }

    fn object(&mut self, place: &Place, fields: &'static [&'static str]) -> Described<Value> {
        let mut properties = Map::new();
        for field in fields {
            let schema = self.at(&place.then(Step::Field(field)))?;
            properties.insert((*field).to_owned(), schema);
        }
        let mut required = place.required_fields(fields)?;
        let mut schema = json!({
            "type": "object",
            "properties": properties,
            "required": Vec::from_iter(required.keys()),
        });
        required.insert("?".to_owned(), Value::Null);
        if place.objection(&required.into()).is_some() {
            schema["additionalProperties"] = json!(false);
        }
        Ok(schema)
    }

    /// A variant is its name, or an object with its content under its name.
    fn choice(&mut self, place: &Place, variants: &'static [&'static str]) -> Described<Value> {
        let (mut words, mut choices) = (Vec::new(), Vec::new());
        for &name in variants {
            let variant = place.then(Step::Variant(name));
            match variant.wish()? {
                Wish::UnitVariant => words.push(name),
                _ => choices.push(json!({
                    "type": "object",
                    "properties": { name: self.at(&variant)? },
                    "required": [name],
                    "additionalProperties": false,
                })),
            }
        }
        let word = json!({ "type": "string", "enum": words });
        if choices.is_empty() {
            return Ok(word);
        }
        choices.extend((!words.is_empty()).then_some(word));
        Ok(json!({ "oneOf": choices }))
    }
}

/// Bounds beyond 2^53 are left out, since many readers of JSON would round them.
fn integer(min: i64, max: u64) -> Value {
    let mut schema = json!({ "type": "integer" });
    if min > i64::MIN {
        schema["minimum"] = min.into();
    }
    if max <= u32::MAX.into() {
        schema["maximum"] = max.into();
    }
    schema
}

fn or_null(mut schema: Value) -> Value {
    match schema["type"].as_str().filter(|kind| *kind != "null") {
        Some(kind) if schema.get("enum").is_none() => {
            schema["type"] = json!([kind, "null"]);
            schema
        }
        _ => json!({ "anyOf": [schema, { "type": "null" }] }),
    }
}

/// A type that parses its text says how to write it when it refuses one.
fn with_advice(mut schema: Value, place: &Place) -> Value {
    let objection = place.objection(&json!("?")).unwrap_or_default();
    if let Some((_, advice)) = objection.split_once("; write ") {
        let advice = advice.split(" at line ").next().unwrap_or(advice);
        schema["description"] = json!(format!("Write {advice}."));
    }
    schema
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use libpower::job::JobName;
    use libpower::units::Amount;
    use serde::Deserialize;

    use super::*;

    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Tree {
        job: JobName,
        #[serde(default)]
        children: Vec<Tree>,
        cap: Option<Amount>,
        marks: BTreeMap<u8, (bool, Mark)>,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Mark {
        Plain,
        Rich {
            names: Vec<String>,
            size: Option<u32>,
        },
    }

    #[test]
    fn schemas_follow_what_serde_reads_and_writes() {
        let mut schemas = Schemas::default();
        let tree = json!({ "$ref": "#/components/schemas/Tree" });
        assert_eq!(schemas.of::<Tree>().unwrap(), tree);
        let named = Value::from(schemas.by_name);
        assert_eq!(named["Tree"]["required"], json!(["job", "marks"]));
        assert_eq!(named["Tree"]["additionalProperties"], false);
        let fields = &named["Tree"]["properties"];
        assert_eq!(fields["children"]["items"], tree);
        assert_eq!(
            fields["job"]["description"],
            "Write 123, an array task as 123_4, or a heterogeneous part as 123+1."
        );
        assert_eq!(
            fields["marks"]["additionalProperties"]["prefixItems"],
            json!([{ "type": "boolean" }, { "$ref": "#/components/schemas/Mark" }])
        );
        assert_eq!(named["Amount"]["type"], json!(["string", "number"]));
        assert_eq!(
            named["Mark"]["oneOf"][1],
            json!({
                "type": "object",
                "properties": {
                    "kind": { "const": "Rich" },
                    "names": { "type": "array", "items": { "type": "string" } },
                    "size": { "type": ["integer", "null"] },
                },
                "required": ["kind", "names"],
            })
        );
    }

    #[test]
    fn a_type_that_hides_its_fields_is_an_error() {
        #[derive(Serialize, Deserialize)]
        struct Flat {
            #[serde(flatten)]
            tree: Tree,
        }
        #[derive(Serialize, Deserialize)]
        #[serde(untagged)]
        enum Untagged {
            Text(String),
            Tree(Box<Tree>),
        }
        #[derive(Serialize, Deserialize)]
        #[serde(tag = "kind")]
        enum Deep {
            Some { tree: Option<Box<Tree>> },
        }
        assert!(Schemas::default().of::<Flat>().is_err());
        assert!(Schemas::default().of::<Deep>().is_err());
        assert!(Schemas::default().of::<Untagged>().is_err());
    }
}
