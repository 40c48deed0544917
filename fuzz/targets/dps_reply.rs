//! What DPS's gateway and dpsctl answer.

#![no_main]

use dps::reply::{self, DpsRefusal};
use gpupower_fuzz::sound;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A refusal goes to logs and to users' terminals.
    let shown = DpsRefusal::of_output(text).without(["a\"b"]).to_string();
    assert!(shown.len() < 2000 && !shown.contains(char::is_control));
    if let Some(answer) = reply::parse(text) {
        sound(reply::check(&answer));
        reply::tokens(&answer);
        reply::groups(&answer);
        reply::shortfall(&answer, &["n1".to_owned(), "n2".to_owned()]);
    }
});
