//! Reads DPS's replies. The gateway writes lowerCamel and dpsctl snake_case, and both may drop false and zero.

use std::fmt;

use libpower::dps::DpsSettings;
use libpower::hostlist::fold;
use libpower::units::Priority;
use serde::Deserialize;
use serde_json::Value;

use crate::DpsGroup;

const LONGEST_TEXT: usize = 300;
const MOST_LOG_LINES: usize = 100;
/// gRPC's status codes, by number.
const CODES: [&str; 17] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];

const LOGIN_CODES: [&str; 7] = [
    "unauthenticated",
    "unauthorized",
    "authorizationfailed",
    "authenticationfailed",
    "permissiondenied",
    "http401",
    "http403",
];

fn letters(text: &str) -> impl Iterator<Item = char> {
    let kept = text.chars().filter(char::is_ascii_alphanumeric);
    kept.map(|letter| letter.to_ascii_lowercase())
}

/// Ignores letter case, spaces and underscores.
fn mentions(text: &str, words: &[&str]) -> bool {
    let text = String::from_iter(letters(text));
    words.iter().any(|word| text.contains(word))
}

/// A member in any spelling, or null.
fn field<'a>(value: &'a Value, name: &str) -> &'a Value {
    if let Some(member) = value.get(name) {
        return member;
    }
    let mut members = value.as_object().into_iter().flatten();
    let alike = members.find(|(key, _)| letters(key).eq(letters(name)));
    alike.map_or(&Value::Null, |(_, member)| member)
}

fn text<'a>(value: &'a Value, name: &str) -> Option<&'a str> {
    field(value, name).as_str().filter(|text| !text.is_empty())
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Protobuf's JSON writes an int64 as a string.
fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// A status code is given by name or by number.
fn code_of(status: &Value) -> Option<String> {
    match field(status, "code") {
        Value::String(name) => Some(name.clone()),
        number => Some((*CODES.get(usize::try_from(number.as_u64()?).ok()?)?).to_owned()),
    }
}

/// The first JSON object that begins a line, out of the wrappers that DPS is known to use.
pub fn parse(output: &str) -> Option<Value> {
    let later = output.match_indices("\n{").map(|(at, _)| at + 1);
    let starts = [0].into_iter().chain(later).take(MOST_LOG_LINES);
    let mut objects = starts.filter_map(|start| {
        let mut reader = serde_json::Deserializer::from_str(&output[start..]);
        Value::deserialize(&mut reader).ok()
    });
    // A log line may be JSON too.
    let reply = objects.find(|value| value.is_object() && value.get("level").is_none())?;
    let inner = ["/Status/Activate", "/result"]
        .into_iter()
        .find_map(|path| reply.pointer(path).filter(|inner| inner.is_object()));
    Some(inner.cloned().unwrap_or(reply))
}

/// An RPC error, or a status that is not ok.
#[derive(Debug, Default)]
pub struct DpsRefusal {
    code: Option<String>,
    message: String,
}

impl DpsRefusal {
    /// From a failed call's output, which may be JSON of several shapes or plain text.
    pub fn of_output(output: &str) -> DpsRefusal {
        let found = parse(output).map(|reply| DpsRefusal::of_reply(&reply));
        found
            .filter(|found| found.code.is_some() || !found.message.is_empty())
            .unwrap_or_else(|| DpsRefusal::saying(output.trim()))
    }

    pub fn saying(message: &str) -> DpsRefusal {
        DpsRefusal {
            code: None,
            message: message.to_owned(),
        }
    }

    fn of_reply(reply: &Value) -> DpsRefusal {
        let status = field(reply, "status");
        let places = [field(status, "error"), status, field(reply, "error"), reply];
        let message = places.into_iter().find_map(|place| {
            let mut names = ["diagMsg", "message", "error"].into_iter();
            names.find_map(|name| text(place, name))
        });
        DpsRefusal {
            code: places.into_iter().find_map(code_of),
            message: message.unwrap_or_default().to_owned(),
        }
    }

    /// Gives a code to a refusal that has none.
    pub fn or_code(mut self, code: &str) -> DpsRefusal {
        self.code.get_or_insert_with(|| code.to_owned());
        self
    }

    pub fn with_code(self, code: &str) -> DpsRefusal {
        DpsRefusal { code: None, ..self }.or_code(code)
    }

    /// Strikes out the secrets, since a server may repeat what it was sent.
    pub fn without<'a>(mut self, secrets: impl IntoIterator<Item = &'a str>) -> DpsRefusal {
        for secret in secrets.into_iter().filter(|secret| !secret.is_empty()) {
            let quoted = Value::from(secret).to_string();
            for form in [secret, &quoted[1..quoted.len() - 1]] {
                self.message = self.message.replace(form, "***");
            }
        }
        self
    }

    fn says(&self, words: &[&str]) -> bool {
        self.has_code(words) || mentions(&self.message, words)
    }

    fn has_code(&self, words: &[&str]) -> bool {
        self.code.as_ref().is_some_and(|code| mentions(code, words))
    }

    pub fn is_not_found(&self) -> bool {
        // A 404 that is not DPS's own comes from a wrong address.
        self.says(&["notfound", "doesnotexist"]) && !self.has_code(&["http404"])
    }

    pub fn is_already_there(&self) -> bool {
        self.says(&["alreadyexists"])
    }

    pub fn is_already_done(&self) -> bool {
        self.says(&["already"])
    }

    pub fn is_already_active(&self) -> bool {
        self.says(&["alreadyactive"])
    }

    pub fn is_failed_precondition(&self) -> bool {
        self.says(&["failedprecondition"])
    }

    pub fn is_outage(&self) -> bool {
        self.has_code(&["unavailable", "internal", "deadlineexceeded", "http5"])
    }

    /// By the code, since the words may be about DPS's own login to a BMC.
    pub fn needs_login(&self) -> bool {
        let bad_token = ["tokenexpired", "tokenisexpired", "invalidtoken"];
        self.has_code(&LOGIN_CODES) || mentions(&self.message, &bad_token)
    }

    /// dpsctl may fail before it has called DPS, and then gives `CLIENT_ERROR` or no code at all.
    pub fn may_need_login(&self) -> bool {
        let is_about_login =
            self.says(&LOGIN_CODES) || self.says(&["login", "loggedin", "credentials"]);
        self.needs_login()
            || self.has_code(&["clienterror"])
            || (self.code.is_none() && is_about_login)
    }
}

impl fmt::Display for DpsRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match &*self.message {
            "" => "no reason was given",
            message => message,
        };
        let code = self.code.as_ref().map(|code| format!("{code}: "));
        let whole = code.unwrap_or_default() + message;
        let shown = whole.chars().take(LONGEST_TEXT);
        let shown = shown.map(|letter| if letter.is_control() { ' ' } else { letter });
        f.write_str(&String::from_iter(shown))
    }
}

fn is_ok(status: &Value) -> bool {
    *field(status, "ok") == Value::Bool(true)
}

/// Only `ok: true` is a success.
pub fn check(reply: &Value) -> Result<(), DpsRefusal> {
    match field(reply, "status") {
        status if is_ok(status) => Ok(()),
        Value::Null if field(reply, "error").is_null() && field(reply, "code").is_null() => {
            Err(DpsRefusal::saying("its reply has no status"))
        }
        _ => Err(DpsRefusal::of_reply(reply)),
    }
}

/// The access token and the refresh token of a login.
pub type TokenPair = (String, Option<String>);

pub fn tokens(reply: &Value) -> Option<TokenPair> {
    let places = [reply, field(reply, "token")];
    places.into_iter().find_map(|place| {
        let access = text(place, "accessToken")?.to_owned();
        Some((access, text(place, "refreshToken").map(str::to_owned)))
    })
}

pub fn groups(reply: &Value) -> Vec<DpsGroup> {
    let groups = items(field(reply, "resourceGroups"));
    groups.filter_map(group).collect()
}

fn group(item: &Value) -> Option<DpsGroup> {
    let profiles = field(item, "workloadProfileIds");
    let profiles = items(profiles).chain(items(field(profiles, "ids")));
    let ids = profiles.filter_map(|id| Deserialize::deserialize(id).ok());
    let mut workload_profile_ids: Vec<_> = ids.collect();
    workload_profile_ids.sort();
    let bundle = text(item, "policyBundle").or_else(|| text(item, "policyName"));
    let priority = integer(field(item, "priority")).and_then(|number| number.try_into().ok());
    let state = text(item, "activationStatus").unwrap_or_default();
    Some(DpsGroup {
        name: text(item, "groupName")?.to_owned(),
        external_id: integer(field(item, "externalId")),
        is_active: state.eq_ignore_ascii_case("active"),
        nodes: items(field(item, "resourceNames"))
            .filter_map(|node| Some(node.as_str()?.to_owned()))
            .collect(),
        settings: DpsSettings {
            bundle: bundle.unwrap_or_default().to_owned(),
            priority: Priority(priority.unwrap_or_default()),
            workload_profile_ids,
        },
    })
}

/// What an activation did not do, with the nodes and DPS's reasons.
#[derive(Debug, Default, PartialEq)]
pub struct Shortfall {
    pub policy: Option<String>,
    pub profiles: Option<String>,
}

fn complaint(status: &Value) -> Option<String> {
    if is_ok(status) {
        return None;
    }
    Some(DpsRefusal::of_reply(status).to_string())
}

/// A node's entry is either a status, or has one for its policy and one for each GPU's profiles.
fn policy_complaint(entry: &Value) -> Option<String> {
    let applied = field(entry, "policyApplyStatus");
    let nested = [field(applied, "status"), field(entry, "status")];
    let status = nested.into_iter().find(|status| status.is_object());
    complaint(status.unwrap_or(entry))
}

fn profile_complaint(entry: &Value) -> Option<String> {
    let results = field(entry, "workloadProfileResults");
    let overall = Some(field(results, "status")).filter(|status| status.is_object());
    items(field(results, "workloadProfileResult"))
        .chain(overall)
        .find_map(complaint)
}

/// A reply that speaks of no node at all stands on its own status. One that speaks of some must speak of all.
pub fn shortfall(reply: &Value, nodes: &[String]) -> Shortfall {
    let entries = field(reply, "nodeStatuses").as_object();
    let Some(entries) = entries.filter(|entries| !entries.is_empty()) else {
        return Shortfall::default();
    };
    let mut policy = Vec::new();
    let mut profiles = Vec::new();
    for (node, entry) in entries {
        policy.extend(policy_complaint(entry).map(|why| (node, why)));
        profiles.extend(profile_complaint(entry).map(|why| (node, why)));
    }
    for node in nodes.iter().filter(|node| !entries.contains_key(*node)) {
        policy.push((node, "no status was given".to_owned()));
    }
    Shortfall {
        policy: describe("bundle", &policy),
        profiles: describe("profiles", &profiles),
    }
}

/// Names all the nodes, and the first one's reason.
fn describe(what: &str, complaints: &[(&String, String)]) -> Option<String> {
    let (_, first) = complaints.first()?;
    let nodes = fold(complaints.iter().map(|(node, _)| node));
    Some(format!(
        "DPS could not apply the {what} on {nodes} ({first})"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_ok_true_is_a_success() {
        assert!(check(&json!({"status": {"ok": true}})).is_ok());
        for reply in [
            json!({}),
            json!([]),
            json!({"ok": true}),
            json!({"status": {}}),
            json!({"status": "ok"}),
            json!({"status": {"ok": "true"}}),
            json!({"status": {"ok": false, "diagMsg": "no"}}),
        ] {
            assert!(check(&reply).is_err(), "{reply}");
        }
    }

    #[test]
    fn a_refusal_is_known_by_its_code_or_its_words() {
        for output in [
            r#"{"code": 5, "message": "x"}"#,
            r#"{"error": {"code": "NOT_FOUND"}}"#,
            r#"{"status": {"error": {"code": "NotFound", "message": "x"}}}"#,
            "{\"level\": \"info\"}\n{\n\"status\": {\"diag_msg\": \"group x not found\"}}",
            "Error: rpc error: code = NotFound desc = x",
        ] {
            let refusal = DpsRefusal::of_output(output);
            assert!(refusal.is_not_found() && !refusal.needs_login(), "{output}");
        }
        let wrong_address = DpsRefusal::of_output("404 page not found").or_code("HTTP 404");
        assert!(!wrong_address.is_not_found());
        let nested = r#"{"Status": {"Activate": {"status": {"diag_msg": "g is already active"}}}}"#;
        assert!(
            check(&parse(nested).unwrap())
                .unwrap_err()
                .is_already_active()
        );
    }

    #[test]
    fn a_bmc_s_login_is_not_ours() {
        let of_bmc = DpsRefusal::of_output(r#"{"code": 13, "message": "BMC: 401 Unauthorized"}"#);
        assert!(!of_bmc.may_need_login());
        assert!(DpsRefusal::of_output(r#"{"code": 16}"#).needs_login());
        assert!(DpsRefusal::of_output("Error: no credentials; run dpsctl login").may_need_login());
        let local = r#"{"status": {"error": {"code": "CLIENT_ERROR", "error": "no token"}}}"#;
        assert!(DpsRefusal::of_output(local).may_need_login());
    }

    #[test]
    fn secrets_are_struck_out_as_typed_and_as_json() {
        let refusal = DpsRefusal::saying(r#"a"b and a\"b"#).without([r#"a"b"#, ""]);
        assert_eq!(refusal.to_string(), "*** and ***");
    }

    #[test]
    fn both_spellings_of_a_list_read_alike() {
        let camel = json!({"resourceGroups": [{"groupName": "g", "externalId": "7", "policyBundle": "MaxQ",
            "activationStatus": "active", "resourceNames": ["n1"], "workloadProfileIds": {"ids": [10, 4]}}]});
        let snake = json!({"resource_groups": [{"group_name": "g", "external_id": 7, "policy_name": "",
            "policy_bundle": "MaxQ", "priority": 0, "activation_status": "active",
            "resource_names": ["n1"], "workload_profile_ids": [4, 10]}]});
        let [group] = &groups(&camel)[..] else {
            panic!("not one group");
        };
        assert_eq!((group.external_id, group.is_active), (Some(7), true));
        assert_eq!(group.settings.profile_list(), "4,10");
        assert_eq!(groups(&camel), groups(&snake));
    }

    #[test]
    fn every_node_counts_in_either_shape() {
        let nodes = ["n1", "n2", "n3"].map(str::to_owned);
        let judge = |entries| shortfall(&json!({"nodeStatuses": entries}), &nodes);
        let (good, bad) = (json!({"ok": true}), json!({"diagMsg": "BMC down"}));
        let nested = |policy, gpu| {
            json!({"policyApplyStatus": {"status": policy},
                   "workloadProfileResults": {"workloadProfileResult": [gpu]}})
        };
        let sound = nested(&good, &good);
        let well = judge(json!({"n1": good, "n2": sound, "n3": sound}));
        assert_eq!(well, Shortfall::default());
        for entries in [
            json!({"n1": good, "n2": bad}),
            json!({"n1": sound, "n2": nested(&bad, &good), "n3": {}}),
        ] {
            let why = judge(entries).policy.unwrap();
            assert!(why.ends_with("on n[2-3] (BMC down)"), "{why}");
        }
        let profiles_only = judge(json!({"n1": sound, "n2": sound, "n3": nested(&good, &bad)}));
        assert!(profiles_only.policy.is_none() && profiles_only.profiles.is_some());
    }
}
