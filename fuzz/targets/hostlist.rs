//! Hostlists: counting, searching, expanding and folding must agree.

#![no_main]

use std::collections::BTreeSet;

use gpupower_fuzz::{parts, sound};
use libpower::hostlist::{Hostlist, compress, expand, fold, natural_cmp};
use libpower::text::is_plain_name;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [text, other] = parts(text);
    assert_eq!(natural_cmp(text, other), natural_cmp(other, text).reverse());
    let Some(list) = sound(Hostlist::parse(text)) else {
        return;
    };
    let has_other = list.contains(other);
    if list.count() > 200 {
        return;
    }
    let names = list.names().expect("a short list");
    assert_eq!(names.len() as u64, list.count());
    assert_eq!(has_other, names.iter().any(|name| name == other));
    assert!(names.iter().all(|name| list.contains(name)));
    if names.iter().all(|name| is_plain_name(name)) {
        assert_eq!(expand(&compress(&names)).as_ref(), Ok(&names));
        let folded = expand(&fold(&names)).expect("a hostlist");
        assert_eq!(BTreeSet::from_iter(folded), BTreeSet::from_iter(names));
    }
});
