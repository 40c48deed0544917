//! The table from which the Lua module works out a job's watts. `crates/slurm/lua/gpupower.lua` reads it.

use std::collections::{BTreeMap, BTreeSet};

use host::system::effective_uid;
use ledger::views::{Card, NodePrices, QueueSnapshot};
use libpower::gres::GpuModel;
use libpower::hostlist::fold;
use libpower::text::join;
use libpower::units::Watts;
use serde_json::{Value, json};
use slurm::commands::NodeKind;

const VERSION: u32 = 1;

pub fn text(
    licence: &str,
    total: Watts,
    snapshot: &QueueSnapshot,
    node_kinds: &BTreeMap<String, NodeKind>,
) -> String {
    let prices = &snapshot.prices;
    let free = NodePrices::default();
    let mut alike = BTreeMap::<_, Vec<&str>>::new();
    for (name, kind) in node_kinds {
        let of_node = prices.nodes.get(name).unwrap_or(&free);
        alike.entry((kind, of_node)).or_default().push(name);
    }
    let kinds = alike.into_iter().map(|((kind, of_node), names)| {
        let cards = BTreeSet::from_iter(&of_node.cards);
        let cards = Vec::from_iter(cards.into_iter().map(|at| &prices.cards[*at]));
        let gpus = kind.gpus.iter().map(
            |(name, count)| json!({"type": name, "count": count, "cards": of_type(&cards, name)}),
        );
        json!({
            "node_count": names.len(),
            "nodes": fold(names),
            "partitions": set(&kind.partitions),
            "features": set(&kind.features),
            "cpus": kind.cpus.max(1),
            "gpus": Vec::from_iter(gpus),
            "card_count": of_node.cards.len(),
            "wake": of_node.wake,
        })
    });
    let table = json!({
        "version": VERSION,
        "licence": licence,
        "total": total,
        "most": snapshot.most,
        "offered": snapshot.offers.first().map(|(_, watts)| watts),
        "server_uid": effective_uid(),
        "pools_of_accounts": prices.pools_of_accounts,
        "kinds": Vec::from_iter(kinds),
    });
    format!(
        "-- gpupowerd writes this for gpupower.lua.\nreturn {}\n",
        lua(&table)
    )
}

/// A type whose name fits none of a node's cards could be any of them.
fn of_type<'a>(cards: &[&'a Card], name: &str) -> Vec<&'a Card> {
    let wanted = GpuModel::from_spelling(name);
    let mut found = cards.to_vec();
    found.retain(|card| wanted.matches(&GpuModel::from_spelling(&card.model)));
    if found.is_empty() {
        cards.to_vec()
    } else {
        found
    }
}

fn set(names: &BTreeSet<String>) -> BTreeMap<&str, bool> {
    names.iter().map(|name| (name.as_str(), true)).collect()
}

fn lua(value: &Value) -> String {
    match value {
        Value::Null => "nil".to_owned(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::String(text) => lua_string(text),
        Value::Array(items) => format!("{{{}}}", join(items.iter().map(lua), ",")),
        Value::Object(fields) => {
            let fields = fields.iter();
            let fields = fields.map(|(key, it)| format!("[{}]={}", lua_string(key), lua(it)));
            format!("{{{}}}", join(fields, ","))
        }
    }
}

fn lua_string(text: &str) -> String {
    let bytes = text.bytes().map(|byte| match byte {
        b'"' | b'\\' | ..b' ' | b'\x7f'.. => format!("\\{byte:03}"),
        _ => char::from(byte).to_string(),
    });
    format!("\"{}\"", String::from_iter(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text() {
        let table = json!({"a\"]=x": ["\\\n1é", null, 2]});
        assert_eq!(lua(&table), r#"{["a\034]=x"]={"\092\0101\195\169",nil,2}}"#);
    }
}
