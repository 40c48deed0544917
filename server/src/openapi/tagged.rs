//! Describes by trial the types that show no structure: `#[serde(tag = ..)]` enums, and scalars of several kinds.

use serde_json::{Value, json};

use super::place::{Described, Place, missing_field, quoted_words};

const TOO_RICH: &str = "a tagged or untagged enum may hold only scalars and lists of them";

/// Values by which JSON's kinds are told apart. Every number is an integer too, so `number` comes first.
fn trials() -> [(&'static str, Value); 6] {
    [
        ("string", json!("1")),
        ("number", json!(1.5)),
        ("integer", json!(1)),
        ("boolean", json!(false)),
        ("array", json!([])),
        ("null", Value::Null),
    ]
}

/// The schema of the scalars and lists that `takes` accepts.
fn by_trial(takes: &dyn Fn(Value) -> bool, depth: usize) -> Option<Value> {
    let taken = trials()
        .into_iter()
        .filter(|(_, value)| takes(value.clone()));
    let mut kinds: Vec<&str> = taken.map(|(kind, _)| kind).collect();
    if kinds.contains(&"number") {
        kinds.retain(|kind| *kind != "integer");
    }
    let mut schema = match kinds[..] {
        [] | ["null"] => return None,
        [kind] => json!({ "type": kind }),
        _ => json!({ "type": kinds }),
    };
    if kinds.contains(&"array") {
        schema["items"] = by_trial(&|item| takes(json!([item])), depth.checked_sub(1)?)?;
    }
    Some(schema)
}

/// A tagged enum's tag, and its variants' names.
fn variants(place: &Place) -> Option<(String, Vec<String>)> {
    let tag = missing_field(&place.objection(&json!({}))?)?.to_owned();
    let unknown = place.objection(&json!({ &tag: "?" }))?;
    let names = quoted_words(unknown.strip_prefix("unknown variant")?).skip(1);
    Some((tag, names.map(str::to_owned).collect()))
}

/// One variant with only the fields that it cannot do without.
fn smallest(place: &Place, tag: &str, variant: &str) -> Option<Value> {
    let mut object = json!({ tag: variant });
    while let Some(objection) = place.objection(&object) {
        let field = missing_field(&objection).filter(|field| object.get(field).is_none())?;
        let mut tried = trials()
            .into_iter()
            .map(|(_, value)| with(&object, field, value));
        object = tried.find(|tried| {
            let objection = place.objection(tried);
            objection.is_none_or(|objection| missing_field(&objection).is_some())
        })?;
    }
    Some(object)
}

fn with(object: &Value, field: &str, value: Value) -> Value {
    let mut object = object.clone();
    object[field] = value;
    object
}

pub fn sample(place: &Place) -> Option<Value> {
    let (tag, names) = variants(place)?;
    smallest(place, &tag, names.first()?)
}

pub fn schema(place: &Place) -> Described<Value> {
    let Some((tag, names)) = variants(place) else {
        match place.objection(&json!({"?": [null]})) {
            None => return Ok(json!({ "description": "Any JSON." })),
            // Trials could miss one of its variants. An enum of scalars says so with `expecting`.
            Some(objection) if objection.contains("untagged enum") => {
                return place.give_up(TOO_RICH);
            }
            Some(_) => {}
        }
        // A null would be taken by an option around it.
        let schema = by_trial(
            &|value| !value.is_null() && place.objection(&value).is_none(),
            1,
        );
        return schema.map_or_else(|| place.give_up(TOO_RICH), Ok);
    };
    let variants = names.iter().map(|name| variant(place, &tag, name));
    Ok(json!({ "oneOf": variants.collect::<Described<Vec<_>>>()? }))
}

fn variant(place: &Place, tag: &str, name: &str) -> Described<Value> {
    let Some(smallest) = smallest(place, tag, name) else {
        return place.give_up(TOO_RICH);
    };
    let keys = |object: &Value| -> Vec<String> {
        let members = object.as_object().into_iter().flatten();
        members.map(|(key, _)| key.clone()).collect()
    };
    let mut properties = json!({ tag: { "const": name } });
    for field in keys(&place.echo(smallest.clone())?) {
        if field != tag {
            let takes = |value| place.objection(&with(&smallest, &field, value)).is_none();
            properties[&field] = by_trial(&takes, 1).map_or_else(|| place.give_up(TOO_RICH), Ok)?;
        }
    }
    Ok(json!({ "type": "object", "properties": properties, "required": keys(&smallest) }))
}
